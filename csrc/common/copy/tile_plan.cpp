#include "common/copy/tile_plan.h"

#include <algorithm>
#include <array>
#include <utility>

namespace mmops {
namespace {

// Figures are shares of copy speed on an H100.

// The most that a tile may hold, and that its staging buffer and tables may take together.
struct Room {
  int bytes, footprint;
};

// A tile stops growing at the smallest size if its runs are long by then: 98% on an interleave of three
// planes, against 96% at the next. Short runs need that one: 82% against 77% on a reversal of eight axes.
// Short writes with ragged ends need the largest: 69% against 32% on a shuffle of bytes.
constexpr Room kForLongRuns{16 << 10, 40 << 10}, kForShortRuns{24 << 10, 40 << 10},
    kForRaggedRuns{32 << 10, 46 << 10};
constexpr int kLongRunBytes = 512;

// A source run reads through a gap this wide: the memory system would fetch most of it anyway.
constexpr int kGapBytes = kSectorBytes;

// DRAM is read in pieces of this size.
constexpr int kRunAlignment = 64;

// A halo may add this much to the staging buffer.
constexpr int kHaloPercent = 50;

// The length to aim for in a target run, in percent of the source's. A long read is worth a little more than
// a long write, unless the write has ragged ends: 71% against 34% on a byte transpose of odd extents.
constexpr int kTargetPercent = 75;
constexpr int kRaggedTargetPercent = 300;

// Fewer tiles than this leave most of a GPU idle, so bank conflicts cost less than looking for them.
constexpr int kFewTiles = 32;

// The fewest steps of `stride` bytes that make a multiple of `alignment`.
constexpr int64_t steps_to_align(int64_t stride, int64_t alignment) {
  return alignment >> __builtin_ctzll(stride | alignment);
}

struct TileAxis : Axis {
  int64_t taken = 1;   // the tile's extent
  int64_t halo = 0;    // how much more is staged
  int64_t piece = 1;   // a target run's extent
  int64_t staged = 0;  // the stride in the staging buffer
  bool in_source_run = false;
  int cut = -1;

  bool whole() const { return taken == extent; }
  int64_t held() const { return taken + halo; }

  // The step over `count` entries within a tile.
  Offset step(int64_t count = 1) const {
    Offset step = step_along(*this, count);
    step.staged = count * staged;
    if (cut >= 0) step.cut[cut] = count;
    return step;
  }

  // The next extent to try: half as many tiles, of about equal size, with aligned runs if that is cheap.
  int64_t grown() const {
    const int64_t even = ceil_div(extent, ceil_div(ceil_div(extent, taken), 2));
    int64_t multiple = steps_to_align(source | target, kRunAlignment);
    while (round_up(even, multiple) > even + even / 4) multiple /= 2;
    return std::min(extent, round_up(even, multiple));
  }
};

using Order = std::vector<TileAxis*>;

// Where the tile ends on one side: the first axis that it does not span, and the elements up to there.
struct Frontier {
  TileAxis* axis;
  int64_t elements;
};

Frontier frontier(const Order& fastest_first) {
  int64_t elements = 1;
  for (TileAxis* axis : fastest_first) {
    elements *= axis->taken;
    if (!axis->whole()) return {axis, elements};
  }
  return {nullptr, elements};
}

class Planner {
 public:
  explicit Planner(const StridedCopy& copy)
      : source_addresses_(address_bits(copy.sources)), target_addresses_(address_bits(copy.targets)) {
    for (const char* source : copy.sources) leads_differ_ |= (source - copy.sources[0]) % kVecBytes != 0;
    const int element = plan_.element_bytes = copy.width();
    if (copy.row_bytes > element) axes_.push_back({{copy.row_bytes / element, element, element}});
    for (const Axis& axis : copy.axes) axes_.push_back({axis});
    plan_.source_span = copy.source_span();
    for (TileAxis& axis : axes_) {
      by_target_.push_back(&axis);
      if (axis.source != 0) by_source_.push_back(&axis);  // An expanded axis is staged once.
    }
    std::sort(by_source_.begin(), by_source_.end(), [](auto* a, auto* b) { return a->source < b->source; });
  }

