#include "engine/models/decoder.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "engine/encoder/bert.h"
#include "kernels/reference/dequantize.h"

namespace outrider::engine {
namespace {

StepBuffers place_buffers(std::byte* base, const ActivationsLayout& layout) {
  return {.residual = reinterpret_cast<float*>(base + layout.residual),
          .normed = {base + layout.normed},
          .projected = {base + layout.projected},
          .mixed = {base + layout.mixed},
          .keys_values = {base + layout.keys_values},
          .logits = reinterpret_cast<float*>(base + layout.logits),
          .branches = reinterpret_cast<float*>(base + layout.branches),
          .layer_inputs = {base + layout.layer_inputs}};
}

}  // namespace

Decoder::Station::Station(const ModelDescription& model, const Weights& site_weights, const Caches& caches,
                          const ActivationsLayout& layout, int max_drafts, kernels::Backend& site_backend,
                          Ledger& ledger)
    : backend(site_backend),
      weights(site_weights),
      activations(backend, ledger, Purpose::kActivations, layout.num_bytes),
      buffers(place_buffers(activations.data(), layout)),
      layers(model, weights, caches, buffers, max_drafts, backend) {}

Decoder::Decoder(const ModelDescription& model, const Weights& weights, const Weights* host_weights,
                 const Caches& caches, const Plan& plan, Sites sites, Ledger& ledger)
    : model_(model),
      placement_(plan.placement),
      main_(model, weights, caches, plan.activations, plan.drafts.max_drafts, sites.main, ledger),
      taps_(model.layers.size()) {
  if (host_weights != nullptr) {
    host_.emplace(model, *host_weights, caches, plan.host.activations, plan.drafts.max_drafts, *sites.host, ledger);
  }
}

float* Decoder::forward(const kernels::StepLayout& layout) {
  if (segments_.empty()) segments_ = cut_segments();
  const bool host_looks_up = placement_.embeds_on_host || placement_.makes_layer_inputs_on_host;
  if (host_looks_up && std::ranges::any_of(layout.tokens, [](TokenId token) { return token < 0; })) {
    throw std::logic_error("the host cannot embed a token that only the GPU knows");
  }
  if (host_) host_->backend.set_step(layout);
  const bool is_adapted = !layout.adapter_scales.empty();
  for (size_t i = 0; i < segments_.size(); ++i) {
    const Segment& segment = segments_[i];
    if (i > 0) move_residual(*segments_[i - 1].station, *segment.station, layout.num_rows());
    const int key = kForwardReplayKey - static_cast<int>(i + (is_adapted ? segments_.size() : 0));
    segment.station->backend.replay(key, [&] { run(segment, is_adapted); });
    if (host_ && segment.first_stage <= kLayerInputsStage && kLayerInputsStage < segment.end_stage) {
      move_layer_inputs(*segment.station, layout.num_rows());
    }
  }
  return main_.buffers.logits;
}

void Decoder::commit() const {
  main_.activations.commit();
  if (host_) host_->activations.commit();
}

std::vector<Decoder::Segment> Decoder::cut_segments() const {
  std::vector<Segment> segments;
  for (int stage = kEmbeddingStage; stage <= mixer_stage(static_cast<int>(model_.layers.size())); ++stage) {
    const Station* station = host_ && placement_.site_of(model_, stage) == Site::kHost ? &*host_ : &main_;
    const int layer = layer_of_stage(stage);
    // A tap between two of the host's stages takes the stream to the main site and back.
    if (station != &main_ && stage == mixer_stage(layer) && taps_[layer].rows.data != nullptr &&
        segments.back().station == station) {
      segments.push_back({&main_, stage, stage});
    }
    if (segments.empty() || segments.back().station != station) segments.push_back({station, stage});
    segments.back().end_stage = stage + 1;
  }
  return segments;
}

void Decoder::move_residual(const Station& from, const Station& to, int num_rows) const {
  const size_t num_values = static_cast<size_t>(num_rows) * model_.width;
  if (&to == &main_) {
    main_.backend.upload(to.buffers.residual, std::as_bytes(std::span(from.buffers.residual, num_values)));
  } else {
    main_.backend.download(std::as_writable_bytes(std::span(to.buffers.residual, num_values)), from.buffers.residual);
  }
}

// The host's rows are FP32 and a GPU's are FP16, so they are converted on the way, a piece at a time.
void Decoder::move_layer_inputs(const Station& from, int num_rows) const {
  if (!model_.layer_inputs || !host_) return;
  const int64_t num_values = int64_t{num_rows} * model_.spec(model_.layer_inputs->table).num_inputs;
  const std::span on_host(static_cast<float*>(host_->buffers.layer_inputs.data), num_values);
  void* on_main = main_.buffers.layer_inputs.data;
  if (main_.backend.activation_type() == DType::kF32) {
    if (&from == &main_) return main_.backend.download(std::as_writable_bytes(on_host), on_main);
    return main_.backend.upload(on_main, std::as_bytes(on_host));
  }
  std::array<uint16_t, size_t{1} << 15U> room{};
  for (size_t first = 0; first < on_host.size(); first += room.size()) {
    const std::span values = on_host.subspan(first, std::min(room.size(), on_host.size() - first));
    const std::span halves = std::span(room).first(values.size());
    uint16_t* there = static_cast<uint16_t*>(on_main) + first;
    if (&from == &main_) {
      main_.backend.download(std::as_writable_bytes(halves), there);
      kernels::dequantize(DType::kF16, std::as_bytes(halves).data(), values);
    } else {
      std::ranges::transform(values, halves.begin(), kernels::float_to_f16);
      main_.backend.upload(there, std::as_bytes(halves));
    }
  }
}

void Decoder::run(const Segment& segment, bool is_adapted) const {
  const LayerRunner layers = is_adapted ? segment.station->layers.with_adapters() : segment.station->layers;
  const std::span<const Tap> taps = segment.station == &main_ ? std::span(taps_) : std::span<const Tap>();
  if (const int stage = segment.first_stage; stage > kLayerInputsStage) {
    const int layer = layer_of_stage(stage);
    segment.station->backend.normalize(stage == mixer_stage(layer)
                                           ? layers.stream_into_layer(layer, taps)
                                           : layers.stream_into(model_.layers[layer].feed_forward_norm),
                                       model_.width);
  }
  for (int stage = segment.first_stage; stage < segment.end_stage; ++stage) {
    const int layer = layer_of_stage(stage);
    if (model_.encoder && stage >= mixer_stage(0)) {
      segment.station->backend.layer_norm(
          encoder_norm(model_, segment.station->weights, segment.station->buffers, stage));
    }
    if (stage == kEmbeddingStage) {
      layers.embed(taps);
    } else if (stage == kLayerInputsStage) {
      layers.make_layer_inputs();
    } else if (layer == std::ssize(model_.layers)) {
      layers.project_logits();
      if (upkeep_) upkeep_();
    } else if (stage == mixer_stage(layer)) {
      layers.run_mixer(layer);
    } else {
      layers.run_feed_forward(layer, taps);
    }
  }
}

}  // namespace outrider::engine
