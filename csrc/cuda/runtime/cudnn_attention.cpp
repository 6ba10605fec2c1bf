// The only file that includes cuDNN's frontend, which is all headers and needs nothing at run time.
#ifdef MMOPS_WITH_CUDNN
#include "cuda/runtime/cudnn_attention.h"

#include <ATen/cudnn/Handle.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <cstring>
#include <map>
#include <mutex>

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

namespace mmops::cuda {
namespace {

namespace fe = cudnn_frontend;
using Job = CudnnAttention;
using Shape = Job::Shape;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// The tensors of a graph. The lists of offsets come last, in the order of `Job::Pitch`.
enum Uid {
  kQ = 1,
  kK,
  kV,
  kOut,
  kLse,
  kGrad,
  kQGrad,
  kKGrad,
  kVGrad,
  kScale,
  kQLengths,
  kKLengths,
  kOffsets
};

// Note [Scratch for any number of tokens]
// Backward has scratch with a row for each token, which the frontend sizes when the graph is built. cuDNN
// itself is given only its addresses. So a graph is built for this many tokens, and a call scales the layout
// up to its own. If the width is no multiple of 16, the frontend instead sizes it for all that the plan could
// hold.
constexpr int64_t kTokensPerUnit = 128;

class Plan : fe::graph::Graph {
 public:
  explicit Plan(const Shape& shape) : shape_(shape) {
    set_io_data_type(shape.is_bfloat16 ? fe::DataType_t::BFLOAT16 : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const Node q = input(kQ, shape.heads, Job::kQPitch, shape.head_strides[0]),
               k = input(kK, shape.kv_heads, Job::kKPitch, shape.head_strides[1]),
               v = input(kV, shape.kv_heads, Job::kVPitch, shape.head_strides[2]);
    shape.is_backward ? describe_backward(q, k, v) : describe_forward(q, k, v);
  }

  fe::error_t build(cudnnHandle_t handle) {
    fe::error_t error = Graph::build(handle, {fe::HeurMode_t::A});
    if (error.is_bad()) return error;
    workspace_bytes_ = get_workspace_size();
    if (!shape_.is_backward || shape_.width % 16 != 0) return error;
    int64_t offset = 0;
    unit_bytes_ = get_fe_workspace_size_subtree();
    return collect_tensors_in_workspace_subtree(unit_layout_, offset);
  }

  void run(const Job& job, cudnnHandle_t handle, const Context& context) const {
    float scale = job.scale;
    std::unordered_map<int64_t, void*> addresses{{kQ, job.q},     {kK, job.k},     {kV, job.v},
                                                 {kOut, job.out}, {kLse, job.lse}, {kScale, &scale}};
    if (shape_.is_backward)
      addresses.insert({{kGrad, job.grad}, {kQGrad, job.q_grad}, {kKGrad, job.k_grad}, {kVGrad, job.v_grad}});

    // See Note [Scratch for any number of tokens]. The frontend keeps an address that it is given.
    const int64_t units = ceil_div(job.tokens, kTokensPerUnit);
    const auto workspace = context.scratch(workspace_bytes_), scratch = context.scratch(units * unit_bytes_);
    for (const auto& [uid, place] : unit_layout_)
      addresses[uid] = static_cast<char*>(scratch.get()) + units * std::get<1>(place);

    for (int64_t first = 0; first < job.lists.capacity; first += shape_.sequences) {
      addresses[kQLengths] = addresses[kKLengths] = job.lists.lengths + first;
      for (const auto& [pitch, list] : offsets_)
        addresses[kOffsets + pitch] = job.lists.scaled + pitch * job.lists.scaled_size() + first;
      const fe::error_t error = execute(handle, addresses, workspace.get());
      TORCH_CHECK(error.code == fe::error_code_t::OK,
                  "mmops::varlen_attention: cuDNN failed: ", error.err_msg);
    }
  }

 private:
  void describe_forward(const Node& q, const Node& k, const Node& v) {
    const auto [out, lse] = sdpa(q, k, v, options<fe::graph::SDPA_attributes>().set_generate_stats(true));
    describe(out, kOut, shape_.heads, Job::kOutPitch, shape_.width)->set_output(true);
    describe_lse(lse)->set_output(true);
  }

  void describe_backward(const Node& q, const Node& k, const Node& v) {
    const Node out = input(kOut, shape_.heads, Job::kOutPitch, shape_.width),
               grad = input(kGrad, shape_.heads, Job::kOutPitch, shape_.width),
               lse = describe_lse(tensor(fe::graph::Tensor_attributes()));
    const auto [q_grad, k_grad, v_grad] = sdpa_backward(q, k, v, out, grad, lse,
                                                        options<fe::graph::SDPA_backward_attributes>()
                                                            .set_max_total_seq_len_q(kTokensPerUnit)
                                                            .set_max_total_seq_len_kv(kTokensPerUnit));
    describe(q_grad, kQGrad, shape_.heads, Job::kQPitch, shape_.width)->set_output(true);
    describe(k_grad, kKGrad, shape_.kv_heads, Job::kKPitch, shape_.width)->set_output(true);
    describe(v_grad, kVGrad, shape_.kv_heads, Job::kVPitch, shape_.width)->set_output(true);
  }

  template <class Options>
  Options options() {
    const Node scale = list(kScale, 1, fe::DataType_t::FLOAT);
    scale->set_is_pass_by_value(true);
    Options options;
    options.set_attn_scale(scale)
        .set_padding_mask(true)
        .set_seq_len_q(list(kQLengths, shape_.sequences, fe::DataType_t::INT32))
        .set_seq_len_kv(list(kKLengths, shape_.sequences, fe::DataType_t::INT32));
    if (shape_.is_causal)
      options.set_diagonal_alignment(fe::DiagonalAlignment_t::TOP_LEFT).set_diagonal_band_right_bound(0);
    if (shape_.window) options.set_diagonal_band_left_bound(shape_.window);
    return options;
  }

  Node list(int64_t uid, int64_t size, fe::DataType_t dtype) {
    return tensor(fe::graph::Tensor_attributes()
                      .set_uid(uid)
                      .set_dim({size, 1, 1, 1})
                      .set_stride({1, 1, 1, 1})
                      .set_data_type(dtype));
  }

  // As [sequences, heads, length, width], where each sequence starts at its own offset.
  Node describe(const Node& node, Uid uid, int64_t heads, Job::Pitch pitch, int64_t head_stride) {
    Node& offsets = offsets_[pitch];
    if (!offsets) offsets = list(kOffsets + int(pitch), shape_.sequences + 1, fe::DataType_t::INT64);
    node->set_uid(uid)
        .set_dim({shape_.sequences, heads, shape_.length, uid == kLse ? 1 : shape_.width})
        .set_stride({shape_.length * shape_.pitches[pitch], head_stride, shape_.pitches[pitch], 1})
        .set_ragged_offset(offsets);
    return node;
  }

  Node describe_lse(const Node& node) {
    node->set_data_type(fe::DataType_t::FLOAT);
    return describe(node, kLse, shape_.heads, Job::kLsePitch, 1);
  }

  Node input(Uid uid, int64_t heads, Job::Pitch pitch, int64_t head_stride) {
    return describe(tensor(fe::graph::Tensor_attributes()), uid, heads, pitch, head_stride);
  }

  Shape shape_;
  std::map<int, Node> offsets_;
  int64_t workspace_bytes_ = 0, unit_bytes_ = 0;
  // For each scratch tensor: what to fill it with, where it starts, and its values.
  std::unordered_map<int64_t, std::tuple<int64_t, int64_t, std::vector<float>>> unit_layout_;
};

// Sole use of the plans, since one may not run in two threads at once. Making a handle or a plan touches no
// stream, so it is allowed during a capture.
class Session {
 public:
  cudnnHandle_t handle() const { return handle_; }

