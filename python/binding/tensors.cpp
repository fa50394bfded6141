#include "tensors.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "exiting.hpp"
#include "shortcut.hpp"

namespace rapt::python {
namespace {

constexpr rapt_dtype kByteSwapped = -1;  // from numpy_type_code
constexpr int32_t kOtherDevice = -1;

// Faulting in a large result's pages one by one can take as long as computing it. NumPy asks too.
void ask_for_huge_pages(const rapt_tensor& fresh) {
  constexpr size_t kHugePage = size_t{2} << 20;
  size_t bytes = (fresh.dtype & 0xFF) / 8;
  for (int32_t axis = 0; axis < fresh.ndim; ++axis) bytes *= fresh.shape[axis];
  void* first = fresh.data;
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, first, bytes) != nullptr)
    madvise(first, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

int32_t device_kind(dlpack::Device device) {
  switch (device.device_type) {
    case dlpack::kCpu:
    case dlpack::kPinnedHost: return RAPT_CPU;
    case dlpack::kCuda:
    case dlpack::kCudaManaged: return RAPT_CUDA;
    default: return kOtherDevice;
  }
}

bool misaligned(const void* data, int64_t element_bytes) {
  return element_bytes > 1 && (reinterpret_cast<uintptr_t>(data) & (element_bytes - 1)) != 0;
}

// From the first element to the end of the last. 0 for an empty tensor, or one that will be
// refused.
size_t bytes_spanned(const rapt_tensor& tensor) {
  if (tensor.ndim > kMaxRank) return 0;
  size_t last = 0;
  size_t compact_stride = 1;
  for (int32_t axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 0) return 0;
    last +=
        (tensor.shape[axis] - 1) *
        (tensor.strides != nullptr ? static_cast<size_t>(tensor.strides[axis]) : compact_stride);
    compact_stride *= tensor.shape[axis];
  }
  return (last + 1) * ((tensor.dtype & 0xFF) / 8);
}

const Kind& tensor_kind(const char* name, nb::handle object) {
  const Kind& kind = kind_of(object);
  if (!kind.is_tensor())
    raise(PyExc_TypeError,
          "%s is a %U; it needs a NumPy array, a PyTorch tensor or another object with __dlpack__",
          name, nb::type_name(object.type()).ptr());
  return kind;
}

// Calls mostly repeat a few dtype objects, and comparing addresses is much cheaper than hashing.
rapt_dtype numpy_type_code(const nb::object& dtype) {
  // Guarded by the GIL. It keeps each dtype alive, so that no other can take its address.
  static std::array<std::pair<nb::handle, rapt_dtype>, 8> recent;
  static size_t oldest = 0;
  for (const auto& [known, code] : recent) {
    if (known.is(dtype)) return code;
  }
  const auto code = nb::cast<rapt_dtype>(helpers.numpy_type_code(dtype));
  std::exchange(recent[oldest++ % recent.size()], {dtype.inc_ref(), code}).first.dec_ref();
  return code;
}

}  // namespace

Tensors::Tensors(const char* name, nb::handle leader)
    : leader_(unwrap(name, leader)), kind_(kind_of(leader_)) {
  if (kind_.exchange == nullptr && !kind_.is_numpy) {
    const nb::object stream = kind_.framework.attr("stream")(leader_);
    if (!stream.is_none()) stream_ = PyLong_AsVoidPtr(stream.ptr());
  }
  leader_tensor_ = read(name, leader_);
  if (kind_.exchange != nullptr && leader_tensor_.device.kind == RAPT_CUDA) {
    const int32_t index = leader_tensor_.device.index;
    if (kind_.exchange->current_stream(dlpack::kCuda, index, &stream_.emplace()) != 0)
      throw nb::python_error();
  }
}

nb::handle Tensors::as_plain_tensor(const char* name, nb::handle object, Lists lists) {
  if (lists != Lists::refused && !kind_of(object).is_tensor()) {
    const char* meaning = lists == Lists::integers               ? "integers"
                          : lists == Lists::floats               ? "floats"
                          : leader_tensor_.dtype == RAPT_FLOAT64 ? "float64 mask"
                                                                 : "mask";
    object = keep(helpers.from_list(name, object, meaning, stream_ ? leader_ : nb::none()));
  }
  return unwrap(name, object);
}

rapt_tensor Tensors::read(const char* name, nb::handle object, Lists lists) {
  if (&kind_of(object) != &kind_) object = as_plain_tensor(name, object, lists);
  Seen seen;
  see_given(seen, name, object);
  return seen.needs_copy ? see_copy(name, object) : seen.tensor;
}

rapt_tensor Tensors::write(const char* name, nb::handle object) {
  const Kind& kind = tensor_kind(name, object);
  if (kind.autograd != nullptr) {
    keep(nb::borrow(object));
    holds_.front().is_written = true;
  }
  object = unwrap(name, object);
  Seen seen;
  see_given(seen, name, object);
  if (seen.read_only || !kind.is_mutable)
    raise(PyExc_ValueError, "%s is read-only; it needs to be writable", name);
  return seen.needs_copy ? see_copy(name, object, object) : seen.tensor;
}