  TilePlan plan() && {
    grow_tile();
    lay_out();
    list_cuts();
    list_source_runs();
    list_target_runs();
    list_tiles();
    choose_swizzle();
    return plan_;
  }

 private:
  // Lengthens the run that is further behind, or failing that the other, for as long as the tile fits.
  void grow_tile() {
    for (;;) {
      Frontier behind = frontier(by_target_), ahead = frontier(by_source_);
      if (behind.elements * 100 > ahead.elements * (ragged_ ? kRaggedTargetPercent : kTargetPercent))
        std::swap(behind, ahead);
      if (!try_to_grow(behind) && !try_to_grow(ahead)) return;
    }
  }

  bool try_to_grow(const Frontier& run) {
    if (run.axis == nullptr) return false;
    const Room room = room_for(run);
    const int64_t before = std::exchange(run.axis->taken, run.axis->grown());
    int64_t bytes = plan_.element_bytes;
    for (const TileAxis& axis : axes_) bytes *= axis.taken;
    if (bytes <= room.bytes && lay_out() && plan_.footprint() <= room.footprint) return true;
    run.axis->taken = before;
    lay_out();  // `ragged_` and the split axis steer the next attempt
    return false;
  }

  Room room_for(const Frontier& run) const {
    if (ragged_ && plan_.split.piece_bytes < kLongRunBytes && run.axis == frontier(by_target_).axis)
      return kForRaggedRuns;
    return run.elements * plan_.element_bytes >= kLongRunBytes ? kForLongRuns : kForShortRuns;
  }

  // Works out what follows from the tile's extents. Returns whether its positions can be numbered.
  bool lay_out() {
    const bool misaligned = split_target_runs();
    lay_out_staging();
    ragged_ = false;
    if (misaligned) round_to_sectors();
    const int positions = plan_.target.bytes / plan_.element_bytes;
    plan_.position_count =
        std::min(positions, (plan_.split.piece_bytes + kSectorBytes) / plan_.element_bytes);
    return positions < 1 << (kTileBits - 1);
  }

  // Whether a target run must take all of the tile along `axis` or one entry. That holds across source
  // tensors that differ in misalignment, which only one of the two terms in Note [Tiles] can include.
  bool is_indivisible(const TileAxis& axis) const { return axis.source == kAcrossTensors && leads_differ_; }

  // How much of `axis` a target run takes, when the axes before it make `bytes`.
  int64_t piece_of(const TileAxis& axis, int64_t bytes) const {
    if (bytes >= kLongRunBytes) return 1;
    if (bytes * axis.taken <= 2 * kLongRunBytes || is_indivisible(axis)) return axis.taken;
    int64_t multiple = steps_to_align(bytes, kGatherVecs * kVecBytes);
    while (bytes * multiple > 2 * kLongRunBytes) multiple /= 2;
    return std::max(multiple, kLongRunBytes / bytes / multiple * multiple);
  }

  // Finds the target's run and its split axis. Returns whether runs meet there in the middle of sectors.
  bool split_target_runs() {
    int64_t bytes = plan_.element_bytes, runs = 1;
    uint64_t starts = target_addresses_;
    split_axis_ = nullptr;
    for (TileAxis& axis : axes_) {
      const bool continues = split_axis_ == nullptr && axis.target == bytes;
      axis.halo = 0;
      axis.piece = continues ? piece_of(axis, bytes) : 1;
      bytes *= axis.piece;
      runs *= ceil_div(axis.taken, axis.piece);
      if (axis.piece == axis.extent) continue;
      if (continues) split_axis_ = &axis;
      starts |= axis.piece * axis.target;
      if (continues && !axis.whole()) starts |= axis.taken * axis.target;
    }
    plan_.target.count = runs;
    plan_.target.bytes = bytes;
    plan_.split = {split_axis_ ? int(split_axis_->piece) : 0, int(bytes), 1};
    return split_axis_ != nullptr && starts % kSectorBytes != 0;
  }

  // How many entries of `axis` a target run can reach into, past its own end.
  int64_t reach_along(const TileAxis& axis) const {
    return ceil_div(kSectorBytes - plan_.element_bytes, axis.target);
  }

