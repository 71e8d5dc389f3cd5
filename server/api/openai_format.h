// The envelope, usage and stream order that OpenAI's Chat Completions and Completions share.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "server/api/completion.h"

namespace outrider::server::api {

class OpenAiFormat : public ReplyFormat {
 public:
  OpenAiFormat(const Call& call, const char* id_prefix, const char* object);

  Json whole(const Completion& completion, LongJson& body) final;
  void finish_choice(const Completion& completion, const Choice& choice, std::string& events) final;
  void close_stream(const Completion& completion, std::string& events) final;

 protected:
  // Entries of `choices`: that of a whole reply, and a stream's last. Their `finish_reason` is filled in afterwards.
  [[nodiscard]] virtual Json whole_entry(const Completion& completion, const Choice& choice, LongJson& body) = 0;
  [[nodiscard]] virtual Json last_entry(const Choice& choice) const = 0;
  [[nodiscard]] virtual const char* finish_reason(const Choice& choice) const;

  [[nodiscard]] static Json make_entry(const Choice& choice, const char* key, Json value, Json logprobs = nullptr);
  void append_chunk(std::string& events, Json entry) const;
  // The choice's tokens but for one that ends a reply, for which OpenAI gives no log-probability.
  [[nodiscard]] size_t num_shown(const Completion& completion, const Choice& choice) const;
  [[nodiscard]] const Service& service() const { return service_; }

 private:
  [[nodiscard]] Json chunk(Json entry) const;

  const Service& service_;
  Json envelope_;
  bool streams_usage_;
};

}  // namespace outrider::server::api
