#include <sys/stat.h>

#include <random>

#include "tests/catch.h"
#include "tests/engine/formats/reading.h"
#include "tests/temp_folder.h"

namespace outrider::test {
namespace {

using engine::open_model_file;

// GGUF's value types.
constexpr uint32_t kI8 = 1, kU16 = 2, kU32 = 4, kI32 = 5, kFloat = 6, kBool = 7, kString = 8, kArray = 9, kU64 = 10;
constexpr uint64_t kHuge = uint64_t{1} << 62;

std::string text(const std::string& value) { return raw(uint64_t{value.size()}) + value; }

std::string tensor(const std::string& name, const std::vector<uint64_t>& dims, uint64_t offset, uint32_t type = 0) {
  std::string entry = text(name) + raw(static_cast<uint32_t>(dims.size()));
  for (const uint64_t dim : dims) entry += raw(dim);
  return entry + raw(type, offset);
}

struct Gguf {
  std::vector<std::string> keys;
  std::vector<std::string> tensors;
  std::string data = std::string(256, '\0');
  size_t alignment = 32;

  [[nodiscard]] std::string bytes() const {
    std::string file = "GGUF" + raw(uint32_t{3}, uint64_t{tensors.size()}, uint64_t{keys.size()});
    for (const std::string& key : keys) file += key;
    for (const std::string& entry : tensors) file += entry;
    file.resize((file.size() + alignment - 1) / alignment * alignment);
    return file + data;
  }
};

Gguf sample() {
  return {.keys = {text("general.alignment") + raw(kU32, 128), text("small") + raw(kI8, int8_t{-3}),
                   text("large") + raw(kU64, ~uint64_t{0}), text("half") + raw(kFloat, 0.5F),
                   text("yes") + raw(kBool, true), text("name") + raw(kString) + text("café"),
                   text("flags") + raw(kArray, kBool, uint64_t{2}, true, false),
                   text("scores") + raw(kArray, kFloat, uint64_t{1}, -2.0F),
                   text("words") + raw(kArray, kString, uint64_t{2}) + text("a") + text("")},
          .tensors = {tensor("quantised", {32, 1, 2, 1}, 0, 8), tensor("pair", {2, 1}, 128)},
          .data = std::string(128, 'q') + raw(1.5F, 2.5F),
          .alignment = 128};
}

std::string part(uint16_t index, const std::string& tensor_name, int32_t num_tensors = 2) {
  Gguf file{.keys = {text("split.no") + raw(kU16, index), text("split.count") + raw(kU16, uint16_t{3}),
                     text("split.tensors.count") + raw(kI32, num_tensors)},
            .data = raw(static_cast<float>(index))};
  if (!tensor_name.empty()) file.tensors = {tensor(tensor_name, {1}, 0)};
  return file.bytes();
}

}  // namespace

TEST_CASE("a GGUF file's keys and tensors are read") {
  const TempFolder folder;
  const auto model = open_model_file(folder.write("model.gguf", sample().bytes()));
  const engine::Metadata& keys = model->metadata();
  CHECK(keys.integer("small") == -3);
  CHECK(keys.number("small") == -3.0);
  CHECK(keys.integer("large") == INT64_MAX);
  CHECK(keys.number("half") == 0.5);
  CHECK(keys.boolean("yes") == true);
  CHECK(keys.text("name") == "café");
  CHECK(*keys.integers("flags") == std::vector<int64_t>{1, 0});
  CHECK(*keys.numbers("scores") == std::vector<float>{-2});
  CHECK(*keys.texts("words") == std::vector<std::string>{"a", ""});
  CHECK_FALSE(keys.number("absent"));
  CHECK_THROWS_WITH(keys.integer("name"), "key 'name' must be an integer, but is a string");

  const engine::TensorInfo& quantised = tensor_of(*model, "quantised");
  CHECK(quantised.type == DType::kQ8_0);
  CHECK(quantised.dims == std::vector<int64_t>{32, 1, 2});
  CHECK(quantised.num_bytes == 68);
  CHECK(floats_of(*model, "pair") == std::vector<float>{1.5, 2.5});
  CHECK(model->find_tensor("absent") == nullptr);
}

TEST_CASE("a draft's d2t reads as numbers, from integers of either width") {
  const TempFolder folder;
  const Gguf wide{.tensors = {tensor("d2t", {3}, 0, 27)}, .data = raw(int64_t{248319}, int64_t{-1}, int64_t{7})};
  const Gguf narrow{.tensors = {tensor("d2t", {3}, 0, 26)}, .data = raw(248319, -1, 7)};
  for (const Gguf& file : {wide, narrow}) {
    const auto model = open_model_file(folder.write("draft.gguf", file.bytes()));
    CHECK(floats_of(*model, "d2t") == std::vector<float>{248319, -1, 7});
  }
}

TEST_CASE("stacked DeltaNet projections read as the separate ones") {
  Gguf file{
      .keys = {text("general.architecture") + raw(kString) + text("qwen35"),
               text("qwen35.ssm.time_step_rank") + raw(kU32, 1), text("qwen35.ssm.inner_size") + raw(kU32, 1)},
      .tensors = {tensor("blk.10.attn_qkv_gate.weight", {2, 4}, 0), tensor("blk.10.ssm_beta_alpha.weight", {2, 2}, 32)},
      .data = raw(0.F, 1.F, 2.F, 3.F, 4.F, 5.F, 6.F, 7.F, 8.F, 9.F, 10.F, 11.F)};
  const TempFolder folder;
  const auto model = open_model_file(folder.write("model.gguf", file.bytes()));
  CHECK(model->tensors().size() == 4);
  CHECK(floats_of(*model, "blk.10.attn_qkv.weight") == std::vector<float>{0, 1, 2, 3, 4, 5});
  CHECK(floats_of(*model, "blk.10.attn_gate.weight") == std::vector<float>{6, 7});
  CHECK(floats_of(*model, "blk.10.ssm_beta.weight") == std::vector<float>{8, 9});
  CHECK(floats_of(*model, "blk.10.ssm_alpha.weight") == std::vector<float>{10, 11});
  file.keys.pop_back();
  CHECK_THAT(refusal(folder.write("bad.gguf", file.bytes())), ContainsSubstring("does not fit key"));
}

TEST_CASE("a tensor stays mapped exactly as long as its data is held") {
  const TempFolder folder;
  const auto path = folder.write("model.gguf", sample().bytes());
  const auto is_mapped = [&] {
    return read_file("/proc/self/maps").find(folder.path().filename()) != std::string::npos;
  };
  auto model = open_model_file(path);
  CHECK_FALSE(is_mapped());
  engine::TensorData data = model->read(model->tensors().front());
  model.reset();
  CHECK(is_mapped());
  CHECK(data.bytes.back() == std::byte{'q'});
  data = {};
  CHECK_FALSE(is_mapped());
}

TEST_CASE("a file that shrinks after it was opened is an error, not a crash") {
  const TempFolder folder;
  const auto model = open_model_file(folder.write("model.gguf", sample().bytes()));
  std::filesystem::resize_file(model->path(), 10);
  CHECK_THROWS_WITH(floats_of(*model, "pair"), ContainsSubstring("shrank"));
}

TEST_CASE("a bad GGUF file is refused with its cause") {
  const auto with_key = [](const std::string& value) { return Gguf{.keys = {text("k") + value}}.bytes(); };
  const auto with_tensors = [](const auto&... entries) { return Gguf{.tensors = {entries...}}.bytes(); };
  const std::string key = text("k") + raw(kU32, 1);
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {"\xEF\xBB\xBF\r\n<!DOCTYPE html><html>", "HTML page"},
      {"PK\x03\x04 archive", "not a GGUF file: it starts with 'PK\\x03\\x04'"},
      {"GGUF" + raw(1, kHuge, kHuge), "version 1"},
      {"GGUF" + raw(3 << 24, kHuge, kHuge), "big-endian"},
      {"GGUF" + raw(3, kHuge, uint64_t{0}), "4611686018427387904 tensors"},
      {"GGUF" + raw(3, uint64_t{0}, kHuge), "4611686018427387904 keys"},
      {with_key(raw(kString, ~uint64_t{0})), "cut off"},
      {with_key(raw(kArray, kString, kHuge)), "elements for key 'k'"},
      {with_key(raw(kArray, kU32, uint64_t{1000})), "cut off"},
      {with_key(raw(kArray, kArray, uint64_t{1})), "value type 9"},
      {with_key(raw(99)), "value type 99"},
      {Gguf{.keys = {key, key}}.bytes(), "key 'k' appears twice"},
      {Gguf{.keys = {text("general.alignment") + raw(kU32, 0)}}.bytes(), "not a power of two"},
      {Gguf{.keys = {text("general.alignment") + raw(kU32, 48)}}.bytes(), "not a power of two"},
      {with_tensors(tensor("t", {1, 1, 1, 1, 1}, 0)), "5 dimensions"},
      {with_tensors(tensor("t", {0}, 0)), "impossible dimension"},
      {with_tensors(tensor("t", {uint64_t{1} << 32, uint64_t{1} << 32}, 0)), "impossible dimension"},
      {with_tensors(tensor("t", {48}, 0, 8)), "Q8_0 needs a multiple of 32"},
      {with_tensors(tensor("t", {256}, 0, 29)), "unsupported type IQ1_M"},
      {with_tensors(tensor("t\n", {256}, 0, 144)), "'t\\x0a' has the unsupported type number 144"},
      {with_tensors(tensor("t", {1}, 4)), "not aligned to 32"},
      {with_tensors(tensor("t", {65}, 0)), "before the end of tensor 't'"},
      {with_tensors(tensor("t", {8}, ~uint64_t{31})), "before the end of tensor 't'"},
      {with_tensors(tensor("b", {1}, 32), tensor("a", {9}, 0)), "'a' and 'b' overlap"},
      {with_tensors(tensor("t", {1}, 0), tensor("t", {1}, 32)), "tensor 't' appears twice"},
  };
  const TempFolder folder;
  for (const auto& [bytes, cause] : cases)
    CHECK_THAT(refusal(folder.write("bad.gguf", bytes)), ContainsSubstring(cause));
}

