// A GPU in host memory, so that the plugin's whole device route runs where there is none.
//
// It is as strict as a real one. Its addresses fault when the host follows them, fresh memory holds
// NaNs, and copies and scatters happen only when something waits for the stream.
#include <cstdlib>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "onnxruntime/gpu/runtime.hpp"
#include "rapt/onnx.h"

namespace rapt::ort::gpu {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;
constexpr size_t kCapacity = size_t{1} << 32;  // of one block
constexpr int kDevices = 2;

struct Queue {
  std::mutex mutex;
  std::vector<std::function<void()>> work;
};
Queue queues[kDevices];

void require(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("the mock GPU was given ") + what);
}

bool on_device(const void* address) { return reinterpret_cast<uintptr_t>(address) & kDeviceBit; }

template <class T>
T* flip(T* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);
}

template <class T>
T* backing(T* address) {
  if (address == nullptr) return nullptr;
  require(on_device(address), "host memory");
  return flip(address);
}

Queue& queue_of(const Stream& stream) {
  require(stream.handle == &queues[stream.device], "a stream that is not its device's");
  return queues[stream.device];
}

void enqueue(const Stream& stream, std::function<void()> work) {
  Queue& queue = queue_of(stream);
  const std::lock_guard lock(queue.mutex);
  queue.work.push_back(std::move(work));
}

using Tensors = std::vector<rapt_tensor*>;

Tensors tensors_of(rapt_onnx_attention_args& a) {
  return {&a.q,
          &a.k,
          &a.v,
          &a.attn_mask,
          &a.past_key,
          &a.past_value,
          &a.nonpad_kv_seqlen,
          &a.y,
          &a.present_key,
          &a.present_value,
          &a.qk_matmul_output};
}

Tensors tensors_of(rapt_group_query_attention_args& a) {
  return {&a.query,     &a.key,           &a.value,         &a.past_key,     &a.past_value,
          &a.seqlens_k, &a.cos_cache,     &a.sin_cache,     &a.position_ids, &a.attention_bias,
          &a.head_sink, &a.query_seqlens, &a.output,        &a.present_key,  &a.present_value,
          &a.k_scale,   &a.v_scale,       &a.q_norm_weight, &a.k_norm_weight};
}

Tensors tensors_of(rapt_multi_head_attention_args& a) {
  return {&a.query,          &a.key,      &a.value,      &a.bias,   &a.key_padding_mask,
          &a.attention_bias, &a.past_key, &a.past_value, &a.output, &a.present_key,
          &a.present_value};
}

Tensors tensors_of(rapt_paged_attention_args& a) {
  return {&a.query,         &a.key,           &a.value,
          &a.key_cache,     &a.value_cache,   &a.cumulative_sequence_length,
          &a.past_seqlens,  &a.block_table,   &a.cos_cache,
          &a.sin_cache,     &a.slot_mapping,  &a.head_sink,
          &a.q_norm_weight, &a.k_norm_weight, &a.k_scale,
          &a.v_scale,       &a.output};
}

template <class Args>
int device_of(Args args) {
  return tensors_of(args)[0]->device.index;
}

template <class Args>
Args for_cpu(Args args) {
  for (rapt_tensor* tensor : tensors_of(args)) {
    if (tensor->dtype == RAPT_ABSENT) continue;
    require(tensor->device.kind == RAPT_CUDA, "a tensor of the CPU");
    tensor->data = backing(tensor->data);
    tensor->device = {RAPT_CPU, 0};
  }
  return args;
}

template <class Args>
rapt_status attend(rapt_status (*call)(const Args*, const rapt_context*, const char**),
                   const Args& args, const rapt_context& context, const char** kernel) {
  synchronize({device_of(args), context.stream});
  rapt_context on_host{};
  on_host.size = sizeof on_host;
  on_host.cudnn = context.cudnn;
  on_host.workspace_bytes = 1 << 16;
  on_host.workspace = backing(context.allocate(context.allocator, on_host.workspace_bytes));
  require(on_host.workspace != nullptr, "no workspace");
  std::memset(on_host.workspace, 0xff, on_host.workspace_bytes);
  const Args host_args = for_cpu(args);
  return call(&host_args, &on_host, kernel);
}

}  // namespace

int count() { return kDevices; }

Stream stream_of(int device) { return {device, &queues[device]}; }

void synchronize(const Stream& stream) {
  Queue& queue = queue_of(stream);
  const std::lock_guard lock(queue.mutex);
  for (const auto& work : queue.work) work();
  queue.work.clear();
}

void* allocate(int, size_t bytes) {
  void* memory = bytes > kCapacity ? nullptr : std::aligned_alloc(256, bytes);
  return memory == nullptr ? nullptr : flip(std::memset(memory, 0xff, bytes));
}

// NOLINTNEXTLINE(bugprone-exception-escape): misuse should end the test.
void release(int device, void* memory) noexcept {
  synchronize(stream_of(device));
  std::free(backing(memory));
}

void copy(const Stream& stream, void* to, const void* from, size_t bytes) {
  require(on_device(to) || on_device(from), "a copy within the host");
  void* target = on_device(to) ? backing(to) : to;
  if (on_device(from))
    return enqueue(stream, [=, source = backing(from)] { std::memcpy(target, source, bytes); });
  const auto* first = static_cast<const char*>(from);
  enqueue(stream, [=, staged = std::vector(first, first + bytes)] {
    std::memcpy(target, staged.data(), bytes);
  });
}

void scatter(const Stream& stream, const Scatter& scatter) {
  Scatter on_host = scatter;
  on_host.cache = backing(scatter.cache);
  on_host.update = backing(scatter.update);
  on_host.write_indices = backing(scatter.write_indices);
  enqueue(stream, [on_host] { scatter_on_host(on_host); });
}

// The linker sends the plugin's calls of rapt here, and the CPU's kernels do the work.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define RAPT_MOCK_OPERATOR(name)                                                                  \
  extern "C" decltype(name) __real_##name;                                                        \
  extern "C" decltype(name##_shapes) __real_##name##_shapes;                                      \
  extern "C" rapt_status __wrap_##name(const name##_args* args, const rapt_context* context,      \
                                       const char** kernel) {                                     \
    return attend(__real_##name, *args, *context, kernel);                                        \
  }                                                                                               \
  extern "C" rapt_status __wrap_##name##_shapes(const name##_args* args, rapt_onnx_shapes* out) { \
    const auto host_args = for_cpu(*args);                                                        \
    return __real_##name##_shapes(&host_args, out);                                               \
  }

RAPT_MOCK_OPERATOR(rapt_onnx_attention)
RAPT_MOCK_OPERATOR(rapt_group_query_attention)
RAPT_MOCK_OPERATOR(rapt_multi_head_attention)
RAPT_MOCK_OPERATOR(rapt_paged_attention)
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace rapt::ort::gpu
