// CuTe, on the host, against the kernel's encoders and against the model's reading.
#include <gtest/gtest.h>

#include <cstdint>

namespace {

alignas(1024) char shared_memory[64 * 1024];

// CuTe then takes this for the GPU's conversion.
#define CUTE_CVTA_GENERIC_TO_SHARED_ACTIVATED 1
size_t __cvta_generic_to_shared(const void* pointer) {  // NOLINT(bugprone-reserved-identifier)
  return static_cast<const char*>(pointer) - shared_memory;
}

}  // namespace

#include <cute/tensor.hpp>
// It needs the one above first.
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "cuda/ptx/tcgen05_descriptors.hpp"
#include "tcgen05/model/descriptors.hpp"

namespace {

namespace model = tcgen05_model;
namespace ours = rapt::cuda::ptx::tcgen05;
namespace umma = cute::UMMA;
using cute::Int;
using ours::SharedDescriptor;
using rapt::core::Element;
using umma::Major;

constexpr model::Facts kFacts;
constexpr uint32_t kStart = 5 * 1024;
constexpr uint64_t kLbo = 0x3FFF0000;

// The descriptor of each step of a tile, which is boxes of 128 tokens as TMA loads them. The model
// must find each element of the step where CuTe has it.
template <class Value, Major Order, int Rows, int Depth, class Atom>
std::vector<uint64_t> steps_of_tile(Atom atom) {
  constexpr int kStep = model::kStepBytes / sizeof(Value);
  using Boxes =
      std::conditional_t<Order == Major::K, cute::Step<Int<1>, Int<2>>, cute::Step<Int<2>, Int<1>>>;
  const auto tile =
      cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<Value*>(shared_memory + kStart)),
                        cute::tile_to_shape(atom, cute::Shape<Int<Rows>, Int<Depth>>{}, Boxes{}));
  std::vector<uint64_t> descriptors;
  for (int index = 0; index < Depth / kStep; ++index) {
    const auto step =
        cute::local_tile(tile, cute::Shape<Int<Rows>, Int<kStep>>{}, cute::make_coord(0, index));
    descriptors.push_back(umma::make_umma_desc<Order>(step));
    model::Operand operand{};
    operand.rows = Rows;
    operand.format = sizeof(Value) == 2 ? model::Format::float16 : model::Format::e4m3;
    operand.mn_major = Order == Major::MN;
    EXPECT_STREQ(read_shared_descriptor(kFacts, descriptors.back(), operand), nullptr);
    int misplaced = 0;
    for (uint32_t row = 0; row < Rows; ++row)
      for (uint32_t k = 0; k < kStep; ++k)
        misplaced +=
            address_of(kFacts, operand, {row, k}) != __cvta_generic_to_shared(&step(row, k));
    EXPECT_EQ(misplaced, 0) << "in step " << index;
  }
  return descriptors;
}

void expect_k_major(const std::vector<uint64_t>& steps, uint32_t span) {
  for (uint32_t i = 0, byte = 0; i < steps.size(); ++i, byte += ours::kStepBytes)
    EXPECT_EQ(SharedDescriptor::k_major(kStart, span).at(byte / span * 128 * span + byte % span),
              steps[i])
        << "step " << i;
}

void expect_mn_major(const std::vector<uint64_t>& steps, uint32_t span, uint32_t box_bytes) {
  for (uint32_t i = 0; i < steps.size(); ++i)
    EXPECT_EQ(SharedDescriptor::mn_major(kStart, span, box_bytes).at(i * 128 / steps.size() * span),
              steps[i])
        << "step " << i;
}

TEST(SharedDescriptors, OfQAndK) {
  expect_k_major(steps_of_tile<uint16_t, Major::K, 128, 192>(umma::Layout_K_SW128_Atom<uint16_t>{}),
                 128);
  expect_k_major(steps_of_tile<uint8_t, Major::K, 128, 192>(umma::Layout_K_SW64_Atom<uint8_t>{}),
                 64);
  expect_k_major(steps_of_tile<uint8_t, Major::K, 128, 64>(umma::Layout_K_SW32_Atom<uint8_t>{}),
                 32);
}

TEST(SharedDescriptors, OfV) {
  expect_mn_major(
      steps_of_tile<uint16_t, Major::MN, 128, 128>(umma::Layout_MN_SW128_Atom<uint16_t>{}), 128,
      128 * 128);
  expect_mn_major(
      steps_of_tile<uint8_t, Major::MN, 128, 128>(umma::Layout_MN_SW128_Atom<uint8_t>{}), 128, 0);
}