  // Null if cuDNN has none.
  const Plan* plan(const Shape& shape) const {
    static auto& plans =
        *new std::map<Shape, std::unique_ptr<Plan>, ByBytes>;  // they outlive the driver at exit
    const auto [entry, is_new] = plans.try_emplace(shape);
    if (!is_new) return entry->second.get();
    auto plan = std::make_unique<Plan>(shape);
    if (const fe::error_t error = plan->build(handle_); error.code == fe::error_code_t::OK)
      entry->second = std::move(plan);
    else
      TORCH_WARN("mmops::varlen_attention: cuDNN has no plan, so FlashAttention runs instead: ",
                 error.err_msg);
    return entry->second.get();
  }

 private:
  struct ByBytes {
    bool operator()(const Shape& a, const Shape& b) const { return std::memcmp(&a, &b, sizeof(Shape)) < 0; }
  };

  static inline std::mutex mutex_;

  std::lock_guard<std::mutex> lock_{mutex_};
  c10::cuda::CUDAStreamCaptureModeGuard relaxed_{cudaStreamCaptureModeRelaxed};
  cudnnHandle_t handle_ = at::native::getCudnnHandle();  // bound to the current stream
};

}  // namespace

bool has_plan(const Shape& shape) { return Session().plan(shape); }

void run(const CudnnAttention& job, const Context& context) {
  const Session session;
  session.plan(job.shape)->run(job, session.handle(), context);
}

}  // namespace mmops::cuda
#endif
