// append_kv_ and paged_attention, and the private op that does both in a step of `generate`.
#include "ops/core/precompiled.h"

#include "common/decoding/paged_attention.h"
#include "ops/core/autocast.h"
#include "ops/core/overlap.h"
#include "ops/decoding/shared.h"

namespace mmops::decoding {
namespace {

using Scale = std::optional<double>;
using Window = std::optional<int64_t>;

const Call<void(In key_pages, In value_pages, In k, In v, In slots)> append_op{"append_kv_"};
const Call<Tensor(In q, In key_pages, In value_pages, In page_table, In lengths, Scale, Window)> attend_op{
    "_paged_attention"};
const Call<Tensor(In x, In cos, In sin, bool interleaved)> rotary_op{"rotary"};

void refuse_derivatives(const char* op, at::TensorList tensors) {
  TORCH_CHECK_NOT_IMPLEMENTED(!is_differentiated(tensors), "mmops::", op,
                              " has no derivative: call it under torch.no_grad(), or detach its inputs");
}

void check_pages(const Op& op, In key_pages, In value_pages) {
  op.check_device({"key_pages", key_pages});
  op.check_dim({"key_pages", key_pages}, 4, 4);
  op.check_real({"key_pages", key_pages});
  op.check_device({"value_pages", value_pages});
  op.check_same_dtype({"value_pages", value_pages}, {"key_pages", key_pages});
  op.check_shape({"value_pages", value_pages}, key_pages.sym_sizes(), "that of key_pages");
}

void append_shape(In key_pages, In value_pages, In k, In v, In slots) {
  const Op op("append_kv_", {"key_pages", key_pages});
  check_pages(op, key_pages, value_pages);
  op.check_same_rows({"k", k}, {"key_pages", key_pages}, 1, 2);
  op.check_same_rows({"v", v}, {"k", k}, 0, 0);
  op.check_indices({"slots", slots});
  op.check_shape({"slots", slots}, {k.sym_size(0)}, "one for each row of k");
}

void append(In key_pages, In value_pages, In k, In v, In slots) {
  append_shape(key_pages, value_pages, k, v, slots);
  const Op op("append_kv_", {"key_pages", key_pages});
  op.check_writable({"key_pages", key_pages}, {{"k", k}, {"v", v}, {"slots", slots}});
  op.check_writable({"value_pages", value_pages}, {{"k", k}, {"v", v}, {"slots", slots}});
  TORCH_CHECK(!may_overlap(key_pages, value_pages), op,
              "cannot write to key_pages and value_pages: they may share memory");
  const Tensor keys = as_stored_in(key_pages, apart_from(value_pages, k)),
               values = as_stored_in(value_pages, apart_from(key_pages, v)),
               places = apart_from(key_pages, apart_from(value_pages, slots.resolve_neg()));
  const AppendRoute route{{},
                          {op.rows(keys), op.rows(values)},
                          {op.rows(key_pages, 2), op.rows(value_pages, 2)},
                          op.indices(places)};
  op.open().move_rows(route, {row_bytes(k)});
}

void append_autograd(In key_pages, In value_pages, In k, In v, In slots) {
  refuse_derivatives("append_kv_", {key_pages, value_pages, k, v});
  below_autograd(append_op, key_pages, value_pages, k, v, slots);
}

void check_queries(const Op& op, In q, const SymInt& kv_heads, Scale scale, Window window) {
  TORCH_SYM_CHECK(kv_heads.sym_gt(0), op, "expected the keys to have at least one head");
  TORCH_SYM_CHECK((q.sym_size(1) % kv_heads).sym_eq(0), op, "expected the keys' ", kv_heads,
                  " heads to divide those of q, but q has shape ", q.sym_sizes());
  TORCH_CHECK(std::isfinite(scale.value_or(0)), op, "expected scale to be finite, but it is ", *scale);
  TORCH_CHECK(window.value_or(1) > 0, op, "expected window to be positive, but it is ", *window);
}

Tensor attend_shape(In q, In key_pages, In value_pages, In page_table, In lengths, Scale scale,
                    Window window) {
  const Op op("paged_attention", {"q", q});
  op.check_dim({"q", q}, 3, 3);
  check_pages(op, key_pages, value_pages);
  op.check_same_rows({"key_pages", key_pages}, {"q", q}, 3, 2);
  check_queries(op, q, key_pages.sym_size(2), scale, window);
  op.check_indices({"page_table", page_table});
  op.check_dim({"page_table", page_table}, 2, 2);
  op.check_shape({"page_table", page_table}, {q.sym_size(0), page_table.sym_size(1)},
                 "a row for each of q's");
  op.check_indices({"lengths", lengths});
  op.check_shape({"lengths", lengths}, {q.sym_size(0)}, "one for each row of q");
  return op.empty(q.sym_sizes(), q.scalar_type());
}

int64_t byte_stride(In tensor, int64_t dim) {
  return tensor.size(dim) > 1 ? tensor.stride(dim) * tensor.element_size() : 0;
}

StridedHeads heads_of(In x) { return {data_of(x), byte_stride(x, 0), byte_stride(x, 1), byte_stride(x, 2)}; }

Pages pages_of(In x) {
  return {uintptr_t(data_of(x)), byte_stride(x, 0), byte_stride(x, 1), byte_stride(x, 2), byte_stride(x, 3)};
}

IndexMatrix matrix_of(In x) {
  return {data_of(x), byte_stride(x, 0), byte_stride(x, -1), x.scalar_type() == at::kLong};
}

PagedCache cache_of(Pages keys, Pages values, int64_t pages, int64_t page_size, In table, In ends,
                    Window window) {
  page_size = std::min(page_size, kMaxCachedTokens);
  const int64_t capacity = std::min(std::min(table.size(1), kMaxCachedTokens) * page_size, kMaxCachedTokens);
  return {keys,  values,   matrix_of(table),   matrix_of(ends), {}, uint32_t(std::max<int64_t>(page_size, 1)),
          pages, capacity, window.value_or(0), /*chunk=*/0};
}

PagedAttention job_of(In q, In out, const PagedCache& cache, int64_t kv_heads, Scale scale) {
  return {heads_of(q), heads_of(out), cache,     q.size(0),
          q.size(1),   kv_heads,      q.size(2), scale.value_or(1 / std::sqrt(q.size(2))),
          dtype_of(q)};
}

Tensor attend(In q, In key_pages, In value_pages, In page_table, In lengths, Scale scale, Window window) {
  const Tensor out = attend_shape(q, key_pages, value_pages, page_table, lengths, scale, window);
  const Backend backend = Op("paged_attention", {"q", q}).open();
  const PagedCache cache = cache_of(pages_of(key_pages), pages_of(value_pages), key_pages.size(0),
                                    key_pages.size(1), page_table, lengths, window);
  if (out.numel() > 0) backend.run(job_of(q, out, cache, key_pages.size(2), scale));
  return out;
}

Tensor attend_autograd(In q, In key_pages, In value_pages, In page_table, In lengths, Scale scale,
                       Window window) {
  refuse_derivatives("paged_attention", {q, key_pages, value_pages});
  return below_autograd(attend_op, q, key_pages, value_pages, page_table, lengths, scale, window);
}

Tensor paged_attention(In q, In key_pages, In value_pages, In page_table, In lengths, Scale scale,
                       Window window) {
  return attend_op(q, key_pages, value_pages, page_table, lengths, scale, window);
}

// Adds a `NewToken` to each row of a cache, and attends over the row. `table` holds the addresses of pages
// that are `[2, kv_heads, page_size, D]` and aligned, which nothing can check: see Note [Tables of
// addresses]. A row has its tokens from `firsts` to `ends`, the new one included.
Tensor attend_step(In q, In k, In v, In table, In firsts, In ends, int64_t page_size, Scale scale,
                   Window window, Window chunk, OptionalIn q_weight, OptionalIn k_weight, double eps,
                   double offset, OptionalIn cos, OptionalIn sin, bool interleaved) {
  const Op op("paged_attention", {"q", q});
  op.check_dim({"q", q}, 3, 3);
  op.check_real({"q", q});
  op.check_same_rows({"k", k}, {"q", q}, 2, 2);
  op.check_same_rows({"v", v}, {"k", k}, 0, 0);
  check_queries(op, q, k.size(1), scale, window);
  const int64_t rows = q.size(0), kv_heads = k.size(1), width = q.size(2);
  for (const Arg& index : {Arg{"table", table}, Arg{"firsts", firsts}, Arg{"ends", ends}})
    op.check_indices(index);
  for (const Arg& arg : {Arg{"k", k}, Arg{"table", table}, Arg{"firsts", firsts}, Arg{"ends", ends}})
    TORCH_CHECK(arg->size(0) == rows, op, "expected ", arg, " to have a row for each of q's");

  const Tensor out = op.empty(q.sym_sizes(), q.scalar_type());
  const Backend backend = op.open();
  const int64_t bytes = q.element_size(), head_bytes = width * bytes;
  const Pages keys{0, 1, head_bytes, page_size * head_bytes, bytes};
  Pages values = keys;
  values.address = kv_heads * keys.head_stride;
  PagedCache cache = cache_of(keys, values, INT64_MAX, page_size, table, ends, window);
  cache.firsts = matrix_of(firsts);
  cache.chunk = std::min(chunk.value_or(0), kMaxCachedTokens);
  PagedAttention job = job_of(q, out, cache, kv_heads, scale);

  const int64_t turned = given(cos) ? cos->size(-1) : 0;
  const auto is_table = [&](OptionalIn x) { return !given(cos) || is_plain(*x, q, {rows, 1, turned}); };
  const auto is_weight = [&](OptionalIn x) { return !given(x) || is_plain(*x, q, {width}); };
  if (job.runs_on_tensor_cores(backend.gpu()) && is_weight(q_weight) && is_weight(k_weight) &&
      is_table(cos) && is_table(sin) && turned % 2 == 0 && turned <= width) {
    job.token = {heads_of(k), heads_of(v),   data_or_null(q_weight), data_or_null(k_weight),
                 float(eps),  float(offset), data_or_null(cos),      data_or_null(sin),
                 int(turned), interleaved};
    backend.run(job);
    return out;
  }
  const auto prepare = [&](In x, OptionalIn weight) {
    const Tensor normed = given(weight) ? rms_norm_op(x, weight, eps, offset) : x;
    return given(cos) ? rotary_op(normed, *cos, sin.value(), interleaved) : normed;
  };
  const Tensor query = prepare(q, q_weight), key = prepare(k, k_weight).contiguous(), value = v.contiguous();
  backend.for_each(StoreNewToken{cache, data_of(key), data_of(value), kv_heads, head_bytes}, key.nbytes());
  job.q = heads_of(query);
  backend.run(job);
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mmops, library) {
  define_in_place<append_op, append_shape, append, 0, 1>(
      library,
      "append_kv_(Tensor(a!) key_pages, Tensor(b!) value_pages, Tensor k, Tensor v, Tensor slots) -> ()");
  library.impl("append_kv_", torch::dispatch(c10::DispatchKey::Autograd, TORCH_FN(append_autograd)));
  define_composite<paged_attention>(
      library,
      "paged_attention(Tensor q, Tensor key_pages, Tensor value_pages, Tensor page_table, Tensor lengths, "
      "float? scale=None, int? window=None) -> Tensor");
  follow_autocast(library, "paged_attention");
  define<attend_shape, attend, attend_autograd>(
      library,
      "_paged_attention(Tensor q, Tensor key_pages, Tensor value_pages, Tensor page_table, Tensor lengths, "
      "float? scale, int? window) -> Tensor");
  define_for_inference<attend_step>(
      library,
      "_attend_step(Tensor q, Tensor k, Tensor v, Tensor table, Tensor firsts, Tensor ends, int page_size, "
      "float? scale, int? window, int? chunk, Tensor? q_weight=None, Tensor? k_weight=None, float eps=0.0, "
      "float offset=0.0, Tensor? cos=None, Tensor? sin=None, bool interleaved=False) -> Tensor");
}

}  // namespace mmops::decoding