TEST_CASE("what is no model file is refused") {
  const TempFolder folder;
  CHECK_THAT(refusal(folder.path() / "absent.gguf"), ContainsSubstring("No such file"));
  CHECK_THAT(refusal(folder.path()), ContainsSubstring("no config.json"));
  CHECK_THAT(refusal(folder.write("model.safetensors", "x")), ContainsSubstring("give the folder"));
  REQUIRE(mkfifo((folder.path() / "pipe").c_str(), 0600) == 0);
  CHECK_THAT(refusal(folder.path() / "pipe"), ContainsSubstring("not a regular file"));
}

TEST_CASE("a GGUF file that is cut anywhere is refused") {
  const TempFolder folder;
  const std::string whole = sample().bytes();
  for (size_t num_bytes = 4; num_bytes < whole.size(); ++num_bytes) {
    REQUIRE_THAT(refusal(folder.write("cut.gguf", whole.substr(0, num_bytes))), ContainsSubstring("cut off"));
  }
}

TEST_CASE("a GGUF file with random damage is refused, or all its tensors can be read") {
  const TempFolder folder;
  std::mt19937 random(1);
  int num_refused = 0;
  constexpr int kRounds = 1000;
  for (int round = 0; round < kRounds; ++round) {
    std::string bytes = sample().bytes();
    bytes[random() % bytes.size()] = static_cast<char>(random());
    const auto path = folder.write("damaged.gguf", bytes);
    if (refusal(path) != "opened") {
      ++num_refused;
      continue;
    }
    const auto model = open_model_file(path);
    for (const engine::TensorInfo& info : model->tensors()) {
      const engine::TensorData data = model->read(info);
      REQUIRE(bytes.find(std::string_view(reinterpret_cast<const char*>(data.bytes.data()), info.num_bytes)) <
              bytes.size());
    }
  }
  CHECK(num_refused > 0);
  CHECK(num_refused < kRounds);
}

