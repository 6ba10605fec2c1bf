// Shares a pass's pairs out among the libraries, and merges their results. See Note [Attention in parts].
#include "ops/core/precompiled.h"

#include "ops/attention/pass.h"

#include <ATen/OpMathType.h>

#include "common/attention/merge.h"

namespace mmops::attention {
namespace {

int32_t* ints_in(In tensor) { return tensor.mutable_data_ptr<int32_t>(); }

// It is contiguous, or else FlashAttention's log-sum-exps, which are float32.
CheckSequences::Cleared as_words(In tensor) {
  const int64_t words = row_bytes(tensor) / sizeof(uint32_t);
  auto* data = reinterpret_cast<uint32_t*>(data_of(tensor));
  if (tensor.is_contiguous()) return {data, words, words, 1};
  TORCH_INTERNAL_ASSERT(tensor.dim() == 2 && tensor.scalar_type() == at::kFloat);
  return {data, words, tensor.stride(0), tensor.stride(1)};
}

// The results so far, into which each further part is merged.
class Parts {
 public:
  Parts(const Pass& pass, const Operands& operands, const Results& total)
      : pass_(pass), operands_(operands), total_(total), tile_(tile_size(pass.sizes.tokens)) {}

  // The pairs of each sequence that the band holds.
  void add_sequences(In runs) const {
    add_short_runs({runs_in(runs), nullptr, pass_.sizes.band});
    add_long_runs(runs, 0, pass_.sizes.band);
  }

  // The pairs of each span that the band does not hold: a triangle on either side of it.
  void add_spans(In runs) const {
    const Band band = pass_.sizes.band;
    add_short_runs({nullptr, runs_in(runs), band});
    add_long_runs(runs, band.right + 1, {0, Band::kEndless});
    add_long_runs(runs, -(band.left + 1), {Band::kEndless, 0});
  }

 private:
  void add_short_runs(const Pairs& pairs) const {
    const int64_t padded = round_up(pass_.sizes.tokens, tile_);
    const Tensor members = pass_.op.empty({padded}, at::kInt), queries = pass_.op.empty({padded}, at::kInt);
    pass_.backend.for_each(SelectShortRuns{pairs, tile_, ints_in(members), ints_in(queries)}, padded);
    merge(total_, pass_.on_tiles(operands_, pairs, members), operands_.is_backward() ? members : queries);
  }

  // The pairs of each run that `band` holds, once the keys have been moved back by `shift` tokens.
  void add_long_runs(In runs, int64_t shift, Band band) const {
    const int64_t trim = std::abs(shift), rows = pass_.sizes.tokens - trim;
    ListLongRuns list{runs_in(runs), pass_.sizes.tokens, tile_, trim};
    if (trim >= pass_.sizes.max_length || list.slots() == 0) return;
    const Tensor members = pass_.op.empty({rows}, at::kInt),
                 q_starts = pass_.op.empty({list.start_count()}, at::kInt),
                 k_starts = pass_.op.empty({list.start_count()}, at::kInt);
    list.members = ints_in(members), list.q_starts = ints_in(q_starts), list.k_starts = ints_in(k_starts);
    pass_.backend.for_each(list, rows);

    const auto queries = [&](In tensor) { return tensor.narrow(0, shift < 0 ? trim : 0, rows); };
    const auto keys = [&](In tensor) { return tensor.narrow(0, shift > 0 ? trim : 0, rows); };
    const Results part =
        pass_.by_flash(operands_.map(queries, keys), q_starts, k_starts, band, pass_.sizes.max_length - trim);
    merge(total_.map(queries, keys), part, members);
  }

