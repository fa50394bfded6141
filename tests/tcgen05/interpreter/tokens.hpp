// PTX as words and marks, less comments and debugging information.
#pragma once

#include <algorithm>

#include "tcgen05/interpreter/program.hpp"

namespace interpreter {

class Tokens {
 public:
  size_t at = 0;

  explicit Tokens(std::string_view text) {
    uint32_t line = 1;
    for (size_t from = 0, to = 0; from < text.size(); from = to) {
      const auto until = [&](std::string_view end) {
        return std::min(text.find(end, from + 1), text.size());
      };
      const char first = text[from];
      to = from + 1;
      line += first == '\n';
      if (first <= ' ') continue;
      if (first == '"') to = until("\"") + 1;
      while (is_in_word(first) && to < text.size() &&
             (is_in_word(text[to]) || text.substr(to, 2) == "::"))
        to += text[to] == ':' ? 2 : 1;
      const std::string_view word = text.substr(from, to - from);
      if (word == ".section") break;
      if (text.substr(from, 2) == "//" || word == ".loc" || word == ".file")
        to = until("\n");
      else
        tokens_.push_back({word, line});
    }
  }

  [[nodiscard]] bool ended() const { return at >= tokens_.size(); }
  [[nodiscard]] uint32_t line() const { return tokens_[std::min(at, tokens_.size() - 1)].line; }
  [[nodiscard]] std::string_view peek(size_t ahead = 0) const {
    if (at + ahead >= tokens_.size()) throw Error("the PTX ends too soon");
    return tokens_[at + ahead].text;
  }

  std::string_view next() {
    const std::string_view word = peek();
    ++at;
    return word;
  }

  bool take(std::string_view word) { return peek() == word && !next().empty(); }

  void expect(std::string_view word) {
    if (!take(word)) refuse();
  }

  [[noreturn]] void refuse() const {
    throw Error("line " + std::to_string(line()) + ": cannot read " + std::string(peek()));
  }

  [[nodiscard]] bool is_number() const {
    return peek() == "-" || (peek()[0] >= '0' && peek()[0] <= '9');
  }

  // An integer, or the bits of a float in hexadecimal.
  uint64_t number() {
    if (take("-")) return -number();
    const std::string word(peek());
    const bool is_float =
        word.size() > 2 && std::string_view("fFdD").find(word[1]) != std::string::npos;
    char* end = nullptr;
    const uint64_t value =
        std::strtoull(word.c_str() + (is_float ? 2 : 0), &end, is_float ? 16 : 0);
    if (*end != 0 && *end != 'U') refuse();
    ++at;
    return value;
  }

 private:
  static bool is_in_word(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '%' ||
           c == '$';
  }

  struct Token {
    std::string_view text;
    uint32_t line;
  };
  std::vector<Token> tokens_;
};

}  // namespace interpreter
