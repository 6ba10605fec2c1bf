// Positions from grids of patches, each in a fixed number of launches. See common/positions/grids.h.
#include "ops/core/precompiled.h"

#include <ATen/ops/where.h>

#include "common/positions/patch_steps.h"
#include "common/positions/token_steps.h"
#include "ops/core/radix_sort.h"
#include "ops/core/registry.h"

namespace mmops {
namespace {

using Pair = std::tuple<Tensor, Tensor>;
constexpr int64_t kUnchecked = -1;

void check_grids(const Op& op, Arg grids) {
  op.check_indices(grids);
  op.check_dim(grids, 2, 2);
  op.check_shape(grids, {grids->sym_size(0), 3}, "frames, height and width");
  op.check_key_count(grids);
}

void check_side(const Op& op, const char* name, int64_t side) {
  TORCH_CHECK(1 <= side && side <= Grids::kMaxSide, op, "expected ", name, " from 1 to 65,535, but it is ",
              side);
}

void check_size(const Op& op, const char* name, const SymInt& size) {
  TORCH_SYM_CHECK(size.sym_ge(0), op, "expected ", name, " to be at least 0, but it is ", size);
  TORCH_CHECK(size.maybe_as_int().value_or(0) < kMaxKeys, op, "expected ", name,
              " to be below 2^31 - 1, but it is ", size);
}

Op checked(const char* name, In grids, const SymInt& size, int64_t merge_size) {
  const Op op(name, {"grids", grids});
  check_grids(op, {"grids", grids});
  check_size(op, "size", size);
  check_side(op, "merge_size", merge_size);
  return op;
}

// Runs `SumGrids`, and owns the memory that `starts` points to.
struct SummedGrids : Grids {
  Tensor totals;

