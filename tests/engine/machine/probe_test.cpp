// What the program's own tests (tests/client/test_gpus.py) cannot reach, or could not wait for.
#include "kernels/cuda_loader/probe.h"

#include <cstdlib>

#include "kernels/cuda_loader/faults.h"
#include "tests/catch.h"

namespace outrider::kernels {
namespace {

TEST_CASE("which code runs on which card") {
  const CudaModule module{"m.so", 13010, "75 80 90a 100f", "110a 120"};
  for (const int capability : {75, 80, 86, 89, 90, 100, 103})
    CHECK(code_for(module, capability) == GpuCode::kMachineCode);
  for (const int capability : {110, 120, 121, 130}) CHECK(code_for(module, capability) == GpuCode::kPtx);
  for (const int capability : {70, 72, 91, 111}) CHECK(code_for(module, capability) == GpuCode::kNone);
  CHECK(needed_cuda_version(module, 80) == 13000);
  CHECK(needed_cuda_version(module, 120) == 13010);
}

TEST_CASE("machine code is preferred to PTX, and then the newer toolkit") {
  const std::vector<CudaModule> modules{{"12", 12090, "70 80 90a", ""}, {"13", 13000, "90a", "75"}};
  const auto choices = [&](int cuda_version, int capability) {
    std::string names;
    for (const CudaModule& module : suitable_modules(modules, cuda_version, capability))
      names += module.path.string() + ' ';
    return names;
  };
  CHECK(choices(13000, 90) == "13 12 ");
  CHECK(choices(13000, 86) == "12 13 ");
  CHECK(choices(12020, 90) == "12 ");
  CHECK(choices(13000, 70) == "12 ");
  CHECK(choices(11080, 90).empty());
}

// CMakeLists.txt gives this test the stand-in driver.
TEST_CASE("a driver that hangs is given up on") {
  setenv("STAND_IN_HANG_IN", "driver", 1);
  const GpuProbe probe = probe_gpu({.time_limit = std::chrono::seconds(1)});
  unsetenv("STAND_IN_HANG_IN");
  REQUIRE(probe.fault);
  CHECK_THAT(explain_fault(probe), ContainsSubstring("did not finish in 1 s"));
  CHECK_FALSE(probe.fault->may_pass);
  CHECK_FALSE(passed_probe(0));
  CHECK_FALSE(probe_gpu({}).fault);
  CHECK(passed_probe(0).value().ran_kernel);
}

}  // namespace
}  // namespace outrider::kernels
