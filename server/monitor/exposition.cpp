#include "server/monitor/exposition.h"

#include <prometheus/text_serializer.h>

#include <limits>

#include "engine/text/utf8.h"

namespace outrider::server::monitor {

void Exposition::open_counter(const char* name, const char* help) {
  families_.push_back({name, help, prometheus::MetricType::Counter, {}});
}

void Exposition::open_gauge(const char* name, const char* help) {
  families_.push_back({name, help, prometheus::MetricType::Gauge, {}});
}

void Exposition::add(double value, Labels labels) {
  // Prometheus drops the whole scrape for one invalid byte.
  for (auto& label : labels) label.value = engine::replace_invalid_utf8(label.value);
  families_.back().metric.push_back({.label = std::move(labels), .counter = {value}, .gauge = {value}});
}

void Exposition::counter(const char* name, const char* help, double value) {
  open_counter(name, help);
  add(value, {});
}

void Exposition::gauge(const char* name, const char* help, double value, Labels labels) {
  open_gauge(name, help);
  add(value, std::move(labels));
}

void Exposition::histogram(const char* name, const char* help, std::span<const double> bounds,
                           std::span<const uint64_t> counts, double sum) {
  prometheus::ClientMetric metric{.histogram = {.sample_sum = sum}};
  for (size_t i = 0; i < counts.size(); ++i) {
    metric.histogram.sample_count += counts[i];
    const double bound = i < bounds.size() ? bounds[i] : std::numeric_limits<double>::infinity();
    metric.histogram.bucket.push_back({metric.histogram.sample_count, bound});
  }
  families_.push_back({name, help, prometheus::MetricType::Histogram, {std::move(metric)}});
}

std::string Exposition::text() const { return prometheus::TextSerializer().Serialize(families_); }

}  // namespace outrider::server::monitor
