#include "api/validate/tensor.hpp"

#include <algorithm>
#include <ostream>

#include "api/errors.hpp"
#include "api/validate/formats.hpp"

namespace rapt::api {
namespace {

// Far above any real memory, and low enough that sums of a few offsets cannot overflow.
constexpr int64_t kMaxSpan = int64_t{1} << 56;

constexpr int32_t kMostPrintedAxes = 16;

alignas(core::kWorkspaceAlignment) char no_elements;

struct DeviceName {
  rapt_device device;
};

std::ostream& operator<<(std::ostream& stream, const DeviceName& name) {
  if (name.device.kind == RAPT_CPU) return stream << "the CPU";
  return stream << "cuda:" << name.device.index;
}

std::ostream& print_extents(std::ostream& stream, const int64_t* extents, int32_t rank) {
  stream << '(';
  for (int32_t axis = 0; axis < rank; ++axis) stream << (axis > 0 ? ", " : "") << extents[axis];
  return stream << (rank == 1 ? ",)" : ")");
}

// a * b, or something above kMaxSpan.
int64_t capped_product(int64_t a, int64_t b) {
  int64_t product = 0;
  const bool overflows = __builtin_mul_overflow(a, b, &product);
  return overflows || product > kMaxSpan || product < -kMaxSpan ? kMaxSpan + 1 : product;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << name.text;
  return name.index < 0 ? stream : stream << '[' << name.index << ']';
}

std::ostream& operator<<(std::ostream& stream, const TypeName& type) {
  constexpr std::array kFamilies{"int", "uint", "float", "opaque", "bfloat", "complex"};
  constexpr uint32_t kLastFloat8 = 14;
  const uint32_t code = static_cast<uint32_t>(type.dtype) >> 8;
  const int32_t bits = type.dtype & 0xFF;
  if (type.dtype == RAPT_BOOL) return stream << "bool";
  if (code < kFamilies.size()) return stream << kFamilies[code] << bits;
  if (code <= kLastFloat8 && bits == 8) return stream << "float8";
  return stream << "number " << type.dtype;
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return print_extents(stream, shape.extents.data(), shape.rank);
}

std::ostream& operator<<(std::ostream& stream, const Tensor::Described& described) {
  const Tensor& tensor = *described.tensor;
  if (tensor.rank() > kMostPrintedAxes)
    return stream << tensor.name_ << " has " << tensor.rank() << " axes";
  return print_extents(stream << tensor.name_ << " has shape ", tensor.raw_->shape, tensor.rank());
}

Tensor::Tensor(Name name, const rapt_tensor& raw) : name_(name), raw_(&raw) {
  if (!*this) {
    if (raw.data != nullptr) bad_type(name, " has data but no dtype; it needs both or neither");
    return;
  }
  if (raw.ndim < 0) bad_value(name, " has ndim ", raw.ndim, "; it needs 0 or more");
  if (raw.ndim > 0 && raw.shape == nullptr)
    bad_value(name, " has a NULL shape; it needs ", raw.ndim, " extents");
  if (raw.device.kind != RAPT_CPU && raw.device.kind != RAPT_CUDA)
    bad_value(name, " has device kind ", raw.device.kind, "; it needs RAPT_CPU or RAPT_CUDA");
  if (raw.ndim <= kMaxRank) measure();
}

void Tensor::measure() {
  int64_t count = 1;  // leaving out extents of 0, so that the others are bounded as well
  int64_t below = 0;
  // A type of under 8 bits is refused later, and its strides must be bounded until then.
  const int64_t bytes = core::greater<int64_t>(element_bytes(), 1);
  int64_t above = bytes;
  bool has_elements = true;
  for (int32_t axis = rank() - 1; axis >= 0; --axis) {
    const int64_t size = extent(axis);
    if (size < 0) bad_value(has_shape(), "; it needs extents of 0 or more");
    has_elements = has_elements && size > 0;
    if (size <= 1) continue;
    strides_[axis] = raw_->strides != nullptr ? raw_->strides[axis] : count;
    count = capped_product(count, size);
    const int64_t reach = capped_product(capped_product(strides_[axis], size - 1), bytes);
    (reach < 0 ? below : above) += reach;
  }
  if (count > kMaxSpan || above - below > kMaxSpan)
    bad_value(has_shape(), "; with its strides it needs to stay under 2^56 elements and bytes");
  if (!has_elements) {
    // Kernels still work out its rows' addresses, which must not wrap below 0.
    for (int64_t& stride : strides_) stride = core::greater(stride, -stride);
    return;
  }
  low_ = reinterpret_cast<uintptr_t>(raw_->data) + static_cast<uintptr_t>(below);
  high_ = reinterpret_cast<uintptr_t>(raw_->data) + static_cast<uintptr_t>(above);
}

void* Tensor::data() const { return empty() || raw_->data == nullptr ? &no_elements : raw_->data; }

Shape Tensor::shape() const {
  Shape shape{rank()};
  std::copy_n(raw_->shape, rank(), shape.extents.begin());
  return shape;
}

bool Tensor::has_memory() const {
  const auto address = reinterpret_cast<uintptr_t>(raw_->data);
  return empty() || (address != 0 && (address & (element_bytes() - 1)) == 0);
}

core::Element Tensor::element() const { return element_of(dtype()).value_or(core::Element::f32); }

core::Integers Tensor::integers() const {
  if (!*this) return {};
  return {data(), rank() > 0 ? stride(rank() - 1) : 0, dtype() == RAPT_INT64};
}

void Tensor::require_given(const char* why) const {
  if (!*this) bad_value(name_, " is missing; it is needed", why);
}

void Tensor::require_absent(const char* why) const {
  if (*this) bad_value(name_, " is given; it needs to be left out ", why);
}

void Tensor::require_memory() const {
  if (has_memory()) return;
  if (raw_->data == nullptr) bad_value(name_, " has NULL data; it needs memory for its elements");
  bad_value(name_, " starts at ", raw_->data, "; it needs a multiple of ", element_bytes());
}

void Tensor::require_device_of(const Tensor& other) const {
  const rapt_device wanted = other.device();
  if (device().kind != wanted.kind || (wanted.kind != RAPT_CPU && device().index != wanted.index))
    bad_value(name_, " is on ", DeviceName{device()}, "; it needs to be on the device of ",
              other.name_, ", ", DeviceName{wanted});
}

void Tensor::require_float(const char* or_else) const {
  if (!is_of_kind(dtype(), core::FormatKind::real))
    bad_type(name_, " has type ", TypeName{dtype()}, "; it needs ",
             names_of(core::FormatKind::real).c_str(), or_else);
}

void Tensor::require_integer() const {
  if (dtype() != RAPT_INT32 && dtype() != RAPT_INT64)
    bad_type(name_, " has type ", TypeName{dtype()}, "; it needs int32 or int64");
}

void Tensor::require_type(rapt_dtype wanted, const char* why) const {
  if (dtype() != wanted)
    bad_type(name_, " has type ", TypeName{dtype()}, "; it needs ", TypeName{wanted}, why);
}

void Tensor::require_type_of(const Tensor& other, const char* or_else) const {
  if (dtype() != other.dtype())
    bad_type(name_, " has type ", TypeName{dtype()}, "; it needs ", TypeName{other.dtype()},
             ", the type of ", other.name_, or_else);
}

void Tensor::require_rank(int32_t wanted, const char* axes) const {
  if (rank() != wanted) bad_value(has_shape(), "; it needs ", axes);
}

bool Tensor::is_shaped(const Shape& shape) const {
  bool same = rank() == shape.rank;
  for (int32_t axis = 0; same && axis < shape.rank; ++axis)
    same = extent(axis) == shape.extents[axis];
  return same;
}

void Tensor::require_shape(const Shape& shape, const char* axes) const {
  if (!is_shaped(shape)) bad_value(has_shape(), "; it needs ", axes, " = ", shape);
}

int32_t Tensor::limited_extent(int32_t axis, const char* what, int32_t limit) const {
  if (extent(axis) > limit) bad_value(has_shape(), "; it needs ", what, " of at most ", limit);
  return static_cast<int32_t>(extent(axis));
}

}  // namespace rapt::api
