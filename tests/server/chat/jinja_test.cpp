// Messages and limits. tests/oracle/test_templates.py compares the language itself with jinja2.
#include <cstdlib>
#include <ctime>

#include "server/chat/jinja/interpreter.h"
#include "server/chat/jinja/parser.h"
#include "server/chat/jinja/strings.h"
#include "server/chat/template_error.h"
#include "tests/catch.h"

namespace outrider::jinja {
namespace {

constexpr Limits kSmallLimits{.num_steps = 5'000'000, .memory_bytes = size_t{32} << 20U, .output_bytes = 100'000};

// The output, or the error's message.
std::string run(const std::string& source) {
  try {
    return render(
               parse(source), [] { return Entries(); }, kSmallLimits)
        .text;
  } catch (const server::TemplateError& error) {
    return error.what();
  }
}

std::string repeated(const std::string& text, int count) { return std::string(repeat(Text(text), count).view()); }

TEST_CASE("a template reads the same with a byte-order mark and CRLF") {
  CHECK(run("{% for i in [1, 2] %}\n  {% if i %}\n{{ i }}\n  {% endif %}\n{% endfor %}\nend\n") == "1\n2\nend");
  CHECK(
      run("\xEF\xBB\xBF{% for i in [1, 2] %}\r\n  {% if i %}\r\n{{ i }}\r\n  {% endif %}\r\n{% endfor %}\r\nend\r\n") ==
      "1\n2\nend");
}

TEST_CASE("errors give the line and the cause") {
  CHECK(run("\n{{ raise_exception('No system role') }}") == "No system role");
  CHECK(run("a\n{% if 1 %}\n{{ 1 + }}") == "line 3: expected an expression, found '}}'");
  CHECK(run("{% for a in b %}\nc") == "line 2: expected 'endfor', found the end of the template");
  CHECK(run("{# a\nb #}{% endif %}") == "line 2: unexpected tag 'endif'");
  CHECK(run("a\n\xFF") == "line 2: the template is not valid UTF-8");
  CHECK(run("{% macro m() %}\n\n{{ message.role }}{% endmacro %}\n{{ m() }}") == "line 3: 'message' is undefined");
  CHECK(run("\n{{ 'a' + none }}") == "line 2: cannot apply + to str and NoneType");
  CHECK(run("{{ 1|nonesuch }}") == "line 1: there is no filter named 'nonesuch'");
}

TEST_CASE("time, memory, output and recursion are limited") {
  const std::string times = "{% set ns = namespace(v='ab') %}{% for i in range(100000) %}";
  CHECK(run(times + "{% for j in range(100000) %}{% endfor %}{% endfor %}") ==
        "line 1: the template takes too many steps");
  CHECK(run("{% set s = 'a' * 1000000 %}" + times + "{% if 'b' in s %}{% endif %}{% endfor %}") ==
        "line 1: the template takes too many steps");
  CHECK(run("{{ 'a' * 10 ** 18 }}") == "line 1: the template takes too many steps");
  CHECK(run(times + "{% set ns.v = ns.v ~ ns.v %}{% endfor %}") == "line 1: the template takes too much memory");
  CHECK(run("{{ [1] * 10 ** 18 }}") == "line 1: the template takes too much memory");
  CHECK(run(times + "ab{% endfor %}") == "line 1: the template's output is too long");
  CHECK(run("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}") == "line 1: the template recurses too deeply");
  CHECK(run("{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}") == "line 1: the template recurses too deeply");
  CHECK(run(times + "{% set ns.v = [ns.v] %}{% endfor %}") == "line 1: a value nests too deeply");
  CHECK(run(times + "{% set ns.v = [ns.v].count %}{% endfor %}") == "line 1: a value nests too deeply");
}

TEST_CASE("a limit is told apart from a refusal") {
  const auto no_variables = [] { return Entries(); };
  CHECK_THROWS_AS(render(parse("{{ 'a' * 10 ** 18 }}"), no_variables, kSmallLimits), server::TemplateLimitError);
}

TEST_CASE("a source's size and nesting are limited") {
  for (const std::string& source :
       {"{{ " + repeated("(", 9000), "{{ " + repeated("-", 9000), "{{ " + repeated("not ", 9000),
        "{{ a" + repeated(".b", 9000), "{% set " + repeated("(", 9000) + "%}", repeated("{% if 1 %}", 9000)}) {
    CHECK(run(source + " }}") == "line 1: the template nests too deeply");
  }
  CHECK(run(repeated("a", (1 << 20) + 1)) == "the template is larger than 1 MiB");
  CHECK(run("{{ 0" + repeated(" + 1", 9000) + " }}") == "9000");
}

TEST_CASE("integers do not wrap") {
  const std::string lowest = "(-9223372036854775807 - 1)";
  for (const std::string& expression : {std::string("2 ** 63"), lowest + " // -1", "-" + lowest, lowest + " * 2"}) {
    CHECK(run("{{ " + expression + " }}") == "line 1: an integer overflows");
  }
  CHECK(run("{{ " + lowest + " % -1, 'abc'[" + lowest + "::" + lowest + "], 1 ** 10000000000 }}") == "(0, '', 1)");
}

TEST_CASE("what a namespace carries out of its block is safe") {
  const std::string start = "{% set ns = namespace() %}";
  CHECK(
      run(start + "{% for i in [1] %}{% macro m() %}{{ i }}{% endmacro %}{% set ns.m = m %}{% endfor %}{{ ns.m() }}") ==
      "line 1: the macro 'm' is called outside the block that defines it");
  CHECK(run(start + "{% for i in [1] recursive %}{% set ns.l = loop %}{% endfor %}{{ ns.l([]) }}") ==
        "line 1: only a running loop marked 'recursive' can be called");
  CHECK(run(start +
            "{% set ns.self = ns %}{% for i in range(50000) %}{% set ns.v = namespace(v=ns.v) %}{% endfor %}ok") ==
        "ok");
}

TEST_CASE("dates are in the local time zone") {
  const auto date_in = [](const char* zone) {
    setenv("TZ", zone, 1);
    tzset();
    return run("{{ strftime_now('%Y-%m-%d') }}");
  };
  const std::string west = date_in("WEST+12");
  CHECK(west.size() == 10);
  CHECK(west < date_in("EAST-14"));  // 26 hours ahead
  unsetenv("TZ");
  tzset();
}

}  // namespace
}  // namespace outrider::jinja
