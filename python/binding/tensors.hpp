// Python objects seen as rapt_tensors.
#pragma once

#include <array>
#include <forward_list>
#include <memory_resource>
#include <optional>
#include <span>

#include "kind.hpp"

namespace rapt::python {

// What a Python list stands for in place of a tensor.
enum class Lists : uint8_t { refused, integers, floats, mask };

// The tensors of one call. Every rapt_tensor that it gives lasts as long as it does.
class Tensors {
 public:
  // `leader` decides the device, the stream and the kind of the results.
  Tensors(const char* name, nb::handle leader);

  [[nodiscard]] const Kind& kind() const { return kind_; }
  [[nodiscard]] const rapt_tensor& leader() const { return leader_tensor_; }
  [[nodiscard]] void* stream() const { return stream_.value_or(nullptr); }

  rapt_tensor read(const char* name, nb::handle object, Lists lists = Lists::refused);
  rapt_tensor read_optional(const char* name, nb::handle object, Lists lists) {
    return object.is_none() ? rapt_tensor{} : read(name, object, lists);
  }
  rapt_tensor write(const char* name, nb::handle object);

  // A compact tensor on the leader's device, with no memory yet.
  rapt_tensor describe(std::span<const int64_t> shape, rapt_dtype dtype);
  // Gives a described tensor its memory, and returns the object that owns it.
  nb::handle allocate(const char* name, rapt_tensor& tensor);

  // Ends a call that succeeded. Updates what had to be written through a copy, tells autograd of
  // the writes, and leaves the call's memory to a CUDA graph that has captured it.
  void finish() const;

 private:
  // What keeps one description valid.
  struct Hold {
    // Clearing the rest would cost as much as filling it.
    Hold() { buffer.obj = nullptr; }  // NOLINT(*-member-init)
    Hold(const Hold&) = delete;
    ~Hold() {
      if (buffer.obj != nullptr) PyBuffer_Release(&buffer);
    }

    Py_buffer buffer;
    nb::object owner;
    nb::handle original;      // what `owner` is a copy of, if that must be updated
    bool is_written = false;  // `owner` is a tensor whose version must rise
  };

  // A storage that a tensor was found to lie in.
  struct HeldStorage {
    const char* name;
    const Storages& functions;
    nb::handle tensor;
    const void* data;  // of the tensor
    nb::object object;
    uintptr_t address;
  };

  struct Seen {
    rapt_tensor tensor{};
    bool read_only = false;
    bool needs_copy = false;  // misaligned, byte-swapped or lazily negated
  };

  nb::handle as_plain_tensor(const char* name, nb::handle object, Lists lists);
  nb::handle unwrap(const char* name, nb::handle object);
  // Each fills in a fresh `seen`. Returning one would stall on the stores that had just made it.
  void see_given(Seen& seen, const char* name, nb::handle object);
  void see(Seen& seen, const char* name, nb::handle object, const Kind& kind);
  void see_numpy(Seen& seen, const char* name, nb::handle object);
  void see_exported(Seen& seen, nb::handle object, const Kind& kind);
  void see_dlpack(Seen& seen, const dlpack::Tensor& tensor);
  void hold_storage(const char* name, nb::handle object, const Storages& storages,
                    const rapt_tensor& tensor);
  rapt_tensor see_fresh(const char* name, nb::handle object);
  rapt_tensor see_copy(const char* name, nb::handle object, nb::handle original = {});
  int64_t* copy_axes(const int64_t* values, int32_t count);
  nb::handle keep(nb::object object, nb::handle original = {});

  // Enough for any attention call to need no heap.
  alignas(Hold) std::array<std::byte, 48 * sizeof(Hold)> buffer_;
  std::pmr::monotonic_buffer_resource arena_{buffer_.data(), buffer_.size()};
  std::pmr::forward_list<Hold> holds_{&arena_};
  std::pmr::forward_list<HeldStorage> storages_{&arena_};

  nb::handle leader_;
  const Kind& kind_;
  rapt_tensor leader_tensor_{};
  std::optional<void*> stream_;  // known once the leader is known to be on a GPU
};

}  // namespace rapt::python
