// The fuzzer's bytes as a series of decisions. Zeros give a plain call. Past the end, decisions
// follow from the first two bytes, so that a short input makes as varied a call as a long one.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <random>
#include <span>

namespace rapt::fuzz {

// Wraps round, since a vast call's extents are arbitrary.
inline int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}

inline int64_t plus(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

class Choices {
 public:
  enum class Temper : uint8_t {
    lawful,
    hostile,  // any decision may break the contract
    vast,     // extents agree with each other, but may be of any size
  };

  explicit Choices(std::span<const uint8_t> bytes)
      : bytes_(bytes),
        noise_(bytes.size() >= 2 ? bytes[0] * 256U + bytes[1] : 0),
        temper_(one_of({Temper::lawful, Temper::hostile, Temper::vast})) {}

  [[nodiscard]] Temper temper() const { return temper_; }
  // Whether the call is known to be within the contract, and so must succeed.
  [[nodiscard]] bool legal() const { return legal_; }
  void doubt() { legal_ = false; }
  // The product of the extents so far, which bounds the call's arithmetic.
  [[nodiscard]] double work() const { return work_; }

  uint8_t byte() {
    const auto noise = static_cast<uint8_t>(noise_() >> 16);
    return used_ < bytes_.size() ? bytes_[used_++] : noise;
  }
  bool one_in(int count) { return byte() % count == count - 1; }
  int64_t up_to(int64_t most) {
    const int64_t value = most < 256 ? byte() : byte() * 257 ^ byte();
    return most > 0 && most < value ? value % (most + 1) : most > 0 ? value : 0;
  }
  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[byte() % values.size()];
  }

  bool breaks_contract() {
    if (temper_ != Temper::hostile || !one_in(64)) return false;
    doubt();
    return true;
  }

  // Near a power of two, of either sign.
  int64_t edge() {
    const int bits = one_in(2) ? byte() % 64 : one_of({0, 10, 31, 32, 40, 56, 60, 61, 62, 63});
    const int64_t value = plus(static_cast<int64_t>(uint64_t{1} << bits), one_of({0, -1, 1, -2}));
    return one_in(4) ? times(value, -1) : value;
  }
  int64_t integer(int64_t lawful) {
    return !breaks_contract() ? lawful : one_in(2) ? plus(lawful, one_of({1, -1})) : edge();
  }
  int32_t small_integer(int64_t lawful) { return static_cast<int32_t>(integer(lawful)); }
  // 0 or more: usually up to `most`, and now and then as large as can be.
  int64_t count(int64_t most) { return one_in(8) ? edge() & INT64_MAX : up_to(most); }

  double real(double lawful) {
    using Limits = std::numeric_limits<double>;
    if (!breaks_contract()) return lawful;
    return one_of({-1.0, Limits::infinity(), Limits::quiet_NaN(), Limits::max(), 1e39, -3.4e38});
  }

  // Mostly tiny, so that calls are quick.
  int64_t extent(int64_t most, int64_t least = 0) {
    int64_t value = one_in(3) ? up_to(most) : one_of({1, 2, 3, 1, 2, 4, 1, 2, 3, 2, 1, 0});
    if (value < least) value = least;
    if (temper_ == Temper::vast && one_in(3)) {
      doubt();
      value = one_in(4) ? 0 : edge();
    }
    work_ *= static_cast<double>(value > 1 ? value : 1);
    return value;
  }

 private:
  std::span<const uint8_t> bytes_;
  std::minstd_rand noise_;
  size_t used_ = 2;
  Temper temper_;
  bool legal_ = true;
  double work_ = 1;
};

}  // namespace rapt::fuzz
