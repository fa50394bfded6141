// GPU memory. Freed blocks are kept, since allocating and freeing would make every run wait.
#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <unordered_map>

#include "onnxruntime/gpu/device.hpp"
#include "onnxruntime/gpu/runtime.hpp"

namespace rapt::ort::gpu {
namespace {

constexpr size_t kSmallestBlock = 512;

// Four sizes to each doubling, so that a tensor that grows by a token mostly fits its last block.
size_t block_bytes(size_t bytes) {
  const size_t step = std::max(std::bit_floor(bytes) / 4, kSmallestBlock);
  return std::max(bytes, (bytes + step - 1) / step * step);
}

class Allocator : public OrtAllocator {
 public:
  explicit Allocator(const OrtMemoryInfo* memory)
      : OrtAllocator{}, memory_(memory), device_(get<int>(api().MemoryInfoGetId, memory)) {
    version = kApiVersion;
    Info = [](const OrtAllocator* self) { return static_cast<const Allocator*>(self)->memory_; };
    // ONNX Runtime's allocators report failure by throwing, and it does not look for a null.
    Alloc = [](OrtAllocator* self, size_t bytes) {
      return bytes == 0 ? nullptr : static_cast<Allocator*>(self)->take(block_bytes(bytes));
    };
    Reserve = Alloc;
    Free = [](OrtAllocator* self, void* block) { static_cast<Allocator*>(self)->give_back(block); };
  }
  ~Allocator() { release_spares(); }
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

 private:
  void* take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    void* block = nullptr;
    if (const auto spare = spares_.find(bytes); spare != spares_.end()) {
      block = spare->second;
      spares_.erase(spare);
      spare_bytes_ -= bytes;
    } else {
      block = fresh_block(bytes);
    }
    lent_.emplace(block, bytes);
    lent_bytes_ += bytes;
    most_lent_bytes_ = std::max(most_lent_bytes_, lent_bytes_);
    return block;
  }

  void* fresh_block(size_t bytes) {
    // Spares beyond this are of sizes that the model has grown out of.
    if (spare_bytes_ > 2 * most_lent_bytes_) release_spares();
    if (void* block = allocate(device_, bytes)) return block;
    release_spares();
    if (void* block = allocate(device_, bytes)) return block;
    throw std::runtime_error("cuda:" + std::to_string(device_) + " has no room for " +
                             std::to_string(bytes) + " more bytes");
  }

  void give_back(void* block) {
    const std::lock_guard lock(mutex_);
    const auto loan = lent_.extract(block);
    if (loan.empty()) return;
    spares_.emplace(loan.mapped(), block);
    lent_bytes_ -= loan.mapped();
    spare_bytes_ += loan.mapped();
  }

  void release_spares() {
    for (const auto& [bytes, block] : spares_) release(device_, block);
    spares_.clear();
    spare_bytes_ = 0;
  }

  const OrtMemoryInfo* memory_;
  int device_;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> lent_;
  std::multimap<size_t, void*> spares_;
  size_t lent_bytes_ = 0;
  size_t most_lent_bytes_ = 0;
  size_t spare_bytes_ = 0;
};

}  // namespace

OrtAllocator* make_allocator(const OrtMemoryInfo* memory) { return new Allocator(memory); }

void release_allocator(OrtAllocator* allocator) { delete static_cast<Allocator*>(allocator); }

}  // namespace rapt::ort::gpu
