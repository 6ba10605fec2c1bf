// The private op with which `generate` chooses its tokens. `ChooseTokens` explains the arguments.
#include "ops/core/precompiled.h"

#include "common/decoding/choose_tokens.h"
#include "ops/decoding/shared.h"

namespace mmops::decoding {
namespace {

Tensor choose_tokens(In logits, In sequences, In marks, OptionalIn noise, In ids, In firsts, int64_t banned,
                     double penalty, double temperature, int64_t top_k, double top_p, double min_p) {
  const Op op("_choose_tokens", {"logits", logits});
  op.check_dim({"logits", logits}, 2, 2);
  op.check_real({"logits", logits});
  const int64_t rows = logits.size(0), vocabulary = logits.size(1), count = marks.size(0);
  TORCH_CHECK(0 < vocabulary && vocabulary <= int64_t(Ranked::kTokenMask), op,
              "expected from 1 to 2^24 - 1 classes, but logits has shape ", logits.sizes());
  for (const Arg& arg : {Arg{"sequences", sequences}, Arg{"ids", ids}, Arg{"firsts", firsts}})
    TORCH_CHECK(is_plain(arg.tensor, logits, {rows}, at::kLong), op, "expected ", arg,
                " to be contiguous, with an int64 for each row");
  const bool is_shared = penalty == 1 && count > 0 && marks.stride(0) == 0;
  TORCH_CHECK(is_plain(is_shared ? marks.narrow(0, 0, 1) : marks, logits, {is_shared ? 1 : count, vocabulary},
                       at::kByte),
              op, "expected marks to be contiguous, with a uint8 for each class of each sequence");
  TORCH_CHECK(!given(noise) || is_plain(*noise, logits, marks.sizes(), at::kFloat), op,
              "expected noise to be contiguous and float32, with the shape of marks");

  const bool is_read_in_place = logits.scalar_type() != at::kDouble && logits.stride(1) == 1;
  const Tensor scores = is_read_in_place ? logits : logits.to(at::kFloat).contiguous();
  const Tensor chosen = op.empty({rows}, at::kLong);
  op.open().run(ChooseTokens{
      data_of(scores), scores.stride(0) * scores.element_size(), dtype_of(scores),
      sequences.const_data_ptr<int64_t>(), rows, count, int(vocabulary), marks.data_ptr<uint8_t>(),
      is_shared ? 0 : vocabulary, uint8_t(banned), float(penalty), float(temperature),
      reinterpret_cast<const float*>(data_or_null(noise)), int(top_k < vocabulary ? top_k : 0), float(top_p),
      float(min_p), chosen.data_ptr<int64_t>(), ids.data_ptr<int64_t>(), firsts.data_ptr<int64_t>()});
  return chosen;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_for_inference<choose_tokens>(
      library,
      "_choose_tokens(Tensor logits, Tensor sequences, Tensor(a!) marks, Tensor? noise, Tensor(b!) ids, "
      "Tensor(c!) firsts, int banned, float penalty, float temperature, int top_k, float top_p, float min_p) "
      "-> Tensor");
}

}  // namespace mmops::decoding
