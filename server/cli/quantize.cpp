// outrider quantize
#include <spdlog/fmt/fmt.h>

#include <cstdlib>
#include <iostream>
#include <utility>

#include "config/flag_set.h"
#include "engine/formats/printable.h"
#include "engine/quantize/portable_keys.h"
#include "engine/quantize/quantize_model.h"
#include "server/cli/commands.h"

namespace outrider::cli {
namespace {

struct QuantizeCommand {
  std::filesystem::path source;
  std::filesystem::path output;
  engine::QuantizeOptions options;
  int num_threads = 0;
  bool is_dry_run = false;
};

std::string mix_names() {
  std::string names;
  for (const engine::Mix& mix : engine::all_mixes()) names.append(names.empty() ? "" : ", ").append(mix.name);
  return names;
}

DType read_tensor_type(const config::FlagValue& value) {
  const std::optional<DType> type = engine::find_writable_type(value.word());
  if (!type) value.expect("one of f32, f16, bf16, q8_0, q4_0, q4_1, q5_0, q5_1 and q2_k to q6_k");
  return *type;
}

void add_quantize_flags(config::FlagSet& flags, QuantizeCommand& command) {
  using Value = const config::FlagValue&;
  engine::QuantizeOptions& options = command.options;
  flags.add_switch("--dry-run", "Print each tensor's type and the size, and write nothing", command.is_dry_run);
  flags.add_switch("--pure", "Give every matrix the same type", options.is_pure);
  flags.add_switch("--leave-output-tensor", "Keep output.weight as it is", options.leaves_head);
  flags.add_switch("--allow-requantize", "Accept a source that is already quantised", options.allows_requantizing);
  flags.add({"--output-tensor-type", "TYPE", "", "The type of the output head, such as q8_0",
             [&](Value value) { options.head_type = read_tensor_type(value); }});
  flags.add({"--token-embedding-type", "TYPE", "", "The type of the token embedding",
             [&](Value value) { options.embedding_type = read_tensor_type(value); }});
  const auto store_override = [&](Value value) {
    const size_t equals = value.text().rfind('=');
    if (equals == std::string::npos || equals == 0) value.expect("PATTERN=TYPE");
    options.overrides.push_back(
        {value.text().substr(0, equals), read_tensor_type(value.with_text(value.text().substr(equals + 1)))});
  };
  flags
      .add({"--tensor-type", "PATTERN=TYPE", "", "The type of matrices whose names match a regular expression",
            store_override})
      .adds_up = true;

  flags.begin_section("Refused", /*is_hidden=*/true);
  for (const char* names : {"--imatrix", "--include-weights", "--exclude-weights", "--tensor-type-file",
                            "--prune-layers", "--override-kv", "--max-buffer-size", "--keep-split"}) {
    flags.add({names, std::string_view(names) == "--keep-split" ? "" : "VALUE", "", "",
               [](Value value) { value.refuse("is not supported; llama-quantize has it, and its files open here"); }});
  }
}

// Returns the arguments that belong to no flag, and leaves the rest.
std::vector<std::string> take_operands(const config::FlagSet& flags, std::vector<std::string>& arguments) {
  std::vector<std::string> operands;
  bool is_value = false;
  for (std::string& argument : std::exchange(arguments, {})) {
    const bool is_flag = !is_value && argument.starts_with('-');
    const config::Flag* flag = is_flag ? flags.find(argument).flag : nullptr;
    (is_flag || is_value ? arguments : operands).push_back(std::move(argument));
    is_value = flag != nullptr && !flag->is_switch();
  }
  return operands;
}

void store_operands(std::span<const std::string> operands, QuantizeCommand& command) {
  const bool names_output = operands.size() > 2 && !engine::find_mix(operands[1]);
  const size_t mix_at = names_output ? 2 : 1;
  if (operands.size() <= mix_at || operands.size() > mix_at + 2) {
    throw config::UsageError("give SOURCE [OUTPUT] TYPE [THREADS], such as: outrider quantize model out.gguf Q4_K_M");
  }
  const std::optional<engine::Mix> mix = engine::find_mix(operands[mix_at]);
  if (!mix) config::FlagValue("TYPE", operands[mix_at]).expect("one of " + mix_names());
  command.options.mix = *mix;
  command.source = operands[0];
  std::error_code ignored;  // opening the source reports it
  const auto folder = is_directory(command.source, ignored) ? command.source : command.source.parent_path();
  command.output =
      names_output ? std::filesystem::path(operands[1]) : folder / fmt::format("ggml-model-{}.gguf", mix->name);
  if (operands.size() > mix_at + 1)
    command.num_threads = config::FlagValue("THREADS", operands.back()).integer(0, 4096);
}

double in_mebibytes(size_t num_bytes) { return static_cast<double>(num_bytes) / config::kMebibyte; }

void print_tensor(std::span<const engine::PlannedTensor> plan, size_t index) {
  const auto& [source, target, has_fallen_back] = plan[index];
  std::cout << fmt::format("[{:4}/{}] {:<40} {:>5} -> {:<5} {:9.2f} MiB{}\n", index + 1, plan.size(),
                           engine::printable(source.name), dtype_info(source.type).name, dtype_info(target.type).name,
                           in_mebibytes(target.num_bytes), has_fallen_back ? " (fallback)" : "")
            << std::flush;
}

void print_sizes(std::span<const engine::PlannedTensor> plan) {
  size_t source_bytes = 0;
  size_t target_bytes = 0;
  size_t num_values = 0;
  int num_fallbacks = 0;
  for (const auto& [source, target, has_fallen_back] : plan) {
    source_bytes += source.num_bytes;
    target_bytes += target.num_bytes;
    num_values += target.num_bytes / dtype_info(target.type).block_bytes * dtype_info(target.type).block_values;
    num_fallbacks += has_fallen_back ? 1 : 0;
  }
  std::cout << fmt::format("{:.2f} MiB -> {:.2f} MiB, {:.2f} bits a weight\n", in_mebibytes(source_bytes),
                           in_mebibytes(target_bytes),
                           8 * static_cast<double>(target_bytes) / static_cast<double>(num_values));
  if (num_fallbacks == 0) return;
  std::cerr << "warning: " << num_fallbacks << " tensors have a larger type, since their rows are not whole blocks\n";
}

void carry_out(const QuantizeCommand& command) {
  const std::unique_ptr<engine::ModelFile> source = engine::open_model_file(command.source);
  const std::vector<engine::PlannedTensor> plan = engine::plan_tensor_types(*source, command.options);
  engine::PortableKeys portable = engine::portable_keys(*source);
  for (const std::string& warning : portable.warnings) std::cerr << "warning: " << warning << '\n';
  if (command.is_dry_run) {
    for (size_t index = 0; index < plan.size(); ++index) print_tensor(plan, index);
    return print_sizes(plan);
  }
  engine::quantize_model(*source, {command.output, command.options.mix.id, std::move(portable.keys), plan,
                                   command.num_threads, [&plan](size_t index) { print_tensor(plan, index); }});
  print_sizes(plan);
  std::cout << "wrote " << command.output.string() << '\n';
}

}  // namespace

int run_quantize(const std::vector<std::string>& arguments) {
  QuantizeCommand command;
  config::FlagSet flags("outrider quantize SOURCE [OUTPUT] TYPE [THREADS]",
                        "Make a GGUF file from a safetensors folder or a 16-bit GGUF file.\nTYPE: " + mix_names());
  add_quantize_flags(flags, command);
  std::vector<std::string> flag_arguments = arguments;
  const std::vector<std::string> operands = take_operands(flags, flag_arguments);
  flags.on_finish([&] { store_operands(operands, command); });
  if (const std::optional<int> status = config::parse_flags(flags, flag_arguments)) return *status;
  try {
    carry_out(command);
  } catch (const engine::ModelError& error) {
    throw engine::ModelError(command.source.string() + ": " + error.what());
  }
  return EXIT_SUCCESS;
}

}  // namespace outrider::cli
