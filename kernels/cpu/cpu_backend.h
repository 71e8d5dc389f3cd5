// The backend for the host's processor. A row's result never depends on its companions, at any size of step.
#pragma once

#include <algorithm>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/vector_kernels.h"
#include "kernels/host/host_backend.h"
#include "kernels/lasting_state.h"
#include "kernels/reference/math.h"

namespace outrider::kernels::cpu {

// Dense rows as products read them.
struct ProductInput {
  const float* values = nullptr;
  const InputGroup* groups = nullptr;  // the same rows in 8 bits, if a quantised matrix is to read them
};

// output[output_rows[i]] = matrix * input[input_rows[i]] + bias. With weights, output += weights[i] * that.
struct Product {
  const PackedMatrix* matrix = nullptr;
  int expert = 0;
  const float* bias = nullptr;  // for a gated matrix, [num_outputs][gate, up]
  ProductInput input;
  std::span<const int> input_rows;
  float* output = nullptr;
  int output_width = 0;
  const int* output_rows = nullptr;
  const float* weights = nullptr;
  AdapterTerms terms;
};

// Ops run one at a time, so most of these share memory.
struct Workspace {
  InputGroup* groups = nullptr;
  float* convolved = nullptr;          // [rows][conv_channels]
  float* folded = nullptr;             // [runs][max_drafts][conv_channels]: the same for accepted drafts
  float* router_logits = nullptr;      // [rows][num_experts + 1]
  float* expert_hidden = nullptr;      // [rows * num_used][expert_width]
  float* shared_hidden = nullptr;      // [rows][shared_width]
  float* branch = nullptr;             // [rows][norm_branch_width]: what an op brings, where that is not simply added
  std::byte* spilled_pages = nullptr;  // see kernels/ring.h; these outlive their op
};

class CpuBackend final : public HostBackend, public LastingState {
 public:
  CpuBackend(int num_threads, std::string title, const VectorKernels& kernels)
      : HostBackend(num_threads), title_(std::move(title)), kernels_(kernels) {}

  [[nodiscard]] DeviceInfo info() const override;
  [[nodiscard]] size_t matrix_bytes(const MatrixSpec& spec) const override;
  [[nodiscard]] size_t kv_page_bytes(const AttentionShape& shape) const override;
  [[nodiscard]] size_t delta_state_bytes(const DeltaNetShape& shape) const override;
  [[nodiscard]] std::vector<StateRange> lasting_ranges(const DeltaNetShape& shape) const override;
  [[nodiscard]] WorkspaceBytes workspace_bytes(const StepLimits& limits) const override;

  void prepare(const StepLimits& limits, std::byte* workspace) override;
  [[nodiscard]] std::unique_ptr<Matrix> load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                                    std::byte* storage) override;
  void set_step(const StepLayout& layout) override;

  void embed(const Matrix& table, const Stream& stream) override;
  void normalize(const Stream& stream, int width) override;
  void project(const Matrix& matrix, const float* bias, Activations input, Activations output) override;
  void project_into_stream(const Matrix& matrix, const float* bias, Activations input, const Stream& stream) override;
  void attention(const AttentionOp& op) override;
  void delta_net(const DeltaNetOp& op) override;
  void experts(const ExpertsOp& op) override;
  void project_logits(const Matrix& head, const float* bias, Activations input, float* logits) override;

 private:
  // Consecutive queries of one run and KV head, counted as row * group size + head in the group.
  struct QueryTile {
    int run;
    int kv_head;
    int first_query;
    int num_queries;
  };

  // The step's (row, expert) pairs in order of expert.
  struct Routing {
    std::vector<reference::ExpertChoice> choices;  // [rows][num_used]
    std::vector<int> ends;                         // where each expert's pairs end
    std::vector<int> rows;
    std::vector<float> weights;
    std::vector<float> shared_weights;  // by row
  };

  [[nodiscard]] SampleResult sample_row(std::span<float> logits, const SampleRequest& request) const override;
  void read_matrix_row(const Matrix& matrix, int row, std::span<float> values) const override;
  void multiply_dense_rows(const Matrix& matrix, std::span<const float> input, float* output) override;
  void multiply_adapted(const AdaptedProductOp& op, std::span<const int> rows, float* output,
                        int output_width) override;

  [[nodiscard]] std::span<const int> first_rows(int count) const { return std::span(counting_).first(count); }
  [[nodiscard]] std::span<const int> step_rows() const { return first_rows(step().num_rows()); }

  // Calls body(first, end) on ranges that cover `count` items, a few for each thread.
  template <typename Body>
  void for_ranges(int count, int min_range, const Body& body) {
    const int64_t num_tasks = std::min((count + min_range - 1) / min_range, kTasksPerThread * num_threads());
    pool().for_each(static_cast<int>(num_tasks), [&](int64_t task) {
      body(static_cast<int>(count * task / num_tasks), static_cast<int>(count * (task + 1) / num_tasks));
    });
  }

  // Rounds these rows to 8 bits in the workspace, replacing what an earlier call left there.
  ProductInput quantized(const float* values, int width, std::span<const int> rows);
  ProductInput input_for(const PackedMatrix& matrix, const float* values, std::span<const int> rows);
  void multiply_strips(const Product& product, int first_strip, int end_strip) const;
  void multiply_rows(const Matrix& matrix, const float* bias, const float* input, std::span<const int> rows,
                     float* output, int output_width, const float* weights = nullptr,
                     const MatrixAdapters* adapters = nullptr);

  // Page `index` of the run's sequence: in its table or ring, or else where it is spilled, which is null if it is not.
  [[nodiscard]] std::byte* cache_page(const AttentionOp& op, int run, int index) const;
  [[nodiscard]] std::byte* spilled_page(const AttentionOp& op, int run, int index) const;
  void spill_rings(const AttentionOp& op);
  void cache_row(const AttentionOp& op, int row, const float* turns) const;
  void prepare_attention_row(const AttentionOp& op, int row) const;
  void attend(const AttentionOp& op, const QueryTile& tile) const;
  // Accepted drafts are the rows before the run's first, so `index` may be negative.
  [[nodiscard]] float* convolved_row(const DeltaNetShape& shape, int run, int index) const;
  void convolve(const DeltaNetOp& op, int run, int head) const;
  void apply_delta_rule(const DeltaNetOp& op, int run, int head) const;
  void route(const ExpertsOp& op);
  void add_down_products(std::span<Product> products, const float* hidden, int num_hidden_rows,
                         const MatrixAdapters* adapters);

  static constexpr int kTasksPerThread = 6;  // enough to even out threads of unequal speed, few enough to stream

  std::string title_;
  const VectorKernels& kernels_;
  Workspace workspace_;
  std::vector<int> counting_;  // 0, 1, 2, ...
  std::vector<float> ones_;
  std::vector<int> run_starts_;    // each run's first row
  std::vector<int> row_runs_;      // each row's run
  std::vector<int> spill_starts_;  // each run's first spilled page
  std::vector<QueryTile> query_tiles_;
  Routing routing_;
  std::vector<Product> gate_up_products_;
  std::vector<Product> down_products_;
};

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

}  // namespace outrider::kernels::cpu
