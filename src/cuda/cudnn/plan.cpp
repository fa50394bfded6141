// The only file that includes cuDNN's frontend, which takes long to compile.
#include "cuda/cudnn/plan.hpp"

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/cudnn/library.hpp"
#include "cuda/cudnn/tiled_scales.hpp"
#include "cuda/runtime/launch.hpp"

// Where the frontend looks up cuDNN's functions.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace rapt::cuda::cudnn {
namespace {

namespace fe = cudnn_frontend;

using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

// clang-format off
enum Uid : int64_t {
  kQ = 1, kK, kV, kOut, kLse, kQLens, kKvLens,
  kQOffsets, kKOffsets, kVOffsets, kOutOffsets, kKPages, kVPages,
  kQScales, kKScales, kVScales, kPGain, kPScale, kOutGain, kLargestP, kLargestOut,
};
// clang-format on

[[noreturn]] void fail(const char* action, std::string cause) {
  std::replace(cause.begin(), cause.end(), '\n', ' ');
  // The frontend passes on the statuses of cuDNN and NVRTC only as words.
  const auto says = [&](const char* words) { return cause.find(words) != std::string::npos; };
  const bool lacks_memory = says("ALLOCATION_FAILED") || says("ALLOC_FAILED") ||
                            says("OUT_OF_MEMORY") || says("out of memory");
  throw core::Error(
      lacks_memory ? core::Fault::out_of_memory : core::Fault::device,
      "cuDNN " + std::to_string(library().version) + " could not " + action + ": " + cause);
}

void require(fe::error_t status, const char* action) {
  if (status.is_bad()) fail(action, status.get_message());
}

void require(cudnnStatus_t status, const char* action) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail(action,
         fe::detail::get_error_string(status) + (" " + fe::detail::get_last_error_string_()));
}

// Lets this thread allocate and load code, which would otherwise spoil a graph's capture.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Neither a handle nor a plan may be in two threads at once.
struct Handle {
  std::mutex mutex;
  cudnnHandle_t raw = nullptr;
};

// Two for each CUDA context, so that no launch waits for another thread's compilation.
struct Handles {
  Handle building;
  Handle running;
};

Handles& handles_of(uint64_t context) {
  // Never destroyed: at exit, CUDA may have shut down first.
  static auto* const mutex = new std::mutex;
  static auto* const handles = [] {
    fe::cudnn_dlhandle = library().handle;
    return new std::map<uint64_t, Handles>;
  }();
  const std::lock_guard lock(*mutex);
  return (*handles)[context];
}

void create_once(Handle& handle) {
  const std::lock_guard lock(handle.mutex);
  if (handle.raw != nullptr) return;
  cudnnHandle_t created = nullptr;
  require(fe::detail::create_handle(&created), "start");
  handle.raw = created;
}

fe::graph::Tensor_attributes& shape(fe::graph::Tensor_attributes& tensor, Uid uid,
                                    const Axes& axes) {
  return tensor.set_uid(uid)
      .set_dim({axes.extents.begin(), axes.extents.end()})
      .set_stride({axes.strides.begin(), axes.strides.end()});
}

fe::DataType_t type_of(core::Element element) {
  switch (element) {
    case core::Element::bf16: return fe::DataType_t::BFLOAT16;
    case core::Element::e4m3: return fe::DataType_t::FP8_E4M3;
    default: return fe::DataType_t::HALF;
  }
}

Tensor add_input(fe::graph::Graph& graph, Uid uid, const Axes& axes, fe::DataType_t type) {
  fe::graph::Tensor_attributes tensor;
  return graph.tensor(shape(tensor, uid, axes).set_name(std::to_string(uid)).set_data_type(type));
}

void mark_output(const Tensor& tensor, Uid uid, const Axes& axes, fe::DataType_t type) {
  shape(*tensor, uid, axes).set_output(true).set_data_type(type);
}

void add_offsets(fe::graph::Graph& graph, const PlanKey& key, const Tensor& tensor, Uid uid) {
  if (!key.has_offsets) return;
  const Axes offsets = Axes::compact({key.q.extents[0] + 1, 1, 1, 1});
  tensor->set_ragged_offset(add_input(graph, uid, offsets, fe::DataType_t::INT64));
}

