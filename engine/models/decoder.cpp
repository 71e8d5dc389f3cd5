#include "engine/models/decoder.h"

#include <algorithm>
#include <stdexcept>

namespace outrider::engine {
namespace {

StepBuffers place_buffers(std::byte* base, const ActivationsLayout& layout) {
  return {.residual = reinterpret_cast<float*>(base + layout.residual),
          .normed = {base + layout.normed},
          .projected = {base + layout.projected},
          .mixed = {base + layout.mixed},
          .keys_values = {base + layout.keys_values},
          .logits = reinterpret_cast<float*>(base + layout.logits)};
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
  if (placement_.embeds_on_host && std::ranges::any_of(layout.tokens, [](TokenId token) { return token < 0; })) {
    throw std::logic_error("the host cannot embed a token that only the GPU knows");
  }
  if (host_) host_->backend.set_step(layout);
  for (size_t i = 0; i < segments_.size(); ++i) {
    const Segment& segment = segments_[i];
    if (i > 0) move_residual(*segments_[i - 1].station, *segment.station, layout.num_rows());
    segment.station->backend.replay(kForwardReplayKey - static_cast<int>(i), [&] { run(segment); });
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

void Decoder::run(const Segment& segment) const {
  const auto& [backend, weights, activations, buffers, layers] = *segment.station;
  const std::span<const Tap> taps = segment.station == &main_ ? std::span(taps_) : std::span<const Tap>();
  if (const int stage = segment.first_stage; stage != kEmbeddingStage) {
    const int layer = layer_of_stage(stage);
    backend.normalize(stage == mixer_stage(layer) ? layers.stream_into_layer(layer, taps)
                                                  : layers.stream_into(model_.layers[layer].feed_forward_norm),
                      model_.width);
  }
  for (int stage = segment.first_stage; stage < segment.end_stage; ++stage) {
    const int layer = layer_of_stage(stage);
    if (stage == kEmbeddingStage) {
      backend.embed(weights[model_.embedding], layers.stream_into_layer(0, taps));
    } else if (layer == std::ssize(model_.layers)) {
      backend.project_logits(weights[model_.head.matrix], weights[model_.head.bias], buffers.normed, buffers.logits);
      if (upkeep_) upkeep_();
    } else if (stage == mixer_stage(layer)) {
      layers.run_mixer(layer);
    } else {
      layers.run_feed_forward(layer, taps);
    }
  }
}

}  // namespace outrider::engine
