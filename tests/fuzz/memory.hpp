// The memory behind a call's descriptors. Each piece is a heap block of exactly the size that its
// descriptor claims, so that AddressSanitizer sees the first byte outside it.
#pragma once

#include <deque>
#include <vector>

#include "choices.hpp"
#include "rapt/onnx.h"

namespace rapt::fuzz {

using Numbers = std::vector<int64_t>;

// Ends the process, so that the fuzzer keeps the input.
void require(bool holds, const char* promise);

class Memory {
 public:
  explicit Memory(Choices& choices) : choices_(choices), tame_(!choices.one_in(8)) {}

  // One that is too large to own has NULL data, as do the outputs of a call too long to run.
  rapt_tensor input(rapt_dtype dtype, const Numbers& shape);
  rapt_tensor output(rapt_dtype dtype, const Numbers& shape);
  // An input that an output may be laid over exactly, to update it in place.
  rapt_tensor past(rapt_dtype dtype, const Numbers& shape);
  // Of int32 or int64. `values` repeat if they run out.
  rapt_tensor integers(const Numbers& shape, const Numbers& values);
  // Makes an input's axis of one element long, with a stride of 0.
  void stretch(rapt_tensor& tensor, int32_t axis, int64_t extent);
  // Rarely, a place inside a tensor's block.
  void* place(size_t bytes);
  // Zeroed, and never checked.
  void* plain(size_t bytes);

  // Whether inputs hold only finite values, from -1 to 1.
  [[nodiscard]] bool tame() const { return tame_; }

  void require_unchanged() const;
  // That no output shares a byte with itself or another tensor, and no other byte has changed.
  void require_only_outputs_written();
  void require_finite(const rapt_tensor& output) const;

 private:
  enum class Use : uint8_t { values, past, integers, output };
  struct Block {
    std::vector<char> bytes;
    std::vector<char> before;
    std::vector<bool> written;
  };
  struct Placed {
    rapt_tensor tensor;
    Block* block;
    Use use;
  };

  rapt_tensor make(rapt_dtype dtype, Numbers shape, Use use);
  Numbers choose_strides(const Numbers& shape, Use use);
  void give_memory(rapt_tensor& tensor, const Numbers& strides, Use use);
  [[nodiscard]] bool updated_in_place(const Placed& input) const;
  Block* reusable_block(size_t bytes);
  const int64_t* keep(const Numbers& numbers);

  Choices& choices_;
  bool tame_;
  bool too_long_ = false;
  std::deque<Block> blocks_;
  std::deque<std::vector<char>> plain_;
  std::vector<Placed> placed_;
};

}  // namespace rapt::fuzz
