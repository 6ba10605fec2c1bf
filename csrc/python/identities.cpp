#include "python/identities.h"

#include <vector>

namespace mmops {
namespace {

class Words {
 public:
  explicit Words(size_t objects) { words_.reserve(8 * objects); }

  void add(int64_t word) { words_.push_back(word); }
  void add(const void* address) { add(reinterpret_cast<int64_t>(address)); }

  PyObject* bytes() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()), words_.size() * 8);
  }

 private:
  std::vector<int64_t> words_;
};

void add_tensor(const at::Tensor& tensor, Words& words) {
  words.add(tensor.const_data_ptr());
  words.add(int64_t(tensor.scalar_type()));
  words.add(int64_t(tensor.requires_grad()));
  words.add(tensor.dim());
  for (const at::IntArrayRef numbers : {tensor.sizes(), tensor.strides()})
    for (const int64_t number : numbers) words.add(number);
}

void add_object(PyObject* object, Words& words) {
  words.add(Py_TYPE(object));
  if (PyDict_Check(object)) {
    words.add(int64_t(PyDict_GET_SIZE(object)));
    PyObject *key, *value;
    for (Py_ssize_t place = 0, left = PyDict_GET_SIZE(object);
         left-- && PyDict_Next(object, &place, &key, &value);)
      words.add(key), words.add(value);
  } else if (PyList_Check(object) || PySet_Check(object)) {
    words.add(int64_t(PyObject_Length(object)));
    for (const py::handle item : py::handle(object)) words.add(item.ptr());
  } else if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
    add_tensor(THPVariable_Unpack(object), words);
  }
}

// A model's modules have tens of thousands of dicts, which the cache no longer holds a step later.
void prefetch_after(PyObject* objects, Py_ssize_t place) {
  constexpr Py_ssize_t kAhead = 16, kLine = 64, kLinesOfItems = 8;
  if (place + 2 * kAhead >= PyTuple_GET_SIZE(objects)) return;
  __builtin_prefetch(PyTuple_GET_ITEM(objects, place + 2 * kAhead));
  PyObject* next = PyTuple_GET_ITEM(objects, place + kAhead);
  if (!PyDict_Check(next)) return;
  const char* items = reinterpret_cast<const char*>(reinterpret_cast<PyDictObject*>(next)->ma_keys);
  for (int line = 0; line < std::min(PyDict_GET_SIZE(next), kLinesOfItems); ++line)
    __builtin_prefetch(items + line * kLine);
}

}  // namespace

PyObject* identities(PyObject*, PyObject* args) {
  HANDLE_TH_ERRORS
  PyObject *objects, *places;
  if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &objects, &PyTuple_Type, &places)) return nullptr;
  Words words(PyTuple_GET_SIZE(objects));
  for (Py_ssize_t place = 0; place < PyTuple_GET_SIZE(objects); ++place) {
    prefetch_after(objects, place);
    add_object(PyTuple_GET_ITEM(objects, place), words);
  }
  for (const py::handle place : py::reinterpret_borrow<py::tuple>(places)) {
    PyObject *holder, *name;
    if (!PyArg_UnpackTuple(place.ptr(), "place", 2, 2, &holder, &name)) return nullptr;
    words.add(py::getattr(holder, name, py::none()).ptr());
  }
  return words.bytes();
  END_HANDLE_TH_ERRORS
}

}  // namespace mmops