  // `job` has the grids' parameters, and the totals to expect.
  SummedGrids(const Op& op, const Backend& backend, OptionalIn sizes, SumGrids job) {
    if (given(sizes)) job.grids.sizes = op.indices(*sizes), job.grids.count = sizes->size(0);
    totals = op.empty({job.grids.count + 1, int64_t(sizeof(GridTotals))}, at::kByte);
    job.grids.starts = static_cast<GridTotals*>(totals.data_ptr());
    backend.for_each(job, 1);
    Grids::operator=(job.grids);
  }
};

// The grids' parameters alone. `SummedGrids` fills in their sizes and totals.
Grids merged_by(int64_t merge, int64_t window = 1, int64_t merged_frames = 1) {
  return {{}, 0, merge, window, merged_frames};
}

Tensor patch_positions_shape(In grids, SymInt size, int64_t merge_size) {
  return checked("patch_positions", grids, size, merge_size).empty({size, 2}, at::kLong);
}

Tensor patch_positions(In grids, SymInt size, int64_t merge_size) {
  const Tensor positions = patch_positions_shape(grids, size, merge_size);
  const Op op("patch_positions", {"grids", grids});
  const Backend backend = op.open();
  const SummedGrids summed(op, backend, grids,
                           {merged_by(merge_size), kUnchecked, positions.size(0), kUnchecked});
  backend.for_each(PatchPositions{summed, positions.data_ptr<int64_t>()}, positions.size(0));
  return positions;
}

Pair patch_interpolation_shape(In grids, int64_t side, SymInt size, int64_t merge_size) {
  const Op op = checked("patch_interpolation", grids, size, merge_size);
  check_side(op, "side", side);
  return {op.empty({size, 4}, at::kLong), op.empty({size, 4}, at::kFloat)};
}

Pair patch_interpolation(In grids, int64_t side, SymInt size, int64_t merge_size) {
  const auto [indices, weights] = patch_interpolation_shape(grids, side, size, merge_size);
  const Op op("patch_interpolation", {"grids", grids});
  const Backend backend = op.open();
  const SummedGrids summed(op, backend, grids,
                           {merged_by(merge_size), kUnchecked, indices.size(0), kUnchecked});
  backend.for_each(PatchInterpolation{summed, side, indices.data_ptr<int64_t>(), weights.data_ptr<float>()},
                   indices.size(0));
  return {indices, weights};
}

Tensor frame_offsets_shape(In grids, SymInt size) {
  return checked("frame_offsets", grids, size, 1).empty(size + 1, at::kInt);
}

Tensor frame_offsets(In grids, SymInt size) {
  const Tensor offsets = frame_offsets_shape(grids, size);
  const Op op("frame_offsets", {"grids", grids});
  const Backend backend = op.open();
  const SummedGrids summed(op, backend, grids, {merged_by(1), offsets.numel() - 1, kUnchecked, kUnchecked});
  backend.for_each(FrameOffsets{summed, offsets.data_ptr<int32_t>()}, offsets.numel());
  return offsets;
}

Pair window_order_shape(In grids, int64_t window, SymInt size, SymInt windows, int64_t merge_size) {
  const Op op = checked("window_order", grids, size, merge_size);
  check_side(op, "window", window);
  check_size(op, "windows", windows);
  return {op.empty(size / (merge_size * merge_size), at::kLong), op.empty(windows + 1, at::kInt)};
}

Pair window_order(In grids, int64_t window, SymInt size, SymInt windows, int64_t merge_size) {
  const auto [order, offsets] = window_order_shape(grids, window, size, windows, merge_size);
  const Op op("window_order", {"grids", grids});
  const Backend backend = op.open();
  const SummedGrids summed(
      op, backend, grids,
      {merged_by(merge_size, window), kUnchecked, size.expect_int(), windows.expect_int()});
  const WindowOrder step{summed, order.numel(), offsets.numel() - 1, order.data_ptr<int64_t>(),
                         offsets.data_ptr<int32_t>()};
  backend.for_each(step, step.steps());
  return {order, offsets};
}

Pair mrope_positions_shape(In types, OptionalIn images, OptionalIn videos, OptionalIn mask,
                           int64_t merge_size, int64_t merged_frames, OptionalIn time_steps, bool) {
  const Op op("mrope_positions", {"token_types", types});
  op.check_labels({"token_types", types});
  op.check_dim({"token_types", types}, 2, 2);
  op.check_key_count({"token_types", types});
  if (given(images)) check_grids(op, {"image_grids", *images});
  if (given(videos)) check_grids(op, {"video_grids", *videos});
  if (given(mask)) {
    op.check_labels({"mask", *mask});
    op.check_shape({"mask", *mask}, types.sym_sizes(), "that of token_types");
  }
  check_side(op, "merge_size", merge_size);
  check_side(op, "merged_frames", merged_frames);
  if (given(time_steps)) {
    op.check_indices({"time_steps", *time_steps});
    op.check_shape({"time_steps", *time_steps}, given(videos) ? videos->sym_size(0) : 0,
                   "an entry for each video");
  }
  return {op.empty({3, types.sym_size(0), types.sym_size(1)}, at::kLong),
          op.empty({types.sym_size(0), 1}, at::kLong)};
}

Pair mrope_positions(In types, OptionalIn images, OptionalIn videos, OptionalIn mask, int64_t merge_size,
                     int64_t merged_frames, OptionalIn time_steps, bool frames_are_apart) {
  const auto [positions, deltas] = mrope_positions_shape(types, images, videos, mask, merge_size,
                                                         merged_frames, time_steps, frames_are_apart);
  const Op op("mrope_positions", {"token_types", types});
  const Backend backend = op.open();
  const int64_t count = types.numel();
  if (count == 0) return {positions, deltas.zero_()};

  const Tensor keys = given(mask) ? at::where(mask->to(at::kBool), types.to(at::kLong), -1) : types;
  // `plan` holds slot, source and the 4 offsets of the 3 token types.
  const Tensor plan = op.empty({2 * count + 4}, at::kInt), cursors = op.empty(types.sym_sizes(), at::kLong);
  int32_t *slot = plan.data_ptr<int32_t>(), *source = slot + count, *offsets = source + count;
  sort_keys(op, backend, {op.labels(keys), KeyKind::kGroup, 3}, {slot, source, offsets});
  const SummedGrids of_images(op, backend, images,
                              {merged_by(merge_size), kUnchecked, kUnchecked, kUnchecked});
  const SummedGrids of_videos(op, backend, videos,
                              {merged_by(merge_size, 1, merged_frames), kUnchecked, kUnchecked, kUnchecked});
  const TypedTokens tokens{slot, source, offsets, types.size(1), {of_images, of_videos}, frames_are_apart};

  backend.for_each(CursorAdvances{tokens, cursors.data_ptr<int64_t>()}, count);
  cursors.cumsum_(1);
  backend.for_each(
      TokenPositions{tokens, count, cursors.data_ptr<int64_t>(),
                     given(time_steps) ? op.indices(*time_steps) : Indices{}, positions.data_ptr<int64_t>()},
      count);
  const Tensor real_tokens = plan.narrow(0, 0, count).view(types.sizes()).ge(0).sum(1);
  return {positions, deltas.copy_(positions.amax({0, 2}).sub_(real_tokens).add_(1).unsqueeze(1))};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_discrete<patch_positions_shape, patch_positions>(
      library, "patch_positions(Tensor grids, SymInt size, int merge_size=2) -> Tensor");
  define_discrete<patch_interpolation_shape, patch_interpolation>(
      library,
      "patch_interpolation(Tensor grids, int side, SymInt size, int merge_size=2) "
      "-> (Tensor indices, Tensor weights)");
  define_discrete<frame_offsets_shape, frame_offsets>(library,
                                                      "frame_offsets(Tensor grids, SymInt size) -> Tensor");
  define_discrete<window_order_shape, window_order>(
      library,
      "window_order(Tensor grids, int window, SymInt size, SymInt windows, int merge_size=2) "
      "-> (Tensor order, Tensor offsets)");
  define_discrete<mrope_positions_shape, mrope_positions>(
      library,
      "mrope_positions(Tensor token_types, Tensor? image_grids=None, Tensor? video_grids=None, "
      "Tensor? mask=None, int merge_size=2, int merged_frames=1, Tensor? time_steps=None, "
      "bool frames_are_apart=False) -> (Tensor positions, Tensor deltas)");
}

}  // namespace mmops