// A cp reads 16 bytes of each row, so it has no use for LBO.
TEST(SharedDescriptors, WithNoSwizzle) {
  const auto steps = steps_of_tile<uint8_t, Major::K, 32, 32>(umma::Layout_K_INTER_Atom<uint8_t>{});
  EXPECT_EQ(SharedDescriptor::scale_tile(kStart).at(0) & ~kLbo, steps[0] & ~kLbo);
}

template <class Value>
constexpr std::pair kNamesOf{Element::f16, model::Format::float16};
template <>
constexpr std::pair kNamesOf<cute::bfloat16_t>{Element::bf16, model::Format::bfloat16};
template <>
constexpr std::pair kNamesOf<cute::float_e4m3_t>{Element::e4m3, model::Format::e4m3};
template <>
constexpr std::pair kNamesOf<cute::float_e5m2_t>{Element::e5m2, model::Format::e5m2};

template <class A, class B, int N, Major BOrder>
void expect_instruction() {
  const uint32_t encoded =
      ours::instruction_descriptor(kNamesOf<A>.first, kNamesOf<B>.first,
                                   BOrder == Major::K ? ours::Major::k : ours::Major::mn, N);
  const auto read = [](model::Kind kind, uint32_t bits) {
    model::Product product{};
    product.kind = kind;
    EXPECT_STREQ(read_instruction_descriptor(kFacts, bits, product), nullptr);
    const auto &a = product.a, &b = product.b;
    EXPECT_TRUE(a.format == kNamesOf<A>.second && a.rows == 128 && !a.mn_major &&
                b.format == kNamesOf<B>.second && b.rows == N &&
                b.mn_major == (BOrder == Major::MN))
        << std::hex << bits;
    return std::pair<uint32_t, uint32_t>(a.scale_byte, b.scale_byte);
  };
  const uint32_t plain = umma::make_instr_desc<A, B, float, 128, N, Major::K, BOrder>().desc_;
  read(sizeof(A) == 2 ? model::Kind::f16 : model::Kind::f8f6f4, plain);
  if constexpr (sizeof(A) == 2) {
    EXPECT_EQ(encoded, plain);
  } else {
    const auto scaled = [](uint32_t a_byte, uint32_t b_byte) -> uint32_t {
      return umma::make_runtime_instr_desc_block_scaled<A, B, float, cute::float_ue8m0_t, 128, N,
                                                        Major::K, BOrder>(a_byte << 30,
                                                                          b_byte << 30) >>
             32;
    };
    for (uint32_t byte = 0; byte < 4; ++byte) {
      EXPECT_EQ(ours::with_scale_byte(encoded, byte), scaled(byte, byte));
      EXPECT_EQ(read(model::Kind::mxf8f6f4, scaled(byte, 3 - byte)), std::pair(byte, 3 - byte));
    }
  }
}

template <class A, class B>
void expect_instructions() {
  expect_instruction<A, B, 128, Major::K>();
  expect_instruction<A, B, 128, Major::MN>();
  expect_instruction<A, B, 64, Major::MN>();
}

TEST(InstructionDescriptors, OfEachType) {
  using cute::bfloat16_t, cute::float_e4m3_t, cute::float_e5m2_t, cute::half_t;
  expect_instructions<half_t, half_t>();
  expect_instructions<bfloat16_t, bfloat16_t>();
  expect_instructions<float_e4m3_t, float_e4m3_t>();
  expect_instructions<float_e4m3_t, float_e5m2_t>();
  expect_instructions<float_e5m2_t, float_e4m3_t>();
}

TEST(BlockScales, InSharedMemory) {
  const cutlass::detail::Sm1xxBlockScaledBasicChunk<32>::SfAtom tile;
  static_assert(cute::cosize(tile) == ours::kScaleTileBytes);
  for (int row = 0; row < 128; ++row)
    for (int step = 0; step < ours::kScaleTileSteps; ++step)
      ASSERT_EQ(ours::scale_word_offset(row) + step, tile(row, 32 * step));
}

// CuTe's offsets there count bytes, and each lane has 65536 columns.
TEST(BlockScales, InTensorMemory) {
  using cute::make_shape;
  using Fragment = umma::tmem_sf_frg<uint8_t, 32, 1, true>;
  const auto layout =
      Fragment::make(
          make_shape(make_shape(Int<128>{}, make_shape(Int<32>{}, Int<1>{})), Int<1>{}, Int<4>{}))
          .layout();
  for (uint32_t row = 0; row < 128; ++row)
    for (uint32_t quarter = 0; quarter < 4; ++quarter)
      for (uint32_t step = 0; step < 4; ++step) {
        const model::ScalePlace place = scale_place(kFacts, row);
        ASSERT_EQ(4 * ours::tensor_address(32 * quarter + place.lane, place.column) + step,
                  layout(cute::make_coord(cute::make_coord(row, quarter), 0), 0, step));
      }
}

}  // namespace
