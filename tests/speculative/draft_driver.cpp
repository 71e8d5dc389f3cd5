// Prints a drafter's own results, which verification would hide, for comparison with another implementation.
//
//   draft_driver TARGET DRAFT [-ngl N] [-n DRAFTS] [-ub ROWS] [-c TOKENS]
//
// DRAFT is a draft file, or - for the target's embedded MTP head. -ngl is 0 unless given, and -n is 3.
// Each line of the input is a prompt, as two or more token ids with spaces between. Its last token is the anchor: the
// target processes the others, in steps of up to ROWS rows, and then the drafter drafts greedily.
// Each prompt gets one line of JSON, with one element for each draft:
//
//   {"tokens": [17, 4], "confidences": [0.9, 0.5], "logits": [[...], [...]]}
//
// Tokens are the target's ids. Logits are over the drafter's own vocabulary (before d2t), with the Markov bias added.
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>

#include "speculative/drafters.h"
#include "tests/speculative/draft_rig.h"

namespace outrider::testing {
namespace {

config::EngineSettings read_arguments(const std::vector<std::string>& arguments) {
  constexpr const char* kUsage = "usage: draft_driver TARGET DRAFT [-ngl N] [-n DRAFTS] [-ub ROWS] [-c TOKENS]";
  if (arguments.size() < 2 || arguments.size() % 2 != 0) throw std::runtime_error(kUsage);
  std::map<std::string, int> flags{{"-ngl", 0}, {"-n", 3}, {"-ub", 0}, {"-c", 0}};
  for (size_t i = 2; i < arguments.size(); i += 2) {
    if (!flags.contains(arguments[i])) throw std::runtime_error(kUsage);
    flags[arguments[i]] = std::stoi(arguments[i + 1]);
  }
  return {.model_path = arguments[0],
          .num_gpu_layers = flags["-ngl"],
          .context_tokens = flags["-c"],
          .max_sequences = 1,
          .num_threads = 1,
          .micro_batch_tokens = flags["-ub"],
          .draft = {.model_path = arguments[1] == "-" ? "" : arguments[1], .n_max = flags["-n"]}};
}

template <typename Value>
std::ostream& operator<<(std::ostream& out, const std::vector<Value>& values) {
  out << '[';
  for (size_t i = 0; i < values.size(); ++i) out << (i > 0 ? ", " : "") << values[i];
  return out << ']';
}

void run(const config::EngineSettings& settings) {
  int num_logits = 0;
  const auto find = [&](const auto&... arguments) {
    std::unique_ptr<engine::DrafterSource> source = speculative::find_drafter(arguments...);
    if (!source) throw std::runtime_error("the target has no MTP head");
    const engine::ModelDescription& network = *source->needs().network;
    num_logits = network.spec(network.head.matrix).num_outputs();
    return source;
  };
  engine::LoadedModel model(*engine::open_model_file(settings.model_path), settings, {find});
  std::cout.precision(9);
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    const std::vector<TokenId> prompt{std::istream_iterator<TokenId>(words), {}};
    if (prompt.size() < 2) throw std::runtime_error("a prompt needs two tokens or more");
    DraftSequence sequence(model);
    sequence.feed(std::span(prompt).first(prompt.size() - 1));
    const Drafts drafts = sequence.draft(prompt.back(), model.drafter->info().max_drafts, num_logits);
    std::cout << R"({"tokens": )" << drafts.tokens << R"(, "confidences": )" << drafts.confidences << R"(, "logits": )"
              << drafts.logits << "}\n"
              << std::flush;
  }
}

}  // namespace
}  // namespace outrider::testing

int main(int argc, char** argv) {
  try {
    outrider::testing::run(outrider::testing::read_arguments({argv + 1, argv + argc}));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
