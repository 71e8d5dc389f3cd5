#include "engine/grammar/regex.h"

#include <algorithm>
#include <utility>

#include "engine/grammar/regex_parser.h"

namespace outrider::engine::grammar {
namespace {

// Thompson's construction, made deterministic by subsets.
class RegexSearch {
 public:
  RegexSearch(const Regex& regex, bool is_anchored, WorkLimit& work) : work_(work) {
    add({.kind = Kind::kCharacters, .characters = &all_, .targets = {kFound}});
    start_ = emit(regex, kFound);
    if (is_anchored) return;
    const int loop = add({.targets = {start_}});
    const int skip = add({.kind = Kind::kCharacters, .characters = &all_, .targets = {loop}});
    steps_[loop].targets.push_back(skip);
    start_ = loop;
  }

  Automaton automaton() {
    visits_.resize(steps_.size());
    // The start has the empty key, since ^ holds there alone.
    const auto expand = [this](const StateKey& key, KeyedMoves& moves) {
      const StateKey active = key.empty() ? close({start_}, /*is_start=*/true, /*is_end=*/false) : key;
      list_moves(active, moves);
      return close(active, key.empty(), /*is_end=*/true) == StateKey{kFound};
    };
    return explore({}, expand, work_);
  }

 private:
  using Kind = Regex::Kind;
  static constexpr int kFound = 0;  // and any text may follow
  static constexpr size_t kMaxSteps = 100'000;

  struct Step {
    Kind kind = Kind::kChoice;
    const CharSet* characters = nullptr;
    std::vector<int> targets;
  };

  int add(Step step) {
    steps_.push_back(std::move(step));
    return static_cast<int>(steps_.size()) - 1;
  }

  int emit(const Regex& regex, int next) {
    work_.spend(2);
    if (++num_emitted_ > kMaxSteps) throw Unenforceable("it is too complex");
    switch (regex.kind) {
      case Kind::kSequence:
        for (auto part = regex.parts.rbegin(); part != regex.parts.rend(); ++part) next = emit(*part, next);
        return next;
      case Kind::kChoice: {
        Step step;
        for (const Regex& part : regex.parts) step.targets.push_back(emit(part, next));
        return add(std::move(step));
      }
      case Kind::kRepeat:
        return emit_repeat(regex, next);
      case Kind::kAhead:
      case Kind::kNotAhead:
        throw Unenforceable("a lookahead is supported only right after the leading ^");
      default:
        return add({.kind = regex.kind, .characters = &regex.characters, .targets = {next}});
    }
  }

  int emit_repeat(const Regex& regex, int next) {
    int entry = next;
    if (regex.max_count == Pattern::kUnbounded) {
      entry = add({.targets = {next}});
      const int body = emit(regex.parts[0], entry);
      steps_[entry].targets.push_back(body);
    }
    for (int i = regex.min_count; i < regex.max_count; ++i)
      entry = add({.targets = {next, emit(regex.parts[0], entry)}});
    for (int i = 0; i < regex.min_count; ++i) entry = emit(regex.parts[0], entry);
    return entry;
  }

  // The steps that wait for a character, or for the end.
  StateKey close(std::vector<int> pending, bool is_start, bool is_end) {
    StateKey waiting;
    ++visit_;
    while (!pending.empty()) {
      const int index = pending.back();
      pending.pop_back();
      work_.spend(1);
      if (index == kFound) return {kFound};
      if (std::exchange(visits_[index], visit_) == visit_) continue;
      const Step& step = steps_[index];
      if (step.kind == Kind::kCharacters || (step.kind == Kind::kEnd && !is_end)) {
        waiting.push_back(index);
      } else if (step.kind != Kind::kStart || is_start) {
        pending.insert(pending.end(), step.targets.begin(), step.targets.end());
      }
    }
    std::sort(waiting.begin(), waiting.end());
    return waiting;
  }

  void list_moves(const StateKey& active, KeyedMoves& moves) {
    std::vector<char32_t> borders;
    for (const int index : active) {
      if (steps_[index].kind != Kind::kCharacters) continue;
      const std::vector<CharRange>& ranges = steps_[index].characters->ranges();
      work_.spend(ranges.size());
      for (const CharRange range : ranges) borders.insert(borders.end(), {range.first, range.last + 1});
    }
    std::sort(borders.begin(), borders.end());
    borders.erase(std::unique(borders.begin(), borders.end()), borders.end());
    for (size_t i = 0; i + 1 < borders.size(); ++i) {
      work_.spend(active.size());
      std::vector<int> targets;
      for (const int index : active) {
        const Step& step = steps_[index];
        if (step.kind == Kind::kCharacters && step.characters->contains(borders[i])) targets.push_back(step.targets[0]);
      }
      StateKey next = close(std::move(targets), /*is_start=*/false, /*is_end=*/false);
      if (!next.empty()) moves.emplace_back(CharRange{borders[i], borders[i + 1] - 1}, std::move(next));
    }
  }

  const CharSet all_ = CharSet::all();
  WorkLimit& work_;
  std::vector<Step> steps_;
  size_t num_emitted_ = 0;
  int start_ = 0;
  std::vector<int> visits_;  // for each step, the last closure that met it
  int visit_ = 0;
};

// Takes out the lookaheads that follow a leading ^. Each is a condition on the whole text.
std::vector<Regex> take_lookaheads(Regex& regex) {
  using Kind = Regex::Kind;
  std::vector<Regex> lookaheads;
  if (regex.kind != Kind::kSequence || regex.parts.empty() || regex.parts[0].kind != Kind::kStart) return lookaheads;
  for (size_t i = 1; i < regex.parts.size(); ++i) {
    if (regex.parts[i].kind != Kind::kAhead && regex.parts[i].kind != Kind::kNotAhead) break;
    lookaheads.push_back(std::exchange(regex.parts[i], {}));
  }
  return lookaheads;
}

}  // namespace

Automaton texts_matching(std::string_view regex, WorkLimit& work) {
  Regex parsed = parse_regex(regex, work);
  const std::vector<Regex> lookaheads = take_lookaheads(parsed);
  Automaton result = RegexSearch(parsed, /*is_anchored=*/false, work).automaton();
  for (const Regex& lookahead : lookaheads) {
    Automaton condition = RegexSearch(lookahead.parts[0], /*is_anchored=*/true, work).automaton();
    if (lookahead.kind == Regex::Kind::kNotAhead) condition = complement(std::move(condition));
    result = intersection(result, condition, work);
  }
  return result;
}

}  // namespace outrider::engine::grammar