TEST_CASE("a split model is opened by its first part") {
  const TempFolder folder;
  const auto first = folder.write("m-00001-of-00003.gguf", part(0, ""));
  const auto second = folder.write("m-00002-of-00003.gguf", part(1, "a"));
  const auto third = folder.write("m-00003-of-00003.gguf", part(2, "b"));
  const auto model = open_model_file(first);
  CHECK(floats_of(*model, "a") == std::vector<float>{1});
  CHECK(floats_of(*model, "b") == std::vector<float>{2});

  CHECK_THAT(refusal(second), ContainsSubstring("give the file whose name ends in -00001-of-00003.gguf"));
  CHECK_THAT(refusal(folder.write("renamed.gguf", part(0, ""))), ContainsSubstring("its name must end in"));
  folder.write(third, part(1, "b"));
  CHECK_THAT(refusal(first), ContainsSubstring("part 3 of 3"));
  folder.write(third, part(2, "a"));
  CHECK_THAT(refusal(first), ContainsSubstring("appears twice"));
  folder.write(third, part(2, ""));
  CHECK_THAT(refusal(first), ContainsSubstring("split.tensors.count is 2"));
  std::filesystem::remove(third);
  CHECK_THAT(refusal(first), ContainsSubstring("'m-00003-of-00003.gguf': cannot open"));
}

}  // namespace outrider::test
