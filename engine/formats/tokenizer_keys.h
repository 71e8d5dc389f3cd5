// The metadata that describes a tokenizer.
#pragma once

#include <cstdint>

namespace outrider::engine {

// GGUF's values, which are also SentencePiece's.
enum class TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

// How GPT-2 cuts text into words; the ByteLevel pre-tokenizer implies it.
inline constexpr const char* kGpt2SplitPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// To WordPiece, a longer word is unknown.
inline constexpr int kMaxWordPieceCharacters = 100;

namespace tokenizer_keys {

// "gpt2" is byte-level BPE, "llama" and "gemma4" SentencePiece's BPE, "t5" its Unigram, and "bert" WordPiece.
inline constexpr const char* kModel = "tokenizer.ggml.model";
inline constexpr const char* kPre = "tokenizer.ggml.pre";
inline constexpr const char* kTokens = "tokenizer.ggml.tokens";
inline constexpr const char* kTokenTypes = "tokenizer.ggml.token_type";
inline constexpr const char* kMerges = "tokenizer.ggml.merges";
inline constexpr const char* kScores = "tokenizer.ggml.scores";
inline constexpr const char* kBos = "tokenizer.ggml.bos_token_id";
inline constexpr const char* kEos = "tokenizer.ggml.eos_token_id";
inline constexpr const char* kEot = "tokenizer.ggml.eot_token_id";
inline constexpr const char* kEom = "tokenizer.ggml.eom_token_id";
inline constexpr const char* kUnknown = "tokenizer.ggml.unknown_token_id";
inline constexpr const char* kCls = "tokenizer.ggml.cls_token_id";
inline constexpr const char* kSep = "tokenizer.ggml.seperator_token_id";  // spelled so
inline constexpr const char* kAddSep = "tokenizer.ggml.add_sep_token";
inline constexpr const char* kAddBos = "tokenizer.ggml.add_bos_token";
inline constexpr const char* kAddEos = "tokenizer.ggml.add_eos_token";
inline constexpr const char* kAddSpacePrefix = "tokenizer.ggml.add_space_prefix";
inline constexpr const char* kNfc = "tokenizer.ggml.normalizer.nfc";
inline constexpr const char* kLowercase = "tokenizer.ggml.normalizer.lowercase";
inline constexpr const char* kStripAccents = "tokenizer.ggml.normalizer.strip_accents";
inline constexpr const char* kCharacterMap = "tokenizer.ggml.precompiled_charsmap";
inline constexpr const char* kRemoveExtraSpaces = "tokenizer.ggml.remove_extra_whitespaces";
inline constexpr const char* kRerankTemplate = "tokenizer.chat_template.rerank";
inline constexpr const char* kChatTemplate = "tokenizer.chat_template";
inline constexpr const char* kToolChatTemplate = "tokenizer.chat_template.tool_use";

// What a Hugging Face folder says and GGUF's keys cannot.

// Regular expressions, in place of kPre. Each cuts the words of the one before into its matches and the gaps between.
inline constexpr const char* kSplitPatterns = "tokenizer.outrider.split_patterns";
// A word that is itself a token is not built from merges.
inline constexpr const char* kWholeWords = "tokenizer.outrider.whole_words";
// Metaspace's prepend_scheme, "first" or "always". Under either, text that begins with a space gets no second one.
inline constexpr const char* kPrependScheme = "tokenizer.outrider.prepend_scheme";
// Added tokens that swallow the whitespace before them, and after them.
inline constexpr const char* kLeftStripTokens = "tokenizer.outrider.left_strip_token_ids";
inline constexpr const char* kRightStripTokens = "tokenizer.outrider.right_strip_token_ids";
inline constexpr const char* kEndTokens = "tokenizer.outrider.end_token_ids";
// WordPiece makes a word of each Chinese character, unless this is false.
inline constexpr const char* kIsolatesIdeographs = "tokenizer.outrider.isolates_ideographs";
// With kRemoveExtraSpaces: spaces at the end of a text become one, rather than none.
inline constexpr const char* kKeepsLastSpace = "tokenizer.outrider.keeps_last_space";

}  // namespace tokenizer_keys
}  // namespace outrider::engine