rapt_tensor Tensors::describe(std::span<const int64_t> shape, rapt_dtype dtype) {
  const auto rank = static_cast<int32_t>(shape.size());
  return {nullptr, dtype, rank, copy_axes(shape.data(), rank), nullptr, leader_tensor_.device};
}

nb::handle Tensors::allocate(const char* name, rapt_tensor& tensor) {
  nb::object fresh = allocate_by_shortcut(kind_, tensor);
  // What a shortcut gives is compact, so its address is all that is unknown.
  const bool is_as_described = fresh.is_valid() && kind_.storages != nullptr;
  if (!fresh.is_valid()) {
    const nb::tuple arguments =
        nb::make_tuple(leader_, as_tuple(tensor.shape, tensor.ndim), tensor.dtype);
    // An allocator may give up the GIL for long.
    fresh = nb::steal(or_sleep_through_exit(
        [&] { return PyObject_CallObject(kind_.empty.ptr(), arguments.ptr()); }));
    if (!fresh.is_valid()) nb::raise_python_error();
  }
  const nb::handle object = keep(std::move(fresh));
  if (is_as_described) {
    tensor.data = kind_.storages->data(object);
  } else {
    tensor = see_fresh(name, object);
  }
  if (tensor.device.kind == RAPT_CPU) ask_for_huge_pages(tensor);
  return object;
}

void Tensors::finish() const {
  for (const Hold& hold : holds_) {
    if (hold.original.is_valid()) hold.original[nb::ellipsis()] = hold.owner;
    if (hold.is_written) kind_of(hold.owner).autograd->bump_versions(nb::make_tuple(hold.owner));
  }
  if (leader_tensor_.device.kind == RAPT_CPU) {
    for (const HeldStorage& storage : storages_) {
      // A tensor that has moved may only have been pointed at another storage.
      if (storage.functions.data(storage.tensor) != storage.data &&
          storage.functions.address(storage.object) != storage.address)
        raise(PyExc_RuntimeError, "another thread resized the storage of %s during the call",
              storage.name);
    }
  } else if (kind_.lends_to_graphs) {
    nb::list owners;
    for (const Hold& hold : holds_) {
      if (hold.owner.is_valid()) owners.append(hold.owner);
    }
    kind_.framework.attr("lend_to_graph")(leader_, reinterpret_cast<uintptr_t>(stream()), owners);
  }
}

nb::handle Tensors::unwrap(const char* name, nb::handle object) {
  const Kind& kind = tensor_kind(name, object);
  return kind.is_wrapper ? keep(kind.framework.attr("unwrap")(name, object)) : object;
}

void Tensors::see_given(Seen& seen, const char* name, nb::handle object) {
  const Kind& kind = kind_of(object);
  see(seen, name, object, kind);
  if (kind.storages != nullptr) hold_storage(name, object, *kind.storages, seen.tensor);
}

// DLPack describes a tensor whether or not its storage backs it. Holding the storage also keeps the
// memory if another thread points the tensor elsewhere.
void Tensors::hold_storage(const char* name, nb::handle object, const Storages& storages,
                           const rapt_tensor& tensor) {
  const size_t needed = bytes_spanned(tensor);
  if (needed == 0) return;
  nb::object storage;
  try {
    storage = storages.of(object);
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    nb::raise_from(error, PyExc_TypeError, "%s has no memory of its own; it needs a plain tensor",
                   name);
  }
  const size_t offset = storages.offset(object) * ((tensor.dtype & 0xFF) / 8);
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) - offset;
  const bool is_backed = tensor.data != nullptr && address != 0;
  const size_t bytes = is_backed ? storages.bytes(object) : 0;
  storages_.push_front({name, storages, object, tensor.data, std::move(storage), address});
  if (offset > bytes || needed > bytes - offset || storages.data(object) != tensor.data)
    raise(PyExc_ValueError,
          "%s lies outside its storage, which has %zu bytes; it needs memory that has not been "
          "freed, shrunk or replaced",
          name, bytes);
}