  // See Note [Whole sectors].
  void round_to_sectors() {
    if (is_indivisible(*split_axis_) && split_axis_->target >= kLongRunBytes) return;
    if (!split_axis_->whole()) {
      const int64_t plain_bytes = plan_.staged_bytes;
      split_axis_->halo = reach_along(*split_axis_);
      lay_out_staging();
      if ((plan_.staged_bytes - plain_bytes) * 100 > plain_bytes * kHaloPercent) {
        split_axis_->halo = 0;
        lay_out_staging();
      }
    }
    ragged_ = (!split_axis_->whole() && split_axis_->halo == 0) ||
              split_axis_->extent * split_axis_->target < kLongRunBytes;
    if (split_axis_->held() == split_axis_->piece) return;
    plan_.split.round_to = kSectorBytes;
    plan_.target.bytes += reach_along(*split_axis_) * split_axis_->target;
  }

  // Finds the source's run. Returns how far into a vector it can start.
  int find_source_run() {
    int64_t bytes = plan_.element_bytes;
    uint64_t starts = source_addresses_;
    bool open = true;
    for (TileAxis* axis : by_source_) {
      axis->in_source_run = open && axis->source <= bytes + kGapBytes;
      open = axis->in_source_run && axis->whole();
      if (axis->in_source_run) {
        axis->staged = axis->source;
        bytes += (axis->held() - 1) * axis->staged;
      }
      if (!open) starts |= axis->in_source_run ? axis->taken * axis->source : axis->source;
    }
    const int slack = kVecBytes - access_width(starts);
    plan_.source.bytes = bytes;
    plan_.source_vecs = ceil_div(bytes + slack, kVecBytes);
    return slack;
  }

  // Calls `visit` on the axes that number the source's runs. They go in the target's order, but with the
  // split axis last, so that the runs that hold the first sector of the halo come before the rest of it.
  template <class Visit>
  void across_source_runs(Visit visit) {
    const size_t first = split_axis_ ? split_axis_ - axes_.data() + 1 : 0;
    for (size_t i = first; i < first + axes_.size(); ++i) {
      TileAxis& axis = axes_[i < axes_.size() ? i : i - axes_.size()];
      if (axis.source != 0 && !axis.in_source_run) visit(axis);
    }
  }

  // Gives every axis its staged stride, with room enough that no two source runs share a vector.
  void lay_out_staging() {
    const int slack = find_source_run();
    struct Box {
      int64_t bytes, runs;
      Box times(int64_t count, int64_t stride) const { return {bytes + (count - 1) * stride, runs * count}; }
    };
    Box box{plan_.source.bytes, 1}, first_sector = box;
    across_source_runs([&](TileAxis& axis) {
      const int64_t least = box.bytes + (is_indivisible(axis) ? 2 * slack : slack);
      axis.staged = least + ((axis.source - least) & (kVecBytes - 1));
      if (axis.halo == 1) {  // Only the first sector of this halo is read.
        box = {axis.taken * axis.staged + first_sector.bytes, axis.taken * box.runs + first_sector.runs};
        return;
      }
      const int64_t needed =
          split_axis_ && &axis < split_axis_ ? std::min(reach_along(axis), axis.held()) : axis.held();
      if (needed > 1) first_sector = box.times(needed, axis.staged);
      box = box.times(axis.held(), axis.staged);
      if (is_indivisible(axis)) box.bytes += slack, first_sector.bytes += slack;
    });
    plan_.source.count = box.runs;
    plan_.staged_bytes = round_up(box.bytes + slack, kSwizzleBytes);
  }

  void list_cuts() {
    int next = kSplit + 1;
    for (TileAxis& axis : axes_) {
      if (&axis != split_axis_ && (axis.taken == 1 || axis.whole())) continue;
      axis.cut = &axis == split_axis_ ? kSplit : next++;
      plan_.cut[axis.cut] = {axis.extent, int(axis.taken), int(axis.held())};
    }
  }

