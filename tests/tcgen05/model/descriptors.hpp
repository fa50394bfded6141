// How the model reads the raw bits of tcgen05's operands.
#pragma once

#include "tcgen05/model/formats.hpp"

namespace tcgen05_model {

inline constexpr uint32_t kLanes = 128, kColumns = 512, kStepBytes = 32, kMostN = 256;
inline constexpr uint32_t kChunk = 16;  // bytes that no swizzle splits

// What the model takes from NVIDIA's documents. It is data, so that tests can plant misreadings.
struct Facts {
  uint32_t lbo_bit = 16, sbo_bit = 32;
  uint32_t swizzle_128 = 2, swizzle_64 = 4, swizzle_32 = 6;
  uint32_t swizzle_from_bit = 7, core_rows = 8;
  uint32_t a_type_bit = 7, b_type_bit = 10, a_major_bit = 15, b_major_bit = 16;
  uint32_t a_scale_byte_bit = 29, b_scale_byte_bit = 4;
  uint32_t bfloat16 = 1, e5m2 = 1;
  uint32_t first_element_bit = 0;  // of A in a column of tensor memory
  uint32_t scale_bias = 127, scale_lane_bit = 0, scale_column_bit = 5;
  uint32_t adds_if = 1;
};

enum class Kind : uint8_t { f16, f8f6f4, mxf8f6f4 };

// One step of A or B: `rows` rows of 32 bytes along K. B's rows are its N.
struct Operand {
  uint32_t start;  // in shared memory, or a column of tensor memory
  uint32_t lbo, sbo;
  uint32_t width;  // of the swizzle in bytes; 16 for none
  uint32_t rows;
  Format format;
  bool mn_major, in_tmem;
  uint8_t scale_byte;
  uint32_t scale_column;

  [[nodiscard]] MODEL_INLINE uint32_t element_bits() const {
    return format <= Format::bfloat16 ? 1 : 0;  // log2 of the bytes
  }
  [[nodiscard]] MODEL_INLINE uint32_t depth() const { return kStepBytes >> element_bits(); }
  [[nodiscard]] MODEL_INLINE uint32_t chunks() const { return rows * kStepBytes / kChunk; }
};

struct Element {
  uint32_t row, k;
};

MODEL_INLINE Element first_of_chunk(const Operand& operand, uint32_t chunk) {
  const uint32_t elements = kChunk >> operand.element_bits();
  if (!operand.mn_major) return {chunk / 2, chunk % 2 * elements};
  return {chunk / operand.depth() * elements, chunk % operand.depth()};
}

MODEL_INLINE uint32_t swizzled(uint32_t address, uint32_t width, uint32_t from_bit) {
  return address ^ (address >> from_bit & (width / kChunk - 1)) * kChunk;
}

MODEL_INLINE uint32_t address_of(const Facts& facts, const Operand& operand, Element element) {
  const uint32_t byte = (operand.mn_major ? element.row : element.k) << operand.element_bits();
  const uint32_t line = operand.mn_major ? element.k : element.row, width = operand.width;
  const uint32_t plain = operand.start + byte % width + byte / width * operand.lbo +
                         line % facts.core_rows * width + line / facts.core_rows * operand.sbo;
  return swizzled(plain, width, facts.swizzle_from_bit);
}

// The readers return what they do not know, or null. This one needs the operand's shape and format.
MODEL_CALL const char* read_shared_descriptor(const Facts& facts, uint64_t bits, Operand& operand) {
  if ((bits & 0x1FFFC000C000C000) != uint64_t{1} << 46)
    return "a shared-memory descriptor needs version 1, no base offset, and no reserved bit";
  operand.start = field(bits, 0, 14) * kChunk;
  operand.lbo = field(bits, facts.lbo_bit, 14) * kChunk;
  operand.sbo = field(bits, facts.sbo_bit, 14) * kChunk;
  const uint32_t mode = field(bits, 61, 3);
  const uint32_t width = operand.width = mode == facts.swizzle_128  ? 128
                                         : mode == facts.swizzle_64 ? 64
                                         : mode == facts.swizzle_32 ? 32
                                                                    : kChunk;
  if (width == kChunk) {
    if (mode != 0) return "unknown swizzle in a shared-memory descriptor";
    return operand.mn_major ? "an MN-major operand with no swizzle is not modelled" : nullptr;
  }
  const uint32_t period = 8 * width;
  const uint32_t span = operand.mn_major ? operand.rows << operand.element_bits() : kStepBytes;
  const bool fits = span <= width ? operand.start % period + span <= width
                                  : (operand.start | operand.lbo) % period == 0;
  return fits && operand.sbo % period == 0 ? nullptr : "an operand is not aligned to its swizzle";
}

// D (+)= A B, for one step.
struct Product {
  Operand a, b;
  uint32_t column;  // of D
  Kind kind;
  bool adds;
};

MODEL_CALL const char* read_instruction_descriptor(const Facts& facts, uint32_t bits,
                                                   Product& product) {
  const bool scaled = product.kind == Kind::mxf8f6f4;
  if (scaled ? (bits & 0x8080604F) != 1U << 23 : (bits & 0xE080607F) != 1U << 4)
    return "an instruction descriptor needs float32 sums or E8M0 scales, and no other option";
  const auto read = [&](Operand& operand, uint32_t type_bit, uint32_t major_bit,
                        uint32_t byte_bit) {
    const uint32_t type = field(bits, type_bit, 3);
    if (product.kind == Kind::f16)
      operand.format = type == facts.bfloat16 ? Format::bfloat16 : Format::float16;
    else
      operand.format = type == facts.e5m2 ? Format::e5m2 : Format::e4m3;
    operand.mn_major = field(bits, major_bit, 1) != 0;
    operand.scale_byte = scaled ? field(bits, byte_bit, 2) : 0;
    return type <= 1;
  };
  Operand &a = product.a, &b = product.b;
  if (!read(a, facts.a_type_bit, facts.a_major_bit, facts.a_scale_byte_bit) ||
      !read(b, facts.b_type_bit, facts.b_major_bit, facts.b_scale_byte_bit) ||
      (product.kind == Kind::f16 && a.format != b.format))
    return "unknown types in an instruction descriptor";
  a.rows = 16 * field(bits, 24, 5);
  b.rows = 8 * field(bits, 17, 6);
  if (a.rows != kLanes || b.rows == 0 || b.rows > kMostN || b.rows % 16 != 0)
    return "an instruction descriptor needs M = 128, and N from 16 to 256 in sixteens";
  return a.in_tmem && a.mn_major ? "A in tensor memory cannot be MN-major" : nullptr;
}

// Where a row's scale lies, from the first lane of any 32 and the operand's scale column.
struct ScalePlace {
  uint32_t lane, column;
};

MODEL_INLINE ScalePlace scale_place(const Facts& facts, uint32_t row) {
  return {field(row, facts.scale_lane_bit, 5), (row >> facts.scale_column_bit & 3) + row / 128 * 4};
}

}  // namespace tcgen05_model
