// The arithmetic of an mma, and the other work that has many independent items.
#pragma once

#include "tcgen05/model/hazards.hpp"

namespace tcgen05_model {

inline constexpr uint32_t kRun = 16;  // columns in one item

// So that a GPU moves 16 bytes at once. The host needs -fno-strict-aliasing for it.
template <class Word, uint32_t Count>
struct alignas(16) Words {
  Word of[Count];

  static MODEL_INLINE Words& at(void* address) { return *static_cast<Words*>(address); }
};
using Chunk = Words<uint32_t, 4>;

template <Format Type>
MODEL_INLINE void unpack_as(const Chunk& chunk, uint32_t first_bit, float* to, uint32_t stride) {
  constexpr uint32_t kBits = Type <= Format::bfloat16 ? 16 : 8;
  for (uint32_t i = 0; i < 128 / kBits; ++i)
    to[i * stride] =
        value_of(Type, field(chunk.of[i * kBits / 32], (i * kBits + first_bit) % 32, kBits));
}

MODEL_INLINE void unpack_chunk(Model& model, const Operand& operand, bool is_a, uint32_t index) {
  const Facts& facts = model.settings.facts;
  const Element first = first_of_chunk(operand, index);
  const Chunk chunk = operand.in_tmem
                          ? Chunk::at(&model.tmem[first.row][operand.start + index % 2 * 4])
                          : Chunk::at(model.shared + address_of(facts, operand, first));
  const uint32_t bit = operand.in_tmem ? facts.first_element_bit : 0;
  float* to =
      is_a ? model.a + first.row * kStepBytes + first.k : model.b + first.k * kMostN + first.row;
  const uint32_t stride = is_a != operand.mn_major ? 1 : is_a ? kStepBytes : kMostN;
  switch (operand.format) {
    case Format::float16: return unpack_as<Format::float16>(chunk, bit, to, stride);
    case Format::bfloat16: return unpack_as<Format::bfloat16>(chunk, bit, to, stride);
    case Format::e4m3: return unpack_as<Format::e4m3>(chunk, bit, to, stride);
    case Format::e5m2: return unpack_as<Format::e5m2>(chunk, bit, to, stride);
  }
}

MODEL_INLINE double scale_of(Model& model, const Operand& operand, uint32_t row) {
  const Facts& facts = model.settings.facts;
  const ScalePlace place = scale_place(facts, row);
  const uint32_t column = (operand.scale_column + place.column) % kColumns;
  const uint32_t first = model.tmem[place.lane][column];
  uint32_t differences = 0;
  for (uint32_t quarter = 1; quarter < 4; ++quarter)
    differences |= first ^ model.tmem[32 * quarter + place.lane][column];
  if (field(differences, 8 * operand.scale_byte, 8) != 0)
    fail(model, "a scale is not the same in all four groups of 32 lanes, in column", column);
  const uint64_t byte = field(first, 8 * operand.scale_byte, 8);
  return same_bits<double>(byte == 0xFF ? ~uint64_t{0} : (byte + 1023 - facts.scale_bias) << 52);
}

// The chunks of A, those of B, and then any scales.
MODEL_INLINE void unpack(Model& model, const Product& product, uint32_t item) {
  const uint32_t of_a = product.a.chunks(), chunks = of_a + product.b.chunks();
  if (item < chunks) {
    const bool is_a = item < of_a;
    return unpack_chunk(model, is_a ? product.a : product.b, is_a, is_a ? item : item - of_a);
  }
  item -= chunks;
  const bool is_a = item < kLanes;
  model.scales[item] = scale_of(model, is_a ? product.a : product.b, is_a ? item : item - kLanes);
}

// A step's products are summed in float32, and join the accumulator rounded toward zero.
MODEL_INLINE void multiply(Model& model, const Product& product, uint32_t item) {
  const uint32_t runs = product.b.rows / kRun, row = item / runs, first = item % runs * kRun;
  const uint32_t depth = product.a.depth();
  using Run = Words<float, kRun>;
  Run& result = Run::at(&model.tmem[row][product.column + first]);
  const Run before = product.adds ? result : Run{};
  Run sums{};
  for (uint32_t from = 0; from < depth; from += 8) {
    const auto a = Words<float, 8>::at(model.a + row * kStepBytes + from);
    for (uint32_t k = 0; k < 8; ++k) {
      const Run b = Run::at(model.b + (from + k) * kMostN + first);
      for (uint32_t n = 0; n < kRun; ++n) sums.of[n] += a.of[k] * b.of[n];
    }
  }
  const bool scaled = product.kind == Kind::mxf8f6f4;
  double scales[kRun];
  for (uint32_t n = 0; n < kRun; ++n)
    scales[n] = scaled ? model.scales[row] * model.scales[kLanes + first + n] : 1;
  for (uint32_t n = 0; n < kRun; ++n) {
    const auto exact = same_bits<uint64_t>(before.of[n] + sums.of[n] * scales[n]);
    sums.of[n] = static_cast<float>(same_bits<double>(exact >> 29 << 29));
  }
  result = sums;
}

MODEL_INLINE void land_st(Model& model, const Job& job, uint32_t item) {
  const uint32_t lane = 32 * job.quarter + item % 32, from = item / 32 * kRun;
  uint32_t words[kRun];
  for (uint32_t i = 0; i < kRun; ++i) words[i] = model.staged[lane][job.first + from + i];
  for (uint32_t i = 0; i < kRun; ++i)
    if (from + i < job.count) model.tmem[lane][job.first + from + i] = words[i];
}

MODEL_INLINE void poison(Model& model, uint32_t column) {
  for (auto& lane : model.tmem) lane[column] = kPoison;
  for (uint32_t quarter = 0; quarter < 4; ++quarter)
    model.access_counts[kSharedCells + quarter * kColumns + column] = 0;
}

// Of a whole step, or of a cp's rows, which each quarter of the lanes gets.
MODEL_INLINE uint32_t address_of_chunk(const Model& model, const Job& job, uint32_t item) {
  const Operand& operand = *job.operand;
  return address_of(
      model.settings.facts, operand,
      job.count == kStepBytes ? first_of_chunk(operand, item) : Element{item % 32, 0});
}

MODEL_CALL void run_item(Model& model, const Job& job, uint32_t item) {
  switch (job.type) {
    case Job::Type::check_range: return check_range(model, job.first, job.count, item, job.access);
    case Job::Type::check_operand:
      return check_cell(model, address_of_chunk(model, job, item) / kChunk, job.access);
    case Job::Type::check_columns: {
      const uint32_t quarter = job.quarter + item / job.count,
                     column = job.first + item % job.count;
      return check_cell(model, kSharedCells + quarter * kColumns + column, job.access);
    }
    case Job::Type::unpack: return unpack(model, *job.product, item);
    case Job::Type::multiply: return multiply(model, *job.product, item);
    case Job::Type::copy_scales:
      Chunk::at(&model.tmem[item][job.first]) =
          Chunk::at(model.shared + address_of_chunk(model, job, item));
      return;
    case Job::Type::land_st: return land_st(model, job, item);
    case Job::Type::poison: return poison(model, job.first + item);
  }
}

#ifndef __CUDACC__
inline void share(Model& model, const Job& job) {
  for (uint32_t item = 0; item < job.items && !model.failed(); ++item) run_item(model, job, item);
}
#endif

}  // namespace tcgen05_model
