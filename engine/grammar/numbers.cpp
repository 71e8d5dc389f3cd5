#include "engine/grammar/numbers.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <utility>

#include "engine/concat.h"
#include "engine/grammar/regex.h"

namespace outrider::engine::grammar {
namespace {

constexpr int kMaxNumberDigits = 20;  // on each side of the point

struct Decimal {
  explicit Decimal(std::string_view text) : is_negative(text.starts_with('-')) {
    text.remove_prefix(is_negative ? 1 : 0);
    whole = text.substr(0, text.find('.'));
    if (whole.size() < text.size()) fraction = text.substr(whole.size() + 1);
  }

  bool is_negative;
  std::string whole;
  std::string fraction;  // ends with no zero
};

// How the digits read so far compare with a bound's.
struct Comparison {
  bool is_negative = false;
  bool is_zero = true;
  bool is_in_fraction = false;
  int num_digits = 0;  // on this side of the point
  int order = 0;       // of the magnitudes, by the first digit that differs: -1, 0 or 1

  static Comparison from(const StateKey& key) { return {key[0] != 0, key[1] != 0, key[2] != 0, key[3], key[4]}; }
  [[nodiscard]] StateKey key() const { return {is_negative, is_zero, is_in_fraction, num_digits, order}; }

  void add_digit(char digit, const Decimal& bound) {
    const std::string& digits = is_in_fraction ? bound.fraction : bound.whole;
    const char other = num_digits < std::ssize(digits) ? digits[num_digits] : '0';
    if (order == 0 && digit != other) order = digit < other ? -1 : 1;
    is_zero = is_zero && digit == '0';
    ++num_digits;
    // What no longer matters is forgotten, which keeps the automaton small.
    if (is_in_fraction && order != 0) num_digits = 0;
    if (!is_in_fraction && num_digits > std::ssize(digits)) {
      num_digits = static_cast<int>(digits.size()) + 1;
      order = 1;
    }
  }

  void add_point(const Decimal& bound) {
    if (num_digits != std::ssize(bound.whole)) order = num_digits < std::ssize(bound.whole) ? -1 : 1;
    is_in_fraction = true;
    num_digits = 0;
  }

  // Of the values, if the number ends here.
  [[nodiscard]] int final_order(const Decimal& bound) const {
    Comparison end = *this;
    if (!is_in_fraction) end.add_point(bound);
    if (end.order == 0 && end.num_digits < std::ssize(bound.fraction)) end.order = -1;
    const int sign = is_negative ? -1 : 1;
    return is_negative == bound.is_negative ? sign * end.order : sign;
  }
};

bool holds(Relation relation, int order) {
  if (order == 0) return relation == Relation::kAtMost || relation == Relation::kAtLeast;
  return (order < 0) == (relation == Relation::kBelow || relation == Relation::kAtMost);
}

// Joins it with the move before if it can, which keeps intersections small.
void add_number_move(char character, StateKey target, KeyedMoves& moves) {
  const auto code = static_cast<char32_t>(character);
  if (!moves.empty() && moves.back().first.last + 1 == code && moves.back().second == target) {
    moves.back().first.last = code;
  } else {
    moves.emplace_back(CharRange{code, code}, std::move(target));
  }
}

Automaton make_number_texts(NumberSyntax syntax) {
  WorkLimit work;
  std::string regex = concat(R"(^-?(0|[1-9]\d{0,)", kMaxNumberDigits - 1, "})");
  if (syntax != NumberSyntax::kInteger) regex += concat(R"((\.\d{1,)", kMaxNumberDigits, "})?");
  if (syntax == NumberSyntax::kScientific) regex += R"(([eE][+-]?\d\d?)?)";  // more digits could overflow a double
  return texts_matching(regex + "$", work);
}

}  // namespace

const Automaton& number_texts(NumberSyntax syntax) {
  static const std::array kTexts = {make_number_texts(NumberSyntax::kInteger),
                                    make_number_texts(NumberSyntax::kDecimal),
                                    make_number_texts(NumberSyntax::kScientific)};
  return kTexts[static_cast<size_t>(syntax)];
}

Automaton numbers_that_are(Relation relation, const std::string& bound, WorkLimit& work) {
  const Decimal decimal(bound);
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    const Comparison state = Comparison::from(key);
    if (!state.is_in_fraction) {
      Comparison next = state;
      if (state.num_digits == 0) {
        next.is_negative = true;
      } else {
        next.add_point(decimal);
      }
      add_number_move(state.num_digits == 0 ? '-' : '.', next.key(), moves);
    }
    for (char digit = '0'; digit <= '9' && state.num_digits < kMaxNumberDigits; ++digit) {
      Comparison next = state;
      next.add_digit(digit, decimal);
      add_number_move(digit, next.key(), moves);
    }
    return !(state.is_negative && state.is_zero) && holds(relation, state.final_order(decimal));
  };
  return explore(Comparison().key(), expand, work);
}

Automaton multiples_of(const std::string& factor, WorkLimit& work) {
  constexpr int kMaxModulus = 1'000'000;
  constexpr int kBeforePoint = -1;
  const Decimal decimal(factor);
  const std::string digits = decimal.whole + decimal.fraction;
  const int num_places = static_cast<int>(decimal.fraction.size());
  int modulus = kMaxModulus;  // the factor without its point
  std::from_chars(digits.data(), digits.data() + digits.size(), modulus);
  if (decimal.is_negative || modulus == 0) throw Unenforceable("it must be above 0");
  if (modulus >= kMaxModulus) throw Unenforceable("it has too many digits");

  // A key is the remainder, and how many digits have followed the point.
  const auto expand = [&](const StateKey& key, KeyedMoves& moves) {
    const int remainder = key[0];
    const int place = key[1];
    if (place == kBeforePoint) {
      add_number_move('-', key, moves);
      add_number_move('.', {remainder, 0}, moves);
    }
    if (place == num_places) add_number_move('0', key, moves);
    for (int digit = 0; digit < 10 && place < num_places; ++digit) {
      const StateKey next = {(remainder * 10 + digit) % modulus, place == kBeforePoint ? place : place + 1};
      add_number_move(static_cast<char>('0' + digit), next, moves);
    }
    int scaled = remainder;
    for (int i = std::max(place, 0); i < num_places; ++i) scaled = scaled * 10 % modulus;
    return scaled == 0;
  };
  return explore({0, kBeforePoint}, expand, work);
}

std::string to_decimal(double value) {
  std::array<char, 400> text{};  // holds any double
  return {text.data(), std::to_chars(text.begin(), text.end(), value == 0 ? 0.0 : value, std::chars_format::fixed).ptr};
}

}  // namespace outrider::engine::grammar
