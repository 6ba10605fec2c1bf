// torch_mmops._calls: a short way from Python to the dispatcher, for calls whose arguments are all plain.
//
// `torch.ops` matches each call against the schema's types afresh, which costs as much as a small kernel's
// launch. Here the schema is read once. Keywords, subclasses, symbolic sizes, a torch function mode and wrong
// arguments all go to `torch.ops`, so overrides and errors are its own. The ops themselves need no Python.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/identities.h"
#include "python/ports.h"

namespace mmops {
namespace {

using c10::IValue;

// Returns false, with no Python error set, if `object` is not a plain value of its type.
using Parser = bool (*)(PyObject* object, IValue& value);

bool parse_tensor(PyObject* object, IValue& value) {
  if (!THPVariable_CheckExact(object)) return false;
  value = THPVariable_Unpack(object);
  return true;
}

bool parse_int(PyObject* object, IValue& value) {
  int overflow = 0;
  if (!PyLong_CheckExact(object)) return false;
  value = int64_t(PyLong_AsLongLongAndOverflow(object, &overflow));
  return overflow == 0 && c10::SymInt::check_range(value.toInt());
}

bool parse_float(PyObject* object, IValue& value) {
  if (!PyFloat_CheckExact(object)) return false;
  value = PyFloat_AS_DOUBLE(object);
  return true;
}

bool parse_bool(PyObject* object, IValue& value) {
  value = object == Py_True;
  return PyBool_Check(object);
}

bool parse_string(PyObject* object, IValue& value) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) return false;
  value = std::string(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
  return true;
}

template <Parser parse>
bool parse_optional(PyObject* object, IValue& value) {
  value = IValue();
  return object == Py_None || parse(object, value);
}

template <class Element, Parser parse>
bool parse_list(PyObject* object, IValue& value) {
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) return false;
  c10::List<Element> list;
  list.reserve(PySequence_Fast_GET_SIZE(object));
  for (PyObject* item : c10::ArrayRef(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object))) {
    IValue element;
    if (!parse(item, element)) return false;
    list.push_back(std::move(element).to<Element>());
  }
  value = std::move(list);
  return true;
}

// By the schema's spelling, in which a SymInt is an int.
Parser parser_of(const c10::Argument& argument) {
  static const std::unordered_map<std::string, Parser> kParsers{
      {"Tensor", parse_tensor},
      {"Tensor?", parse_optional<parse_tensor>},
      {"Tensor[]", parse_list<at::Tensor, parse_tensor>},
      {"Tensor?[]", parse_list<std::optional<at::Tensor>, parse_optional<parse_tensor>>},
      {"int", parse_int},
      {"int?", parse_optional<parse_int>},
      {"int[]", parse_list<int64_t, parse_int>},
      {"float", parse_float},
      {"float?", parse_optional<parse_float>},
      {"bool", parse_bool},
      {"str", parse_string},
  };
  const auto found = kParsers.find(argument.type()->str());
  return found == kParsers.end() || argument.kwarg_only() ? +[](PyObject*, IValue&) { return false; }
                                                          : found->second;
}

bool returns_tensors(const c10::FunctionSchema& schema) {
  return std::all_of(schema.returns().begin(), schema.returns().end(), [](const c10::Argument& result) {
    return result.type()->str() == "Tensor" || result.type()->str() == "Tensor[]";
  });
}

py::object to_python(const IValue& value) {
  if (value.isTensor()) return py::reinterpret_steal<py::object>(THPVariable_Wrap(value.toTensor()));
  py::list list;
  for (const IValue& element : value.toListRef()) list.append(to_python(element));
  return std::move(list);
}

class Caller {
 public:
  Caller(c10::OperatorHandle op, PyObject* general) : op_(op), general_(Py_NewRef(general)) {
    for (const c10::Argument& argument : op_.schema().arguments()) parsers_.push_back(parser_of(argument));
  }

  PyObject* operator()(PyObject* args, PyObject* kwargs) const {
    torch::jit::Stack stack;
    const bool has_keywords = kwargs && PyDict_GET_SIZE(kwargs) > 0;
    if (has_keywords || at::impl::torch_function_mode_enabled() || !parse(args, stack))
      return PyObject_Call(general_, args, kwargs);
    {
      const py::gil_scoped_release no_gil;
      op_.callBoxed(stack);
    }
    if (stack.empty()) Py_RETURN_NONE;
    if (stack.size() == 1) return to_python(stack[0]).release().ptr();
    py::tuple results(stack.size());
    for (size_t i = 0; i < stack.size(); ++i) results[i] = to_python(stack[i]);
    return results.release().ptr();
  }

 private:
  bool parse(PyObject* args, torch::jit::Stack& stack) const {
    const size_t given = PyTuple_GET_SIZE(args);
    if (given > parsers_.size()) return false;
    stack.resize(parsers_.size());
    for (size_t i = 0; i < given; ++i)
      if (!parsers_[i](PyTuple_GET_ITEM(args, i), stack[i])) return false;
    for (size_t i = given; i < stack.size(); ++i) {
      const std::optional<IValue>& preset = op_.schema().arguments()[i].default_value();
      if (!preset) return false;
      stack[i] = *preset;
    }
    return true;
  }

  c10::OperatorHandle op_;
  PyObject* general_;
  std::vector<Parser> parsers_;
};

PyObject* call(PyObject* caller, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  return (*static_cast<const Caller*>(PyCapsule_GetPointer(caller, nullptr)))(args, kwargs);
  END_HANDLE_TH_ERRORS
}

// Ops are never unloaded, so neither is a caller.
PyObject* make_caller(PyObject*, PyObject* args) {
  HANDLE_TH_ERRORS
  static PyMethodDef method{"call", PyCFunction(reinterpret_cast<void*>(call)), METH_VARARGS | METH_KEYWORDS};
  const char* name;
  PyObject* general;
  if (!PyArg_ParseTuple(args, "sO", &name, &general)) return nullptr;
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  if (!returns_tensors(op.schema())) return Py_NewRef(general);
  return PyCFunction_New(&method, py::capsule(new Caller(op, general)).ptr());
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace mmops

PyMODINIT_FUNC PyInit__calls() {
  static PyMethodDef methods[]{
      {"make_caller", mmops::make_caller, METH_VARARGS}, {"identities", mmops::identities, METH_VARARGS}, {}};
  static PyModuleDef module{PyModuleDef_HEAD_INIT, "_calls", nullptr, -1, methods};
  auto made = py::reinterpret_steal<py::module_>(PyModule_Create(&module));
  if (made) mmops::define_ports(made);
  return made.release().ptr();
}
