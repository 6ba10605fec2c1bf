// The strided copies: permute, stack and unstack.
#include "ops/core/precompiled.h"

#include "ops/layout/ops.h"

#include <ATen/core/functional.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include <bitset>

#include "common/copy/interleave.h"
#include "common/copy/row_plan.h"
#include "common/copy/tile_plan.h"

namespace mmops {
namespace {

constexpr int64_t kMaxRank = 64;
constexpr int64_t kMaxSlices = 1 << 27;  // this many empty tensors already take tens of GB

// Neighbouring inputs with equal strides use `Interleave` if they fill fewer contiguous bytes than this.
constexpr int64_t kShortestShare = 128;
static_assert(kShortestShare <= Interleave::kColumns);

// `dim` counted from the front. `position` is its place in `dims`, if it has one.
int64_t wrap_dim(const Op& op, int64_t dim, int64_t rank, int64_t position = -1) {
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, op, "expected ",
                    position < 0 ? "dim" : c10::str("dims[", position, "]"), " from ", -rank, " to ",
                    rank - 1, ", but it is ", dim);
  return dim < 0 ? dim + rank : dim;
}

// The axes of a copy between two tensors of one shape.
std::vector<Axis> axes_of(at::IntArrayRef sizes, at::IntArrayRef source, at::IntArrayRef target,
                          int64_t element_bytes) {
  std::vector<Axis> axes(sizes.size());
  for (size_t d = 0; d < axes.size(); ++d)
    axes[d] = sizes[d] == 1 ? Axis{1} : Axis{sizes[d], source[d] * element_bytes, target[d] * element_bytes};
  return axes;
}

// The copy to `out` from `x`, read with `strides`.
StridedCopy copy_of(In x, at::IntArrayRef strides, In out) {
  const int64_t bytes = x.element_size();
  return {axes_of(out.sizes(), strides, out.strides(), bytes), bytes, {data_of(x)}, {data_of(out)}};
}

enum Direction { kStack, kUnstack };

// The copy from `parts`, which share their strides, to the slices of `whole` from `first` on; or back.
StridedCopy copy_of_slices(Direction direction, at::TensorList parts, In whole, int64_t dim, int64_t first) {
  const int64_t bytes = whole.element_size(), step = whole.stride(dim) * bytes;
  c10::DimVector strides(whole.strides());
  strides.erase(strides.begin() + dim);
  std::vector<Axis> axes = axes_of(parts[0].sizes(), parts[0].strides(), strides, bytes);
  axes.push_back({int64_t(parts.size()), kAcrossTensors, step});
  std::vector<char*> sources = c10::fmap(parts, data_of), targets{data_of(whole) + first * step};
  if (direction == kUnstack) {
    for (Axis& axis : axes) std::swap(axis.source, axis.target);
    std::swap(sources, targets);
  }
  return {std::move(axes), bytes, std::move(sources), std::move(targets)};
}

Tensor permute_shape(In x, at::IntArrayRef dims) {
  const Op op("permute", {"x", x});
  const int64_t rank = x.dim();
  TORCH_CHECK(rank <= kMaxRank, op, "expected x to have at most ", kMaxRank, " dimensions, but it has ",
              rank);
  TORCH_CHECK(int64_t(dims.size()) == rank, op, "expected dims to have ", rank,
              " entries, one for each dimension of x, but it is ", dims);
  std::bitset<kMaxRank> seen;
  c10::SymDimVector shape;
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t dim = wrap_dim(op, dims[i], rank, i);
    TORCH_CHECK(!seen[dim], op, "expected dims to name each dimension once, but dims[", i, "] of ", dims,
                " repeats dimension ", dim);
    seen[dim] = true;
    shape.push_back(x.sym_size(dim));
  }
  return op.empty(shape, x.scalar_type());
}

Tensor permute(In x, at::IntArrayRef dims) {
  const Tensor out = permute_shape(x, dims);
  const Backend backend = Op("permute", {"x", x}).open();
  if (out.numel() == 0) return out;
  const std::vector<int64_t> strides = c10::fmap(dims, [&](int64_t dim) { return x.stride(dim); });
  backend.run(copy_of(x, strides, out));
  return out;
}

