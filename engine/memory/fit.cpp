#include "engine/memory/fit.h"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/concat.h"
#include "engine/memory/buffer.h"
#include "engine/memory/footprint.h"

namespace outrider::engine {
namespace {

constexpr int kDefaultSequences = 4;
// Embeddings come in batches of short texts, which should share a step.
constexpr int kEmbeddingSequences = 32;
constexpr int kMinEncoderContextTokens = 4096;
constexpr int kDefaultSnapshotsPerSequence = 8;
constexpr size_t kDefaultSnapshotBytes = size_t{8} << 30U;
constexpr int kMaxSnapshots = 1 << 16;
constexpr int kMaxContextTokens = 1 << 26;
// With less than the last, a refusal serves the operator better.
constexpr std::array<int, 2> kContextFloors{4096, 1024};

// Ways to save memory that cost less speed than moving a layer to the CPU does, the mildest first.
struct Economy {
  int max_sequences;
  int max_step_rows;
  int snapshots_per_sequence;
};

constexpr std::array<Economy, 5> kEconomies{
    {{kEmbeddingSequences, 0, 2}, {kDefaultSequences, 512, 1}, {2, 512, 1}, {1, 256, 1}, {1, 256, 0}}};

int default_sequences(const ModelDescription& model) {
  const bool is_for_embeddings = model.encoder || model.pooling != config::Pooling::kNone;
  return is_for_embeddings && !model.delta_net ? kEmbeddingSequences : kDefaultSequences;
}

int default_context_tokens(const ModelDescription& model) {
  return std::max(model.trained_context_tokens, model.encoder ? kMinEncoderContextTokens : 0);
}

size_t mebibytes_in(size_t num_bytes) {
  constexpr size_t kMebibyte = size_t{1} << 20U;
  return round_up(num_bytes, kMebibyte) / kMebibyte;
}

// The largest number from `low` to `high` that passes, or `low`. Those that pass come before those that do not.
template <typename Test>
int largest_passing(int low, int high, const Test& passes) {
  while (low < high) {
    const int middle = low + (high - low + 1) / 2;
    if (passes(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// A small context or step quietly lowers the sequences, and a context that is too small the step as well.
enum class Advice : uint8_t { kHolds, kTooLarge, kLowersOthers };

config::EngineSettings placed(config::EngineSettings settings, const Choice& placement) {
  settings.num_gpu_layers = placement.num_gpu_layers;
  settings.num_cpu_expert_layers = placement.num_cpu_expert_layers;
  return settings;
}

class Fitter {
 public:
  Fitter(const Planner& planner, config::EngineSettings settings, const Machine& machine)
      : planner_(planner),
        settings_(std::move(settings)),
        machine_(machine),
        num_layers_(static_cast<int>(planner.model().layers.size())) {}

  [[nodiscard]] Choice wanted() const {
    return {
        .num_gpu_layers =
            planner_.has_gpu() ? std::min(settings_.num_gpu_layers.value_or(num_layers_), num_layers_) : 0,
        .num_cpu_expert_layers = std::min(settings_.num_cpu_expert_layers, num_layers_),
        .context_tokens =
            settings_.context_tokens > 0 ? settings_.context_tokens : default_context_tokens(planner_.model()),
        .max_sequences = settings_.max_sequences > 0 ? settings_.max_sequences : default_sequences(planner_.model())};
  }

  [[nodiscard]] std::optional<Choice> choose() const {
    const std::vector<Choice> placements = list_placements();
    for (const int floor_tokens : kContextFloors) {
      for (const Economy& economy : kEconomies) {
        const Choice choice = economise(placements.front(), economy, floor_tokens);
        if (fits(choice)) return grow(choice);
      }
      // Once the model is split, one layer more on the CPU is a fair price for the usual number of sequences.
      for (const Economy& economy : {kEconomies[1], kEconomies.back()}) {
        for (const Choice& placement : std::span(placements).subspan(1)) {
          const Choice choice = economise(placement, economy, floor_tokens);
          if (fits(choice)) return grow(choice);
        }
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Choice smallest() const { return economise(wanted(), kEconomies.back(), kContextFloors.back()); }

  [[nodiscard]] std::string describe_shortfall(const Plan& plan) const {
    std::string text = concat("with -c ", plan.limits.max_context_tokens, " and -np ", plan.limits.max_runs);
    const char* joint = " the model needs ";
    for (const PoolForecast& pool : footprint_of(plan, machine_)) {
      if (pool.planned_bytes <= pool.pool.budget_bytes) continue;
      text +=
          concat(std::exchange(joint, ", and "), mebibytes_in(pool.planned_bytes), " MiB of ", pool.pool.name, " (");
      for (const MemoryUse& use : pool.uses) {
        text += concat(&use == pool.uses.data() ? "" : ", ", use.purpose, " ", mebibytes_in(use.num_bytes));
      }
      text += concat("), which is ", mebibytes_in(pool.planned_bytes - pool.pool.budget_bytes),
                     " MiB more than its budget, set by ", pool.pool.limited_by);
    }
    return text;
  }

  // Each setting that would do if it alone changed, as near as can be to what was asked; or else all of them.
  [[nodiscard]] std::string describe_remedies() const {
    const Choice asked = wanted();
    std::string text;
    const auto offer = [&](const char* flag, int config::EngineSettings::*field, int unit, int asked_value) {
      const auto judge_count = [&](int count) {
        config::EngineSettings changed = settings_;
        changed.*field = count * unit;
        return judge(changed);
      };
      const int count = largest_passing(0, (asked_value - 1) / unit,
                                        [&](int tried) { return judge_count(tried) != Advice::kTooLarge; });
      if (count > 0 && judge_count(count) == Advice::kHolds)
        text += concat(text.empty() ? "" : ", or ", flag, " ", count * unit);
    };
    offer("-c", &config::EngineSettings::context_tokens, kernels::kPageTokens, smallest().context_tokens);
    offer("-np", &config::EngineSettings::max_sequences, 1, smallest().max_sequences);
    offer("-ub", &config::EngineSettings::micro_batch_tokens, kCpuStepRows, settings_.micro_batch_tokens);
    for (const Choice& placement : list_smaller_placements(asked, /*moves_experts=*/true)) {
      if (judge(placed(settings_, placement)) == Advice::kTooLarge) continue;
      text += concat(text.empty() ? "" : ", or ", describe_change(asked, placement));
      break;
    }
    return text.empty() ? describe_joint_remedy() : text + " would fit";
  }

  [[nodiscard]] static std::string describe_change(const Choice& from, const Choice& to) {
    std::string text;
    const auto note = [&](const char* flag, int Choice::*field) {
      if (from.*field != to.*field) text += concat(text.empty() ? "" : " ", flag, " ", to.*field);
    };
    note("-ngl", &Choice::num_gpu_layers);
    if (to.num_gpu_layers > 0) note("--n-cpu-moe", &Choice::num_cpu_expert_layers);
    note("-c", &Choice::context_tokens);
    note("-np", &Choice::max_sequences);
    note("-ub", &Choice::max_step_rows);
    return text;
  }

 private:
  [[nodiscard]] bool fits(const Choice& choice) const {
    return std::ranges::all_of(footprint_of(planner_.lay_out(choice), machine_),
                               [](const PoolForecast& pool) { return pool.planned_bytes <= pool.pool.budget_bytes; });
  }

  // What would come of starting with these settings.
  [[nodiscard]] Advice judge(const config::EngineSettings& settings) const {
    const Fitter other(planner_, settings, machine_);
    const bool starts = std::ranges::any_of(other.list_placements(), [&](const Choice& placement) {
      return other.fits(other.economise(placement, kEconomies.back(), kContextFloors.back()));
    });
    if (!starts) return Advice::kTooLarge;
    const kernels::StepLimits limits = planner_.lay_out(other.smallest()).limits;
    const bool keeps_settings =
        limits.max_runs >= settings.max_sequences &&
        pages_for(limits.max_context_tokens) * kernels::kPageTokens >= settings.micro_batch_tokens;
    return keeps_settings ? Advice::kHolds : Advice::kLowersOthers;
  }

  [[nodiscard]] std::string describe_joint_remedy() const {
    config::EngineSettings open = settings_;
    open.memory.fit = true;
    open.num_gpu_layers.reset();
    open.num_cpu_expert_layers = 0;
    open.context_tokens = open.max_sequences = open.micro_batch_tokens = 0;
    std::optional<Choice> choice = Fitter(planner_, open, machine_).choose();
    if (!choice) return "no settings would fit, so free some memory or use a smaller model";
    // The operator's own -ub would otherwise stay.
    if (settings_.micro_batch_tokens > 0) choice->max_step_rows = planner_.lay_out(*choice).limits.max_rows;
    return describe_change(wanted(), *choice) + " would fit";
  }

  // Each has less on the GPU than the one before. Within one pool, moving a layer saves nothing.
  [[nodiscard]] std::vector<Choice> list_smaller_placements(Choice choice, bool moves_experts) const {
    std::vector<Choice> placements;
    while (choice.num_gpu_layers > 0 && machine_.pools.size() > 1) {
      if (moves_experts && planner_.model().experts && choice.num_cpu_expert_layers < num_layers_) {
        choice.num_cpu_expert_layers = std::max(choice.num_cpu_expert_layers, num_layers_ - choice.num_gpu_layers) + 1;
      } else {
        --choice.num_gpu_layers;
      }
      placements.push_back(choice);
    }
    return placements;
  }

  // Those that the settings allow, the fastest first.
  [[nodiscard]] std::vector<Choice> list_placements() const {
    std::vector<Choice> placements;
    if (settings_.memory.fit && !settings_.num_gpu_layers) {
      placements = list_smaller_placements(wanted(), /*moves_experts=*/settings_.num_cpu_expert_layers == 0);
    }
    placements.insert(placements.begin(), wanted());
    return placements;
  }

  [[nodiscard]] Choice economise(Choice choice, const Economy& economy, int floor_tokens) const {
    if (settings_.memory.fit) {
      if (settings_.context_tokens == 0) choice.context_tokens = std::min(choice.context_tokens, floor_tokens);
      if (settings_.max_sequences == 0) choice.max_sequences = std::min(choice.max_sequences, economy.max_sequences);
      if (settings_.micro_batch_tokens == 0) choice.max_step_rows = economy.max_step_rows;
    }
    if (economy.snapshots_per_sequence > 0) {
      choice.num_snapshots = std::min(economy.snapshots_per_sequence * choice.max_sequences, max_snapshots(choice));
    }
    return choice;
  }

  [[nodiscard]] int max_snapshots(const Choice& choice) const {
    const PoolLayout slots = planner_.lay_out(choice).slots;
    const size_t item_bytes = std::max<size_t>(slots.item_bytes() + slots.host_item_bytes(), 1);
    const size_t per_sequence = settings_.memory.snapshots_per_sequence.value_or(kDefaultSnapshotsPerSequence);
    return static_cast<int>(
        std::min({per_sequence * slots.num_items, size_t{kMaxSnapshots},
                  settings_.memory.max_snapshot_bytes.value_or(kDefaultSnapshotBytes) / item_bytes}));
  }

  // Spends what is left on the context, and then on snapshots.
  [[nodiscard]] Choice grow(Choice choice) const {
    const int wanted_tokens = wanted().context_tokens;
    const auto with_pages = [&](int num_pages) {
      Choice larger = choice;
      larger.context_tokens = std::min(num_pages * kernels::kPageTokens, wanted_tokens);
      return larger;
    };
    choice = with_pages(largest_passing(pages_for(choice.context_tokens), pages_for(wanted_tokens),
                                        [&](int num_pages) { return fits(with_pages(num_pages)); }));
    const int most = max_snapshots(choice);
    choice.num_snapshots = largest_passing(std::min(choice.num_snapshots, most), most, [&](int num_snapshots) {
      Choice larger = choice;
      larger.num_snapshots = num_snapshots;
      return fits(larger);
    });
    // A limit that does not bind is no sacrifice.
    Choice unlimited = choice;
    unlimited.max_step_rows = 0;
    return fits(unlimited) ? unlimited : choice;
  }

  const Planner& planner_;
  config::EngineSettings settings_;
  const Machine& machine_;
  int num_layers_;
};

}  // namespace

Fit fit_plan(const Planner& planner, const config::EngineSettings& settings, const Machine& machine) {
  const Fitter fitter(planner, settings, machine);
  const Choice wanted = fitter.wanted();
  if (wanted.context_tokens < 2 || wanted.context_tokens > kMaxContextTokens) {
    throw SettingsError(concat("-c is ", wanted.context_tokens, ", but must be from 2 to ", kMaxContextTokens));
  }
  if (const std::optional<Choice> choice = fitter.choose()) {
    return {.plan = planner.lay_out(*choice), .sacrifice = Fitter::describe_change(wanted, *choice)};
  }
  const Plan smallest = planner.lay_out(fitter.smallest());
  return {smallest, concat(fitter.describe_shortfall(smallest), "; ", fitter.describe_remedies())};
}

}  // namespace outrider::engine
