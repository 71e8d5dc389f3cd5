// The definition of each op, in plain FP32. Threads only ever share out work that is independent.
#pragma once

#include "kernels/host/host_backend.h"

namespace outrider::kernels {

// Being a yardstick, it takes scratch memory from the heap as it goes and needs a workspace only for adapters.
class ReferenceBackend : public HostBackend {
 public:
  using HostBackend::HostBackend;

  [[nodiscard]] DeviceInfo info() const override;
  [[nodiscard]] size_t matrix_bytes(const MatrixSpec& spec) const override;
  [[nodiscard]] size_t kv_page_bytes(const AttentionShape& shape) const override;
  [[nodiscard]] size_t delta_state_bytes(const DeltaNetShape& shape) const override;
  [[nodiscard]] WorkspaceBytes workspace_bytes(const StepLimits& limits) const override {
    return {AdapterWorkspace(limits, nullptr).num_bytes};
  }
  [[nodiscard]] std::unique_ptr<Matrix> load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                                    std::byte* storage) override;

  void embed(const Matrix& table, const Stream& stream) override;
  void normalize(const Stream& stream, int width) override;
  void project(const Matrix& matrix, const float* bias, Activations input, Activations output) override;
  void project_into_stream(const Matrix& matrix, const float* bias, Activations input, const Stream& stream) override;
  // With a null output it only writes the cache, which spares a test the square of a long context.
  void attention(const AttentionOp& op) override;
  void delta_net(const DeltaNetOp& op) override;
  void experts(const ExpertsOp& op) override;
  void project_logits(const Matrix& head, const float* bias, Activations input, float* logits) override;

 protected:
  [[nodiscard]] SampleResult sample_row(std::span<float> logits, const SampleRequest& request) const override;
  void read_matrix_row(const Matrix& matrix, int row, std::span<float> values) const override;
  void multiply_dense_rows(const Matrix& matrix, std::span<const float> input, float* output) override;
  void multiply_adapted(const AdaptedProductOp& op, std::span<const int> rows, float* output,
                        int output_width) override;

 private:
  // [rows][num_outputs] = one expert's matrix * input + bias, for input [rows][num_inputs]. A gated matrix's bias is
  // [num_outputs][gate, up].
  std::vector<float> multiply(const Matrix& matrix, int expert, const float* bias, std::span<const float> input,
                              const AdapterTerms& terms = {});
  // The same with adapters, which may be null. Row i of the input takes the scales of the step's row step_rows[i].
  std::vector<float> multiply(const Matrix& matrix, const MatrixAdapters* adapters, int expert, const float* bias,
                              std::span<const float> input, std::span<const int> step_rows);

  // For each run of the step, what it saw of the ring that was written last, since a long run outlasts its ring.
  std::vector<std::vector<float>> ring_entries_;
};

}  // namespace outrider::kernels
