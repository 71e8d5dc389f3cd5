#include "kernels/cuda/tuning.h"

#include <cstdlib>

#include "kernels/backend.h"
#include "tests/catch.h"

namespace outrider::kernels::cuda {
namespace {

// Sets the variable for as long as it lives.
class TuningVariable {
 public:
  explicit TuningVariable(const char* text) { setenv(kName, text, /*replace=*/1); }
  TuningVariable(const TuningVariable&) = delete;
  TuningVariable& operator=(const TuningVariable&) = delete;
  ~TuningVariable() { unsetenv(kName); }

 private:
  static constexpr const char* kName = "OUTRIDER_CUDA_TUNING";
};

TEST_CASE("a tuning changes what it names, and the last value of a name holds") {
  const TuningVariable variable(",chains=1,attention_percent=50,,chains=0");
  const Tuning tuning = Tuning::from_environment();
  CHECK(tuning.chains == 0);
  CHECK(tuning.attention_percent == 50);
  CHECK(tuning.expert_rows_percent == Tuning().expert_rows_percent);
}

TEST_CASE("a tuning with an unknown name or a bad value is refused") {
  for (const char* text : {"chain=1", "chains", "chains=", "chains=1x", "chains=-1", "chains=1025"}) {
    CAPTURE(text);
    const TuningVariable variable(text);
    CHECK_THROWS_AS(Tuning::from_environment(), BackendError);
  }
}

}  // namespace
}  // namespace outrider::kernels::cuda