  void list_source_runs() {
    TileRuns& runs = plan_.source;
    across_source_runs([&](const TileAxis& axis) { runs.starts.add_axis(axis.held(), axis.step()); });
    for (const TileAxis* axis : by_source_) {
      if (axis->cut < 0) continue;
      runs.cut[axis->cut] = {1, runs.bytes};
      if (axis->in_source_run) runs.cut[axis->cut] = {int(axis->held()), int(axis->source)};
    }
  }

  void list_target_runs() {
    TileRuns& runs = plan_.target;
    std::vector<std::pair<int64_t, Offset>> across;
    for (const TileAxis& axis : axes_) {
      const int64_t in_run = &axis == split_axis_ ? runs.bytes / axis.target : axis.piece;
      plan_.positions.add_axis(in_run, axis.step());
      plan_.positions_have_leads |= in_run > 1 && is_indivisible(axis);
      if (axis.taken > axis.piece)
        across.emplace_back(ceil_div(axis.taken, axis.piece), axis.step(axis.piece));
      if (axis.cut >= 0)
        runs.cut[axis.cut] = {int(in_run), &axis == split_axis_ ? int(axis.target) : runs.bytes};
    }
    // The runs that one warp gathers should be neighbours in the buffer, and so in different banks.
    std::sort(across.begin(), across.end(),
              [](auto& a, auto& b) { return a.second.staged < b.second.staged; });
    for (const auto& [extent, step] : across) runs.starts.add_axis(extent, step);
  }

  // Tiles that run at the same time should continue each other's runs. So they are numbered as if the tile
  // went on growing, by a whole axis at a time.
  void list_tiles() {
    for (;;) {
      const Frontier source = frontier(by_source_), target = frontier(by_target_);
      TileAxis* axis = source.axis && source.elements < target.elements ? source.axis : target.axis;
      if (axis == nullptr) return;
      Offset step = step_along(*axis, axis->taken);
      if (axis->cut >= 0) step.cut[axis->cut] = 1;
      plan_.tiles.add_axis(ceil_div(axis->extent, axis->taken), step);
      axis->taken = axis->extent;
    }
  }

  // Simulates one warp's first read under each swizzle, and keeps the one with the fewest bank conflicts.
  void choose_swizzle() {
    constexpr int kBanks = 32, kBankBytes = 4, kLongestShift = 12;
    plan_.swizzle_shift = kLongestShift;
    if (plan_.tiles.count() < kFewTiles) return;

    const int per_vec = kVecBytes / plan_.element_bytes;
    const int vecs = std::max(plan_.split.piece_bytes / kVecBytes, 1);
    std::array<uint32_t, kGatherVecs * kGatherRuns> lanes;
    for (int slot = 0; slot < kGatherVecs; ++slot) {
      const int position = plan_.positions[slot % vecs * per_vec].staged;
      for (int run = 0; run < kGatherRuns; ++run)
        lanes[slot * kGatherRuns + run] =
            position + plan_.target.starts[slot / vecs * kGatherRuns + run].staged;
    }
    // Lanes that read the same four bytes share one access.
    std::sort(lanes.begin(), lanes.end());
    const auto end = std::unique(lanes.begin(), lanes.end(),
                                 [](uint32_t a, uint32_t b) { return a / kBankBytes == b / kBankBytes; });
    int fewest = INT32_MAX;
    for (int shift = kLongestShift; shift > 0; --shift) {
      int hits[kBanks] = {}, conflicts = 0;
      for (auto lane = lanes.begin(); lane != end; ++lane)
        conflicts += hits[swizzle(*lane, shift) / kBankBytes % kBanks]++;
      if (conflicts < fewest) fewest = conflicts, plan_.swizzle_shift = shift;
    }
  }

  const uint64_t source_addresses_, target_addresses_;
  bool leads_differ_ = false;   // whether the source tensors differ in misalignment
  std::vector<TileAxis> axes_;  // in the target's order
  Order by_source_, by_target_;
  TileAxis* split_axis_ = nullptr;
  bool ragged_ = false;  // whether target runs often end in the middle of a sector
  TilePlan plan_{};
};

}  // namespace

TilePlan plan_tiles(const StridedCopy& copy) { return Planner(copy).plan(); }

}  // namespace mmops
