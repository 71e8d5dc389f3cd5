// Gathers metric families for prometheus-cpp to write. Its registry is not used, since every value comes ready-made.
#pragma once

#include <prometheus/metric_family.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace outrider::server::monitor {

class Exposition {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;  // a value may hold any bytes

  // Each opens a family, for add() to fill.
  void open_counter(const char* name, const char* help);
  void open_gauge(const char* name, const char* help);
  void add(double value, Labels labels);

  // Families of one sample.
  void counter(const char* name, const char* help, double value);
  void gauge(const char* name, const char* help, double value, Labels labels = {});

  // counts[i] is of the values up to bounds[i] and above the bound before. A further count is of those above them all.
  void histogram(const char* name, const char* help, std::span<const double> bounds, std::span<const uint64_t> counts,
                 double sum);

  [[nodiscard]] std::string text() const;

 private:
  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace outrider::server::monitor
