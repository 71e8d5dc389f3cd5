#include "kernels/cuda/chain.h"

#include <algorithm>
#include <array>
#include <utility>

namespace outrider::kernels::cuda {
namespace {

// A block's sums and inputs may take this much, which leaves its ring room for two of the largest slots.
constexpr int kMaxWorkBytes = 64 << 10;
constexpr int kMaxBlockStrips = kChainThreads / kStripPairs;
constexpr int kMailAlignmentBytes = 128;

ChainSegment whole_segment(const ProductSegment& product) {
  return {.product = product,
          .num_strips = ceil_div(product.weights.num_rows, kStripRows),
          .bytes_per_strip = strip_bytes(product.weights.format),
          .blocks_per_span = span_blocks(product.weights.format),
          .num_blocks = 1};
}

int max_block_strips(std::span<const ChainSegment> segments) {
  int most = 0;
  for (const ChainSegment& segment : segments) most = std::max(most, ceil_div(segment.num_strips, segment.num_blocks));
  return most;
}

// A block works on one segment. Each further block goes to the segment whose blocks have most to read.
std::vector<ChainSegment> deal_product(const ProductParams& params, int num_blocks) {
  std::vector<ChainSegment> segments;
  for (int first_tile = 0; first_tile < params.num_bands; first_tile += segments.back().product.weights.num_bands) {
    segments.push_back(whole_segment(params.segments[segments.size()]));
    segments.back().first_tile = first_tile;
  }
  const auto load = [](const ChainSegment& s) {
    return s.num_blocks == s.num_strips ? 0 : static_cast<double>(s.num_strips) * s.task_bytes() / s.num_blocks;
  };
  for (auto left = num_blocks - std::ssize(segments); left > 0; --left) {
    ChainSegment& busiest = *std::ranges::max_element(segments, {}, load);
    if (load(busiest) > 0) ++busiest.num_blocks;
  }
  int next_block = 0;
  for (ChainSegment& s : segments) s.first_block = std::exchange(next_block, next_block + s.num_blocks);
  return segments;
}

std::vector<ChainSegment> expert_segments(const ExpertProduct& product) {
  std::vector<ChainSegment> segments{whole_segment(pass_segment(*product.routed, 0, product.bias))};
  if (product.shared != nullptr) segments.push_back(whole_segment(pass_segment(*product.shared, 0)));
  return segments;
}

// A block has some strips of one choice. There are blocks enough for one a choice.
std::vector<ChainSegment> deal_gate_up(const ExpertProduct& product, int num_used, int num_blocks) {
  std::vector<ChainSegment> segments = expert_segments(product);
  for (int num_strips = 1;; ++num_strips) {
    for (ChainSegment& segment : segments) segment.num_blocks = ceil_div(segment.num_strips, num_strips);
    const int num_routed_blocks = num_used * segments.front().num_blocks;
    if (segments.size() > 1) segments.back().first_block = num_routed_blocks;
    if (num_routed_blocks + (segments.size() > 1 ? segments.back().num_blocks : 0) <= num_blocks) return segments;
  }
}

// A block has the same strips of every choice.
std::vector<ChainSegment> deal_down(const ExpertProduct& product, int num_blocks) {
  std::vector<ChainSegment> segments = expert_segments(product);
  for (ChainSegment& segment : segments) segment.num_blocks = std::min(segment.num_strips, num_blocks);
  return segments;
}

int mail_bytes(int num_values, bool is_float) {
  return round_up<int>(num_values * (is_float ? sizeof(float) : sizeof(__half)), kMailAlignmentBytes);
}

}  // namespace

bool Chain::try_add_product(const MatrixSpec& spec, const ProductParams& params, KernelWork work) {
  if (!is_wanted() || params.num_rows != 1) return false;
  std::vector<ChainSegment> segments = deal_product(params, step_.queue->num_multiprocessors());
  const ProductSegment& first = params.segments[0];
  const int num_strips = max_block_strips(segments);
  const int work_bytes = chain_work_bytes(first.weights.num_spans, num_strips);
  if (num_strips > kMaxBlockStrips || work_bytes > kMaxWorkBytes) return false;

  ChainPhase phase{
      .num_shared_tiles = params.num_shared_tiles, .spans_per_share = params.spans_per_share, .output = params.output};
  // Floats may be for the stream, and then its norm must fit too.
  const bool is_float = first.epilogue == Epilogue::kAddFloat || first.epilogue == Epilogue::kStoreFloat;
  const Use use{is_float ? 2 : 1, static_cast<int>(segments.size()), is_float ? 1 : 0, 0,
                mail_bytes(spec.num_inputs, false) + (is_float ? mail_bytes(spec.num_outputs(), true) : 0)};
  if (!last_makes(params.input, spec.num_inputs, /*is_float=*/false) || !has_room_for(use)) {
    open();
    phase.input = params.input;
  } else if (last().kind != PhaseKind::kNorm) {
    phase.input_mail = mail_last_result();
  }
  // The residual in global memory may be older than the blocks' copies.
  if (first.epilogue == Epilogue::kAddFloat && params.output == params_.residual) {
    phase.adds_residual = true;
    for (ChainSegment& segment : segments) segment.product.epilogue = Epilogue::kStoreFloat;
  }
  const Result result{first.first_output == 0 ? params.output : nullptr, spec.num_outputs(), is_float, params.input};
  if (segments.front().product.epilogue != Epilogue::kAddFloat && first.first_output == 0) supersede(params.output);
  append(phase, segments, work_bytes, result, describe_product(spec), work);
  return true;
}

bool Chain::try_add_norm(const Stream& stream, int width, const StreamAddend& addend) {
  if (!is_wanted() || width > kMaxChainWidth || addend.experts.pairs_per_row > 0) return false;
  ChainPhase phase{.kind = PhaseKind::kNorm, .has_branch = addend.rows != nullptr};
  if (last_makes(phase.has_branch ? addend.rows : stream.residual, width, /*is_float=*/true) &&
      can_keep(stream.residual, width) && has_room_for({1, 0, 1, 0, mail_bytes(width, true)})) {
    const bool last_adds = params_.segments[last().first].product.epilogue == Epilogue::kAddFloat;
    if (phase.has_branch && last_adds) return false;
    phase.adds_residual = phase.has_branch ? !addend.replaces : last_adds;
    phase.input_mail = mail_last_result();
    supersede(stream.residual);
  } else if (phase.has_branch) {
    return false;
  } else {
    open();
  }
  supersede(stream.normed.data);
  params_.residual = stream.residual;
  params_.width = width;
  phase.first = use_.num_norms++;
  params_.norms[phase.first] = stream;
  const int work_bytes = chain_input_bytes(ceil_div(width, kSpanColumns));
  append(phase, {}, work_bytes, {stream.normed.data, width}, "norm", {});
  return true;
}

bool Chain::try_add_delta_net(const DeltaNetOp& op, KernelWork work) {
  const DeltaNetShape& shape = op.shape;
  const int num_inputs = shape.conv_channels() + shape.output_width() + 2 * shape.num_value_heads;
  const int work_bytes =
      chain_delta_offset(shape) + std::max(kMinChainDeltaBytes, kChainDeltaRowOffset + mail_bytes(num_inputs, false));
  if (!is_wanted() || !last_makes(op.input.data, num_inputs, /*is_float=*/false) ||
      last().kind != PhaseKind::kProduct || !has_room_for({1, 0, 0, 1, mail_bytes(num_inputs, false)}) ||
      work_bytes > kMaxWorkBytes || shape.num_value_heads > step_.queue->num_multiprocessors()) {
    return false;
  }
  const ChainPhase phase{.kind = PhaseKind::kDelta,
                         .input_mail = mail_last_result(),
                         .first = use_.num_deltas++,
                         .output = op.output.data};
  params_.deltas[phase.first] = op;
  supersede(op.output.data);
  append(phase, {}, work_bytes, {op.output.data, shape.output_width()}, "delta decode", work);
  return true;
}

bool Chain::try_add_experts(const ExpertsOp& op, const ExpertProduct& gate_up, const ExpertProduct& down) {
  const ExpertsShape& shape = op.shape;
  const int num_blocks = step_.queue->num_multiprocessors();
  const int num_choices = shape.num_used + (gate_up.shared != nullptr ? 1 : 0);
  const int choice_stride = round_up(shape.expert_width, kSpanColumns);
  const int num_hidden = shape.num_used * choice_stride + shape.shared_width;
  const Use use{
      3, 4, 1, 0,
      mail_bytes(shape.num_experts + 1, true) + mail_bytes(num_hidden, false) + mail_bytes(shape.width, true)};
  if (!is_wanted() || !is_open() || result_.input != gate_up.input || !can_keep(op.stream.residual, shape.width) ||
      op.adapters != nullptr || std::max(num_passes(gate_up.routed), num_passes(gate_up.shared)) > 1 ||
      num_choices > num_blocks || !has_room_for(use)) {
    return false;
  }
  const std::vector<ChainSegment> firsts = deal_gate_up(gate_up, shape.num_used, num_blocks);
  const std::vector<ChainSegment> seconds = deal_down(down, num_blocks);
  const int num_down_spans = shape.num_used * seconds.front().product.weights.num_spans +
                             (seconds.size() > 1 ? seconds.back().product.weights.num_spans : 0);
  // The down phase also parks a word for each thread.
  const std::array work_bytes{chain_work_bytes(firsts.front().product.weights.num_spans, max_block_strips(firsts)),
                              chain_work_bytes(num_down_spans, max_block_strips(seconds)) + kChainThreads * 4};
  if (std::ranges::max(work_bytes) > kMaxWorkBytes || max_block_strips(firsts) > kMaxBlockStrips ||
      num_choices * max_block_strips(seconds) > kMaxBlockStrips) {
    return false;
  }

  params_.routing = {shape.num_experts, shape.num_used, num_choices};
  params_.residual = op.stream.residual;
  params_.width = shape.width;
  const int guess_mail = has_room_for({use.num_phases + 1, use.num_segments + 1, use.num_norms, 0,
                                       use.mail_bytes + mail_bytes(shape.num_experts + 1, true)})
                             ? try_insert_guess()
                             : kNoMail;
  params_.expert_scales[use_.num_phases] = op.expert_scales;
  last().output = nullptr;  // the logits are scratch
  append({.kind = PhaseKind::kGateUp,
          .input_mail = mail_last_result(),
          .guess_mail = guess_mail,
          .choice_stride = choice_stride},
         firsts, work_bytes[0], {nullptr, num_hidden}, describe_product(gate_up.routed->spec()),
         expert_work(gate_up, shape, 1));
  const bool adds = only_adds(op.stream);
  float* sums = adds ? op.stream.residual : step_.chain_sums;
  supersede(sums);
  append({.kind = PhaseKind::kDown,
          .input_mail = mail_last_result(),
          .choice_stride = choice_stride,
          .output = sums,
          .adds_residual = adds},
         seconds, work_bytes[1], {sums, shape.width, /*is_float=*/true}, describe_product(down.routed->spec()),
         expert_work(down, shape, 1));
  launch_norm(step_, op.stream, shape.width, {.rows = adds ? nullptr : sums});
  return true;
}

int Chain::try_insert_guess() {
  using enum PhaseKind;
  constexpr std::array kLayer{kNorm, kProduct, kDelta, kProduct, kNorm, kProduct};
  if (step_.tuning.guesses == 0 || use_.num_phases < std::ssize(kLayer)) return kNoMail;
  const std::span layer = std::span(params_.phases, use_.num_phases).last(kLayer.size());
  if (!std::ranges::equal(layer, kLayer, {}, &ChainPhase::kind) || last().num_segments != 1) return kNoMail;
  ChainPhase* delta = &layer[2];
  ChainSegment router = params_.segments[last().first];
  const int num_heads = params_.deltas[delta->first].shape.num_value_heads;
  router.first_block = step_.queue->num_multiprocessors() - router.num_blocks;
  if (router.first_block < num_heads) return kNoMail;

  const ChainPhase guess{.kind = kGuess,
                         .output_mail = use_.mail_bytes,
                         .guess_norm = layer[4].first,
                         .first = use_.num_segments,
                         .num_segments = 1};
  use_.mail_bytes += mail_bytes(result_.num_values, /*is_float=*/true);
  params_.segments[use_.num_segments++] = router;
  std::shift_right(delta, params_.phases + ++use_.num_phases, 1);
  *delta = guess;
  profile_.insert(profile_.begin() + (delta - params_.phases), {.name = "guess experts, chained"});
  return guess.output_mail;
}

bool Chain::is_wanted() const {
  return step_.sizes.num_rows == 1 && step_.queue->lets_blocks_wait() && step_.tuning.chains != 0;
}

bool Chain::has_room_for(Use more) const {
  return use_.num_phases + more.num_phases <= kMaxChainPhases &&
         use_.num_segments + more.num_segments <= kMaxChainSegments &&
         use_.num_norms + more.num_norms <= kMaxChainNorms && use_.num_deltas + more.num_deltas <= kMaxChainDeltas &&
         use_.mail_bytes + more.mail_bytes <= kMailboxBytes;
}

bool Chain::last_makes(const void* address, int num_values, bool is_float) const {
  return is_open() && result_.address == address && result_.num_values == num_values && result_.is_float == is_float;
}

bool Chain::can_keep(const float* residual, int width) const {
  return width <= kMaxChainWidth &&
         (params_.residual == nullptr || (params_.residual == residual && params_.width == width));
}

void Chain::open() {
  step_.queue->defer([this] { launch(); });
  params_ = {};
  use_ = {};
  work_bytes_ = 0;
  profile_.clear();
}

int Chain::mail_last_result() {
  last().output_mail = use_.mail_bytes;
  use_.mail_bytes += mail_bytes(result_.num_values, result_.is_float);
  return last().output_mail;
}

void Chain::supersede(const void* buffer) {
  for (ChainPhase& phase : std::span(params_.phases, use_.num_phases)) {
    if (phase.output == buffer) phase.output = nullptr;
  }
  for (Stream& norm : std::span(params_.norms, use_.num_norms)) {
    if (norm.residual == buffer) norm.residual = nullptr;
    if (norm.normed.data == buffer) norm.normed.data = nullptr;
  }
}

void Chain::append(ChainPhase phase, std::span<const ChainSegment> segments, int work_bytes, Result result,
                   const std::string& name, KernelWork work) {
  if (!segments.empty()) phase.first = use_.num_segments;
  phase.num_segments = static_cast<int>(segments.size());
  for (const ChainSegment& segment : segments) params_.segments[use_.num_segments++] = segment;
  params_.phases[use_.num_phases++] = phase;
  work_bytes_ = std::max(work_bytes_, work_bytes);
  result_ = result;
  profile_.push_back({.name = name + ", chained", .num_bytes = work.num_bytes, .num_flops = work.num_flops});
}

void Chain::launch() {
  if (use_.num_phases == 1 && use_.num_norms == 1)
    return launch_norm_kernel(step_, params_.norms[0], params_.width, {});
  Queue& queue = *step_.queue;
  params_.num_phases = use_.num_phases;
  params_.work_offset = round_up<int>(kChainRecordBytes + params_.width * sizeof(float), 128);
  params_.slots_offset = round_up(params_.work_offset + work_bytes_, 128);
  params_.ring_bytes = (queue.max_shared_bytes() - params_.slots_offset) / 128 * 128;
  const Tuning& tuning = step_.tuning;
  params_.num_copies =
      std::clamp(params_.routing.num_experts > 0 ? tuning.routed_chain_copies : tuning.chain_copies, 1, kMaxChainSlots);
  params_.run = step_.plan.short_runs;
  params_.counters = step_.chain_counters;
  params_.mailboxes = step_.chain_mailboxes;
  queue.note_phases(std::move(profile_));
  const bool has_usual_formats = std::ranges::all_of(
      params_.segments, is_usual, [](const ChainSegment& segment) { return segment.product.weights.format; });
  queue.launch("chain", chain_kernel(has_usual_formats),
               {static_cast<unsigned>(queue.num_multiprocessors()), kChainThreads + 32,
                params_.slots_offset + params_.ring_bytes},
               params_);
}

}  // namespace outrider::kernels::cuda
