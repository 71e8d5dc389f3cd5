#include "engine/grammar/formats.h"

#include <functional>
#include <map>

#include "engine/concat.h"

namespace outrider::engine::grammar {
namespace {

using FormatTable = std::map<std::string, std::string, std::less<>>;

void add_time_formats(FormatTable& formats) {
  const std::string year = R"(([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]))";
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";
  const std::string day = R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))";
  const std::string date = "(" + year + "-" + day + R"(|(\d\d)" + fourth + "|" + fourth + "00)-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[+-])" + minute + ")";
  formats["date"] = date;
  formats["time"] = time;
  formats["date-time"] = date + "T" + time;
  formats["duration"] = R"((?!P$)(?!.*T$)P(\d{1,9}W|(\d{1,9}Y)?(\d{1,9}M)?(\d{1,9}D)?)"
                        R"((T(\d{1,9}H)?(\d{1,9}M)?(\d{1,9}S)?)?))";
}

std::string ipv6_regex() {
  const std::string group = "[0-9a-fA-F]{1,4}";
  std::string regex = "((" + group + ":){7}" + group;
  for (int num_before = 0; num_before < 8; ++num_before) {
    regex += num_before == 0 ? "|::" : concat("|(", group, ":){", num_before, "}:");
    if (num_before < 7) regex += concat("(", group, "(:", group, "){0,", 6 - num_before, "})?");
  }
  return regex + ")";
}

void add_network_formats(FormatTable& formats) {
  const std::string label = "[A-Za-z0-9](-{0,2}[A-Za-z0-9])*";
  const std::string host = label + R"((\.)" + label + ")*";
  const std::string word = "[A-Za-z0-9_%+'-]+";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  formats["hostname"] = R"((?!(.*\.)?[^.]{64}))" + host;
  formats["email"] = formats["idn-email"] = word + R"((\.)" + word + ")*@" + host + R"(\.[A-Za-z]{2,})";
  formats["ipv4"] = octet + R"((\.)" + octet + "){3}";
  formats["ipv6"] = ipv6_regex();
  formats["ipvanyaddress"] = "(" + formats["ipv4"] + "|" + formats["ipv6"] + ")";

  const auto characters = [](const char* more) { return concat("([\\w.~!$&'()*+,;=", more, "-]|%[0-9a-fA-F]{2})"); };
  const std::string scheme = "[A-Za-z][A-Za-z0-9+.-]*:";
  const std::string segments = "(/" + characters(":@") + "*)*";
  const std::string authority = "//((" + characters(":") + "+@)?" + host + R"((:[1-9]\d{0,3}|:[1-5]\d{4})?)?)";
  const std::string rooted = authority + segments + "|/(" + characters(":@") + "+" + segments + ")?";
  const std::string ending = R"((\?)" + characters(":@/?") + "*)?(#" + characters(":@/?") + "*)?";
  const std::string uri = scheme + "(" + rooted + "|" + characters(":@") + "+" + segments + ")" + ending;
  formats["uri"] = formats["url"] = formats["iri"] = uri;
  formats["uri-reference"] = formats["iri-reference"] =
      "(" + uri + "|(" + rooted + "|" + characters("@") + "+" + segments + ")?" + ending + ")";
}

void add_code_formats(FormatTable& formats) {
  const auto hex = [](int num_digits) { return concat("[0-9a-fA-F]{", num_digits, "}"); };
  formats["uuid"] = formats["guid"] = hex(8) + "(-" + hex(4) + "){3}-" + hex(12);
  for (int version = 1; version <= 8; ++version) {
    formats[concat("uuid", version)] =
        concat(hex(8), "-", hex(4), "-", version, hex(3), "-[89abAB]", hex(3), "-", hex(12));
  }
  formats["byte"] = formats["base64"] = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?";
  formats["base64url"] = R"(([\w-]{4})*([\w-]{2}(==)?|[\w-]{3}=?)?)";
  formats["json-pointer"] = "(/([^~/]|~[01])*)*";
}

}  // namespace

std::optional<std::string> format_regex(std::string_view format) {
  static const FormatTable kFormats = [] {
    FormatTable formats;
    add_time_formats(formats);
    add_network_formats(formats);
    add_code_formats(formats);
    for (auto& [name, regex] : formats) regex = concat("^", regex, "$");
    for (const char* hint : {"binary", "directory-path", "file-path", "password", "path"}) formats[hint] = "";
    return formats;
  }();
  const auto found = kFormats.find(format);
  if (found == kFormats.end()) return std::nullopt;
  return found->second;
}

}  // namespace outrider::engine::grammar