Op stack_op(at::TensorList tensors) {
  TORCH_CHECK(!tensors.empty(),
              "mmops::stack: expected tensors to hold at least one tensor, but it is empty");
  return {"stack", {"tensors[0]", tensors[0]}};
}

at::ScalarType stacked_dtype(at::TensorList tensors) {
  const Op op = stack_op(tensors);
  at::ScalarType dtype = tensors[0].scalar_type();
  for (size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].scalar_type() == dtype) continue;
    try {
      dtype = c10::promoteTypes(dtype, tensors[i].scalar_type());
    } catch (const c10::Error&) {
      TORCH_CHECK(false, op, "expected tensors[", i, "] to have a dtype that promotes with ", dtype,
                  ", that of the tensors before it, but it has ", tensors[i].scalar_type());
    }
  }
  return dtype;
}

Tensor stack_shape(at::TensorList tensors, int64_t dim) {
  const Op op = stack_op(tensors);
  c10::SymDimVector shape(tensors[0].sym_sizes());
  const auto is_symbolic = [](In tensor) {
    return tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  };
  const bool is_plain = !is_symbolic(tensors[0]);
  for (size_t i = 1; i < tensors.size(); ++i) {
    const Arg tensor{"tensors", tensors[i], int64_t(i)};
    op.check_device(tensor);
    // Comparing plain integers first spares a long list the cost of symbolic sizes.
    if (!is_plain || is_symbolic(tensors[i]) || tensors[i].sizes() != tensors[0].sizes())
      op.check_shape(tensor, shape, "that of tensors[0]");
  }
  shape.insert(shape.begin() + wrap_dim(op, dim, shape.size() + 1), int64_t(tensors.size()));
  return op.empty(shape, stacked_dtype(tensors));
}

// How many of `parts`, from the first on, can go in one strided copy.
int64_t count_alike(at::TensorList parts) {
  const at::IntArrayRef sizes = parts[0].sizes(), strides = parts[0].strides();
  const auto differs = [&](In part) {
    for (size_t d = 0; d < sizes.size(); ++d)
      if (sizes[d] > 1 && part.strides()[d] != strides[d]) return true;
    return false;
  };
  return std::find_if(parts.begin(), parts.begin() + std::min<size_t>(parts.size(), kTensorsPerCopy),
                      differs) -
         parts.begin();
}

// The job that interleaves as many of `parts` as fit into the slices of `out` from `first` on, if possible.
std::optional<Interleave> interleave_of(at::TensorList parts, In out, int64_t dim, int64_t first) {
  const int64_t inner = out.stride(dim), bytes = out.element_size();
  const int64_t count =
      std::min<int64_t>({int64_t(parts.size()), Interleave::kSources, Interleave::kColumns / inner});
  const auto input = [](In part) { return StridedInput{data_of(part), part.strides().data()}; };
  return plan_interleave(c10::fmap(parts.slice(0, count), input), parts[0].sizes().vec(), inner, bytes,
                         data_of(out) + first * inner * bytes, out.size(dim) * inner * bytes);
}

// Copies some of `parts`, from `first` on, into `out`, and returns how many.
int64_t stack_some(const Backend& backend, at::TensorList parts, In out, int64_t dim, int64_t first) {
  const at::TensorList rest = parts.slice(first);
  const int64_t alike = count_alike(rest);
  if (alike < int64_t(parts.size()) && alike * out.stride(dim) * out.element_size() < kShortestShare) {
    if (const auto job = interleave_of(rest, out, dim, first)) {
      backend.run(*job);
      return job->count;
    }
  }
  backend.run(copy_of_slices(kStack, rest.slice(0, alike), out, dim, first));
  return alike;
}

Tensor stack(at::TensorList tensors, int64_t dim) {
  if (!has_one_dtype(tensors)) return stack(promoted(tensors), dim);
  const Tensor out = stack_shape(tensors, dim);
  const Backend backend = stack_op(tensors).open();
  if (out.numel() == 0) return out;
  dim = c10::maybe_wrap_dim(dim, out.dim());
  for (size_t first = 0; first < tensors.size();) first += stack_some(backend, tensors, out, dim, first);
  return out;
}

