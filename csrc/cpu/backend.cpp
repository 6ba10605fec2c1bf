#include "ops/backend.h"

#include "cpu/engines.h"

namespace mmops::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const char* op) : Backend(op), faults_{op} {}

  void run(const Route& route, const Cargo& cargo) override { cpu::move_rows(route, cargo, faults_); }
  void sort_pass(const SortPass& pass) override { cpu::sort_pass(pass, faults_); }
  void run(const ScatterAdd& job) override { cpu::scatter_add(job, faults_); }
  void dot_rows(const RowDots& dots) override { cpu::dot_rows(dots, faults_); }
  void copy_strided(const StridedCopy& copy) override { cpu::copy_strided(copy); }
  void interleave(const Interleave& job) override { cpu::interleave(job); }

  void run(const Segmentation& segmentation, const Reduction& reduction) override {
    cpu::reduce_rows(segmentation, reduction, faults_);
  }

  void for_each(const Step& step, int64_t count) override { cpu::for_each(step, count, faults_); }

 private:
  Faults faults_;
};

}  // namespace

std::unique_ptr<Backend> open_backend(const char* op) { return std::make_unique<CpuBackend>(op); }

}  // namespace mmops::cpu