fe::graph::SDPA_attributes options_of(fe::graph::Graph& graph, const PlanKey& key) {
  fe::graph::SDPA_attributes options;
  // With the LSE always on, asking for it needs no second plan.
  options.set_name("attention").set_generate_stats(true).set_attn_scale(key.scale);
  if (key.band.diagonal == Diagonal::bottom_right)
    options.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
  if (key.band.right != Band::kOpen) options.set_diagonal_band_right_bound(key.band.right);
  if (key.band.left != Band::kOpen) options.set_diagonal_band_left_bound(key.band.left + 1);
  if (key.table_pages > 0) {
    const Axes table = Axes::compact({key.q.extents[0], 1, key.table_pages, 1});
    options.set_paged_attention_k_table(add_input(graph, kKPages, table, fe::DataType_t::INT32))
        .set_paged_attention_v_table(add_input(graph, kVPages, table, fe::DataType_t::INT32))
        .set_paged_attention_max_seq_len_kv(static_cast<int>(key.table_pages * key.k.extents[2]));
  }
  if (key.has_lengths) {
    const Axes each_sequence = Axes::compact({key.q.extents[0], 1, 1, 1});
    options.set_padding_mask(true)
        .set_seq_len_q(add_input(graph, kQLens, each_sequence, fe::DataType_t::INT32))
        .set_seq_len_kv(add_input(graph, kKvLens, each_sequence, fe::DataType_t::INT32));
  }
  return options;
}

// Returns the result and the LSE.
std::array<Tensor, 2> add_attention(fe::graph::Graph& graph, const PlanKey& key) {
  constexpr auto kFloat = fe::DataType_t::FLOAT;
  const Axes scalar = Axes::compact({1, 1, 1, 1});
  const fe::graph::SDPA_attributes options = options_of(graph, key);
  const Tensor q = add_input(graph, kQ, key.q, type_of(key.element));
  const Tensor k = add_input(graph, kK, key.k, type_of(key.element));
  const Tensor v = add_input(graph, kV, key.v, type_of(key.element));
  add_offsets(graph, key, q, kQOffsets);
  if (key.table_pages == 0) {
    add_offsets(graph, key, k, kKOffsets);
    add_offsets(graph, key, v, kVOffsets);
  }
  if (key.scaling == core::Scaling::none) return graph.sdpa(q, k, v, options);

  if (key.scaling == core::Scaling::per_head) {
    const auto factor = [&](Uid uid) { return add_input(graph, uid, scalar, kFloat); };
    const auto [out, lse, largest_p, largest_out] =
        graph.sdpa_fp8(q, k, v, factor(kQScales), factor(kKScales), factor(kVScales),
                       factor(kPScale), factor(kPGain), factor(kOutGain), options);
    mark_output(largest_p, kLargestP, scalar, kFloat);
    mark_output(largest_out, kLargestOut, scalar, kFloat);
    return {out, lse};
  }

  const auto tiled = [&](Uid uid, const Axes& axes) {
    Tensor scales =
        add_input(graph, uid, tiled_scale_axes(axes, uid == kVScales), fe::DataType_t::FP8_E8M0);
    scales->set_reordering_type(fe::TensorReordering_t::F8_128x4);
    return scales;
  };
  const auto [out, lse, largest_out] = graph.sdpa_fp8(
      q, k, v, tiled(kQScales, key.q), tiled(kKScales, key.k), tiled(kVScales, key.v), options);
  mark_output(largest_out, kLargestOut, scalar, kFloat);
  return {out, lse};
}

void describe(fe::graph::Graph& graph, const PlanKey& key) {
  graph.set_io_data_type(type_of(key.element))
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto [out, lse] = add_attention(graph, key);
  const auto [batch, heads, queries, dim] = key.out.extents;
  mark_output(out, kOut, key.out, type_of(key.out_element));
  add_offsets(graph, key, out, kOutOffsets);
  mark_output(lse, kLse, Axes::compact({batch, heads, queries, 1}), fe::DataType_t::FLOAT);
}