std::vector<Tensor> unstack_shape(In x, int64_t dim) {
  const Op op("unstack", {"x", x});
  op.check_dim({"x", x}, 1);
  dim = wrap_dim(op, dim, x.dim());
  c10::SymDimVector shape(x.sym_sizes());
  shape.erase(shape.begin() + dim);
  const int64_t count = x.sym_size(dim).guard_int(__FILE__, __LINE__);
  TORCH_CHECK(count < kMaxSlices, op, "expected x to have fewer than 2^27 slices along dim, but it has ",
              count);
  std::vector<Tensor> parts(count);
  for (Tensor& part : parts) part = op.empty(shape, x.scalar_type());
  return parts;
}

std::vector<Tensor> unstack(In x, int64_t dim) {
  std::vector<Tensor> parts = unstack_shape(x, dim);
  const Backend backend = Op("unstack", {"x", x}).open();
  if (x.numel() == 0) return parts;
  dim = c10::maybe_wrap_dim(dim, x.dim());
  for (size_t first = 0; first < parts.size(); first += kTensorsPerCopy) {
    const auto batch =
        at::TensorList(parts).slice(first, std::min<size_t>(parts.size() - first, kTensorsPerCopy));
    backend.run(copy_of_slices(kUnstack, batch, x, dim, first));
  }
  return parts;
}

// How a GPU would copy a non-empty tensor at `address`, so that the planner can be tested without one.
c10::Dict<std::string, int64_t> plan_copy(at::IntArrayRef sizes, at::IntArrayRef strides,
                                          int64_t element_bytes, int64_t address) {
  TORCH_CHECK(sizes.size() == strides.size() && c10::multiply_integers(sizes) > 0,
              "mmops::_plan_copy: expected a stride for each size and no empty size, but got ", sizes,
              " and ", strides);
  const StridedCopy copy(axes_of(sizes, strides, c10::contiguous_strides(sizes), element_bytes),
                         element_bytes, {reinterpret_cast<char*>(address)}, {nullptr});
  c10::Dict<std::string, int64_t> facts;
  facts.insert("axes", copy.axes.size());
  facts.insert("row_bytes", copy.row_bytes);
  facts.insert("width", copy.width());
  if (plan_rows(copy)) return facts;
  const TilePlan plan = plan_tiles(copy);
  facts.insert("tiles", plan.tiles.count());
  facts.insert("source_runs", plan.source.count);
  facts.insert("source_run_bytes", plan.source.bytes);
  facts.insert("target_runs", plan.target.count);
  facts.insert("target_run_bytes", plan.split.piece_bytes);
  facts.insert("staged_bytes", plan.staged_bytes);
  return facts;
}

}  // namespace

Tensor dense_copy(const Op& op, const Backend& backend, In x) {
  const Tensor out = op.empty(x.sym_sizes(), x.scalar_type());
  backend.run(copy_of(x, x.strides(), out));
  return out;
}

bool has_one_dtype(at::TensorList tensors) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [&](In tensor) { return tensor.dtype() == tensors[0].dtype(); });
}

std::vector<Tensor> promoted(at::TensorList tensors) {
  const Op op = stack_op(tensors);
  for (size_t i = 1; i < tensors.size(); ++i) op.check_device({"tensors", tensors[i], int64_t(i)});
  const at::ScalarType dtype = stacked_dtype(tensors);
  return c10::fmap(tensors,
                   [&](In tensor) { return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype); });
}

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define<permute_shape, permute>(library, "permute(Tensor x, int[] dims) -> Tensor");
  define<stack_shape, stack>(library, "stack(Tensor[] tensors, int dim=0) -> Tensor");
  define<unstack_shape, unstack>(library, "unstack(Tensor x, int dim=0) -> Tensor[]");

  library.def("_plan_copy(int[] sizes, int[] strides, int element_bytes, int address=0) -> Dict(str, int)",
              plan_copy);
}

}  // namespace mmops
