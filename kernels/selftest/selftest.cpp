#include "kernels/selftest/selftest.h"

#include <algorithm>
#include <ostream>

#include "kernels/reference/reference_backend.h"
#include "kernels/selftest/cases.h"

namespace outrider::kernels::selftest {
namespace {

std::vector<Case> select_cases(const Options& options) {
  std::vector<Case> cases;
  for (const auto add : {add_product_cases, add_elementwise_cases, add_token_cases, add_attention_cases,
                         add_delta_net_cases, add_expert_cases, add_sampling_cases, add_pair_cases, add_draft_cases,
                         add_verification_cases, add_encoder_cases, add_adapter_cases, add_layer_cases}) {
    add(cases);
  }
  if (const auto exact = std::ranges::find(cases, options.case_filter, &Case::name); exact != cases.end()) {
    return {*exact};
  }
  std::erase_if(cases, [&](const Case& it) {
    return (options.small && it.size != Size::kSmall) || it.name.find(options.case_filter) == std::string::npos;
  });
  return cases;
}

// A case's data must not depend on which others run.
uint64_t case_seed(uint64_t seed, const std::string& name) {
  for (const char letter : name) seed = mix_bits(seed + static_cast<unsigned char>(letter));
  return seed;
}

void print(const Verdict& verdict, const Case& tested, const Subject& subject, uint64_t seed, std::ostream& log) {
  constexpr size_t kMaxFailuresShown = 6;
  log << formatted("%-4s  %-44s %-12s error %.1e  limit %.1e  %5.2f s\n", verdict.failures.empty() ? "ok" : "FAIL",
                   tested.name.c_str(), subject.name.c_str(), verdict.error, verdict.limit, verdict.seconds);
  const size_t num_shown = std::min(verdict.failures.size(), kMaxFailuresShown);
  for (size_t i = 0; i < num_shown; ++i) log << "      " << verdict.failures[i] << '\n';
  if (num_shown < verdict.failures.size()) log << "      and " << verdict.failures.size() - num_shown << " more\n";
  if (num_shown > 0) {
    if (!verdict.passed.empty()) log << "      passed: " << verdict.passed << '\n';
    log << "      replay: outrider selftest --seed " << seed << " --backend " << subject.name << " --case "
        << tested.name << '\n';
  }
}

}  // namespace

std::vector<std::string> case_names(const Options& options) {
  std::vector<std::string> names;
  for (const Case& it : select_cases(options)) names.push_back(it.name);
  return names;
}

int run(const Options& options, std::span<const Subject> subjects, std::ostream& log) {
  const std::vector<Case> cases = select_cases(options);
  if (cases.empty()) throw std::invalid_argument("no case matches '" + options.case_filter + "'; --list names them");
  log << "seed " << options.seed << '\n';
  for (const Subject& subject : subjects) log << subject.name << ": " << subject.backend->info().name << '\n';

  ReferenceBackend reference(options.num_threads);
  ThreadPool pool(options.num_threads);
  int num_passed = 0;
  int num_failed = 0;
  for (const Case& tested : cases) {
    std::vector<const Subject*> takers;
    for (const Subject& subject : subjects) {
      if (!tested.host_only || !subject.backend->memory()) takers.push_back(&subject);
    }
    log.flush();  // if a backend crashes, the last line shows where
    Trial trial(case_seed(options.seed, tested.name), reference, takers, pool);
    tested.run(trial);
    for (size_t i = 0; i < takers.size(); ++i) {
      print(trial.verdict(i), tested, *takers[i], options.seed, log);
      ++(trial.verdict(i).failures.empty() ? num_passed : num_failed);
    }
  }
  log << num_passed << " passed, " << num_failed << " failed, seed " << options.seed << '\n';
  return num_failed;
}

}  // namespace outrider::kernels::selftest