void Tensors::see(Seen& seen, const char* name, nb::handle object, const Kind& kind) {
  if (kind.is_numpy) return see_numpy(seen, name, object);
  try {
    // Another framework's GPU tensor takes the long way, which orders its stream before ours.
    if (kind.exchange != nullptr && (kind.exchange == kind_.exchange || !stream_)) {
      dlpack::Tensor tensor;
      if (kind.exchange->view(object.ptr(), &tensor) != 0) throw nb::python_error();
      see_dlpack(seen, tensor);
    } else {
      see_exported(seen, object, kind);
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    nb::raise_from(error, PyExc_TypeError,
                   "%s cannot be read through DLPack; it needs to be a strided tensor with memory "
                   "on the CPU or a CUDA device",
                   name);
  }
  if (seen.tensor.device.kind == kOtherDevice)
    raise(PyExc_ValueError, "%s is on DLPack device type %d; it needs the CPU or a CUDA device",
          name, seen.tensor.device.index);
  // PyTorch negates lazily only in the imaginary part of a conjugate, whose strides are all even.
  if (kind.is_negated.is_valid() && seen.tensor.strides != nullptr && seen.tensor.ndim > 0 &&
      seen.tensor.strides[seen.tensor.ndim - 1] != 1)
    seen.needs_copy = seen.needs_copy || nb::cast<bool>(kind.is_negated(object));
}

// The buffer protocol is the one public way to any dtype's memory: DLPack refuses bfloat16 arrays.
void Tensors::see_numpy(Seen& seen, const char* name, nb::handle object) {
  static PyObject* const kDtype = PyUnicode_InternFromString("dtype");
  const nb::object dtype = nb::getattr(object, kDtype);
  seen.tensor.dtype = numpy_type_code(dtype);
  if (seen.tensor.dtype == RAPT_ABSENT)
    raise(PyExc_TypeError, "%s has type %S; it needs a float, integer or boolean type", name,
          dtype.ptr());

  Hold& hold = holds_.emplace_front();
  const Py_buffer& buffer = hold.buffer;
  if (PyObject_GetBuffer(object.ptr(), &hold.buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  seen.tensor.data = buffer.buf;
  seen.tensor.ndim = buffer.ndim;
  seen.tensor.shape = buffer.shape;
  seen.read_only = buffer.readonly != 0;
  if (buffer.ndim > kMaxRank) return;  // the library refuses it by its shape

  int64_t* strides = copy_axes(buffer.strides, buffer.ndim);
  seen.tensor.strides = strides;
  seen.needs_copy = seen.tensor.dtype == kByteSwapped || misaligned(buffer.buf, buffer.itemsize);
  for (int32_t axis = 0; axis < buffer.ndim; ++axis) {
    strides[axis] /= buffer.itemsize;
    if (buffer.shape[axis] > 1 && buffer.strides[axis] % buffer.itemsize != 0)
      seen.needs_copy = true;
  }
}

// The capsule is kept rather than consumed, so that it frees the tensor itself.
void Tensors::see_exported(Seen& seen, nb::handle object, const Kind& kind) {
  const nb::object stream = stream_ ? nb::steal(PyLong_FromVoidPtr(*stream_)) : nb::none();
  PyObject* capsule = keep(kind.framework.attr("export")(object, stream)).ptr();
  if (PyCapsule_IsValid(capsule, "dltensor") != 0)
    return see_dlpack(seen,
                      *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor")));

  const auto* managed =
      static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (managed == nullptr) throw nb::python_error();
  if (managed->major != dlpack::kMajorVersion)
    raise(PyExc_BufferError, "got DLPack version %u", managed->major);
  see_dlpack(seen, managed->tensor);
  seen.read_only = (managed->flags & dlpack::kReadOnly) != 0;
}

void Tensors::see_dlpack(Seen& seen, const dlpack::Tensor& tensor) {
  if (tensor.dtype.lanes != 1) raise(PyExc_BufferError, "its elements are vectors");
  const int32_t kind = device_kind(tensor.device);
  seen.tensor.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  seen.tensor.dtype = tensor.dtype.code << 8 | tensor.dtype.bits;
  seen.tensor.ndim = tensor.ndim;
  seen.tensor.shape = tensor.shape;
  seen.tensor.device = {kind,
                        kind == kOtherDevice ? tensor.device.device_type : tensor.device.device_id};
  if (tensor.ndim > kMaxRank) return;  // the library refuses it by its shape

  // Copied, since another thread may reshape the tensor in place while the GIL is released.
  seen.tensor.shape = copy_axes(tensor.shape, tensor.ndim);
  if (tensor.strides != nullptr) seen.tensor.strides = copy_axes(tensor.strides, tensor.ndim);
  seen.needs_copy = misaligned(seen.tensor.data, tensor.dtype.bits / 8);
}

rapt_tensor Tensors::see_fresh(const char* name, nb::handle object) {
  Seen seen;
  see(seen, name, object, tensor_kind(name, object));
  return seen.tensor;
}

rapt_tensor Tensors::see_copy(const char* name, nb::handle object, nb::handle original) {
  const nb::handle copy = keep(kind_of(object).framework.attr("plain_copy")(object), original);
  return see_fresh(name, copy);
}

int64_t* Tensors::copy_axes(const int64_t* values, int32_t count) {
  using Axes = std::array<int64_t, kMaxRank>;
  Axes& copy = *new (arena_.allocate(sizeof(Axes), alignof(Axes))) Axes;
  // A loop of fixed length is unrolled, where one of `count` steps would be a call of memmove.
  for (int32_t axis = 0; axis < kMaxRank; ++axis) copy[axis] = axis < count ? values[axis] : 0;
  return copy.data();
}

nb::handle Tensors::keep(nb::object object, nb::handle original) {
  Hold& hold = holds_.emplace_front();
  hold.original = original;
  return hold.owner = std::move(object);
}

}  // namespace rapt::python
