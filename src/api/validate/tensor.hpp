// A tensor argument with its name, and the checks that any such argument can need.
#pragma once

#include <array>
#include <iosfwd>
#include <span>

#include "core/problem.hpp"
#include "rapt/rapt.h"

namespace rapt::api {

inline constexpr int32_t kMaxRank = 4;

struct Shape {
  int32_t rank = 0;
  std::array<int64_t, kMaxRank> extents{};
};

// An argument's name, such as `q` or `outs[2]`.
struct Name {
  const char* text;
  int64_t index = -1;
};

struct TypeName {
  rapt_dtype dtype;
};

std::ostream& operator<<(std::ostream& stream, const Name& name);
std::ostream& operator<<(std::ostream& stream, const TypeName& type);

class Tensor {
 public:
  // Checks that the descriptor can be read and that no offset into it overflows. `raw` must outlive
  // this. With more than kMaxRank axes, it is good only for failing a check of its rank.
  Tensor(Name name, const rapt_tensor& raw);

  explicit operator bool() const { return raw_->dtype != RAPT_ABSENT; }
  [[nodiscard]] Name name() const { return name_; }
  [[nodiscard]] rapt_dtype dtype() const { return raw_->dtype; }
  [[nodiscard]] rapt_device device() const { return raw_->device; }
  [[nodiscard]] int32_t rank() const { return raw_->ndim; }
  [[nodiscard]] int64_t extent(int32_t axis) const { return raw_->shape[axis]; }
  // For a tensor of at most kMaxRank axes.
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] bool is_shaped(const Shape& shape) const;
  // 0 along an axis of one element or none, where frameworks leave arbitrary strides.
  [[nodiscard]] int64_t stride(int32_t axis) const { return strides_[axis]; }
  [[nodiscard]] int64_t element_bytes() const { return (raw_->dtype & 0xFF) / 8; }
  [[nodiscard]] bool empty() const { return low_ == high_; }

  // Never null: kernels tell a given tensor from an absent one by its address, even if it is empty.
  [[nodiscard]] void* data() const;
  // Whether it is empty, or its address is one that elements can be read from.
  [[nodiscard]] bool has_memory() const;
  // The lowest address of any element, and the address after the highest.
  [[nodiscard]] uintptr_t low() const { return low_; }
  [[nodiscard]] uintptr_t high() const { return high_; }

  [[nodiscard]] core::Element element() const;
  // The last axis as a vector, or nothing if the tensor is absent.
  [[nodiscard]] core::Integers integers() const;

  void require_given(const char* why = "") const;
  void require_absent(const char* why) const;
  void require_memory() const;
  void require_device_of(const Tensor& other) const;
  void require_float(const char* or_else = "") const;
  void require_integer() const;
  void require_type(rapt_dtype dtype, const char* why = "") const;
  void require_type_of(const Tensor& other, const char* or_else = "") const;
  // `axes` names what is needed, such as "(B, Hq)".
  void require_rank(int32_t rank, const char* axes) const;
  void require_shape(const Shape& shape, const char* axes) const;
  // The extent of `axis`, which may not be above `limit`.
  [[nodiscard]] int32_t limited_extent(int32_t axis, const char* what,
                                       int32_t limit = INT32_MAX) const;

  // Prints "<name> has shape (...)".
  struct Described {
    const Tensor* tensor;
  };
  [[nodiscard]] Described has_shape() const { return {this}; }
  friend std::ostream& operator<<(std::ostream& stream, const Described& described);

 private:
  void measure();

  Name name_;
  const rapt_tensor* raw_;
  std::array<int64_t, kMaxRank> strides_{};
  uintptr_t low_ = 0;
  uintptr_t high_ = 0;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

}  // namespace rapt::api