void compile(fe::graph::Graph& graph, Handle& handle) {
  const std::lock_guard lock(handle.mutex);
  require(graph.validate(), "accept the call");
  require(graph.build_operation_graph(handle.raw), "build a graph");
  require(graph.create_execution_plans({fe::HeurMode_t::A}), "find an engine");
  graph.deselect_numeric_notes({fe::NumericalNote_t::NONDETERMINISTIC});
  // Its own split of the keys lacks that note, yet gives other bits from run to run. Plans are
  // named by their knobs: 38 is STREAM_K, and before 9.23 the split was KERNEL_CFG, 24, set to 35.
  graph.deselect_engines({"_k38=1", "_k24=35"});
  require(graph.check_support(), "find a deterministic engine");
  require(graph.build_plans(), "compile a plan");
}

}  // namespace

struct Plan::Compiled {
  std::unique_ptr<fe::graph::Graph> graph = std::make_unique<fe::graph::Graph>();
  Handle* handle = nullptr;
  PlanKey key;

  // A CUDA graph that captured the plan holds its own reference to the code.
  ~Compiled() {
    const RelaxedCapture relaxed;
    graph.reset();
  }
};

Plan::Plan(const PlanKey& key) {
  const RelaxedCapture relaxed;
  Handles& handles = handles_of(key.context);
  create_once(handles.building);
  create_once(handles.running);
  try {
    auto compiled = std::make_shared<Compiled>();
    compiled->handle = &handles.running;
    compiled->key = key;
    describe(*compiled->graph, key);
    compile(*compiled->graph, handles.building);
    int64_t bytes = 0;
    require(compiled->graph->get_workspace_size(bytes), "size its workspace");
    workspace_bytes_ = static_cast<size_t>(bytes);
    compiled_ = std::move(compiled);
  } catch (const core::Error& error) {
    if (error.fault() == core::Fault::out_of_memory) throw;
    refusal_ = error.what();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    refusal_ = std::string("cuDNN's frontend failed: ") + error.what();
  }
}

void Plan::run(const Buffers& buffers, void* stream) const {
  const PlanKey& key = compiled_->key;
  const Told& told = buffers.told;
  std::unordered_map<int64_t, void*> pointers{
      {kQ, buffers.q}, {kK, buffers.k}, {kV, buffers.v}, {kOut, buffers.out}, {kLse, buffers.lse}};
  if (key.has_lengths) pointers.insert({{kQLens, told.q_lens}, {kKvLens, told.kv_lens}});
  if (key.has_offsets)
    pointers.insert({{kQOffsets, told.q_offsets}, {kOutOffsets, told.out_offsets}});
  if (key.table_pages > 0)
    pointers.insert({{kKPages, told.page_table}, {kVPages, told.page_table}});
  else if (key.has_offsets)
    pointers.insert({{kKOffsets, told.k_offsets}, {kVOffsets, told.v_offsets}});
  if (Scalars* scalars = buffers.scalars; key.scaling == core::Scaling::per_head) {
    pointers.insert({{kQScales, &scalars->q_scale},
                     {kKScales, &scalars->k_scale},
                     {kVScales, &scalars->v_scale},
                     {kPGain, &scalars->p_gain},
                     {kPScale, &scalars->p_scale},
                     {kOutGain, &scalars->out_gain},
                     {kLargestP, &scalars->largest_p},
                     {kLargestOut, &scalars->largest_out}});
  } else if (key.scaling != core::Scaling::none) {
    pointers.insert({{kQScales, buffers.tiled_scales[0]},
                     {kKScales, buffers.tiled_scales[1]},
                     {kVScales, buffers.tiled_scales[2]},
                     {kLargestOut, &scalars->largest_out}});
  }

  const RelaxedCapture relaxed;  // a first run may still load code
  Handle& handle = *compiled_->handle;
  const std::lock_guard lock(handle.mutex);
  require(fe::detail::set_stream(handle.raw, static_cast<cudaStream_t>(stream)), "take the stream");
  require(compiled_->graph->execute(handle.raw, pointers, buffers.workspace), "run a plan");
}

}  // namespace rapt::cuda::cudnn