  void merge(const Results& total, const Results& part, In selection) const {
    const auto run = [&](In into, In from, int64_t width, In into_lse, In from_lse) {
      const auto view = [](In lse) {
        return lse.defined() ? MergeRows::LogSumExps{data_of(lse), lse.stride(0), lse.stride(1)}
                             : MergeRows::LogSumExps{};
      };
      const int64_t rows = into.size(0), pieces = into.numel() / width;
      pass_.backend.run(MergeRows{dtype_of(into), rows, width, WideDivmod(pieces / rows, pieces),
                                  ints_in(selection), data_of(into), data_of(from), view(into_lse),
                                  view(from_lse)});
    };
    if (!operands_.is_backward()) return run(total.of_q, part.of_q, total.of_q.size(2), total.lse, part.lse);
    // A sum needs no whole heads, so neighbouring threads take neighbouring pieces.
    for (const auto gradient : {&Results::of_q, &Results::of_k, &Results::of_v})
      run(total.*gradient, part.*gradient, MergeRows::kPiece, {}, {});
  }

  const Pass& pass_;
  const Operands& operands_;
  const Results& total_;
  int64_t tile_;
};

// The pairs of each sequence that the band holds.
Results within_the_band(const Pass& pass, const Operands& operands) {
  if (pass.kernel == Kernel::kCudnn)
    if (std::optional<Results> results = pass.by_cudnn(operands)) return *std::move(results);

  const Tensor starts = pass.starts();
  Results results;
  if (pass.kernel == Kernel::kTiledFlash) {
    const auto zeroed = [](In tensor) { return tensor.zero_(); };
    results = pass.empty_results(operands).map(zeroed, zeroed);
    if (!operands.is_backward()) results.lse.fill_(-INFINITY);
    Parts(pass, operands, results).add_sequences(pass.find_runs(starts).sequences);
  } else {
    results = pass.by_flash(operands, starts, starts, pass.sizes.band, pass.sizes.max_length);
  }
  pass.check_sequences({}, results);
  return results;
}

}  // namespace

Results Pass::run(const Operands& operands) const {
  if (kernel == Kernel::kCpu) return on_each_sequence(operands);
  if (kernel == Kernel::kComposed || kernel == Kernel::kMasked) return on_masked_blocks(operands);
  const Results results = within_the_band(*this, operands);
  if (spans.defined()) Parts(*this, operands, results).add_spans(find_runs(starts()).spans);
  return results;
}

Results Pass::empty_results(const Operands& operands) const {
  const auto like = [&](In tensor) { return op.empty(tensor.sym_sizes(), tensor.scalar_type()); };
  if (operands.is_backward()) return {like(operands.q), like(operands.k), like(operands.v)};
  return {like(operands.q),
          {},
          {},
          op.empty({sizes.tokens, sizes.heads}, at::toOpMathType(operands.q.scalar_type()))};
}

void Pass::check_sequences(const CheckSequences::Lists& lists, const Results& cleared) const {
  CheckSequences job{op.indices(offsets), sizes.tokens, sizes.max_length, lists};
  int count = 0;
  for (const Tensor* tensor : {&cleared.of_q, &cleared.of_k, &cleared.of_v, &cleared.lse})
    if (tensor->defined()) job.cleared[count++] = as_words(*tensor);
  backend.run(job);
}

Tensor Pass::starts() const {
  const int64_t capacity = std::max<int64_t>(sizes.sequences, 1);
  const Tensor starts = op.empty({capacity + 1}, at::kInt);
  check_sequences({capacity, ints_in(starts)});
  return starts;
}

Runs Pass::find_runs(In starts) const {
  const int64_t padded = round_up(sizes.tokens, tile_size(sizes.tokens));
  Runs runs{op.empty({padded, 2}, at::kInt)};
  FindRuns step{ints_in(starts), starts.numel() - 1};
  Tensor sorted, order;
  if (spans.defined()) {
    runs.spans = op.empty({padded, 2}, at::kInt);
    std::tie(sorted, order) = spans.sort(/*stable=*/true, 0, /*descending=*/false);
    step.spans = op.indices(spans), step.sorted_spans = op.indices(sorted), step.order = op.indices(order);
  }
  step.sequence_of = runs_in(runs.sequences), step.span_of = runs_in(runs.spans);
  backend.for_each(step, padded);
  return runs;
}

}  // namespace mmops::attention
