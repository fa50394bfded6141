/* The C ABI of rapt: attention for transformer inference on CPUs and NVIDIA GPUs.
 *
 * A struct that begins with `size` may gain fields at its end. Zero it, set `size` to its sizeof,
 * and fill what you need: zero always means the default. No function throws or aborts, and all may
 * be called from any thread. docs/api.md gives the meaning of each argument.
 */
#ifndef RAPT_RAPT_H_
#define RAPT_RAPT_H_

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define RAPT_VERSION "0.1.0"
#define RAPT_MAX_HEAD_SIZE 1024
#define RAPT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t rapt_status;
enum {
  RAPT_OK = 0,
  RAPT_ERROR_VALUE = 1,       /* a bad shape or value; nothing was written */
  RAPT_ERROR_TYPE = 2,        /* a bad element type; nothing was written */
  RAPT_ERROR_UNSUPPORTED = 3, /* the forced kernel, or this build, cannot serve the call */
  RAPT_ERROR_MEMORY = 4,
  RAPT_ERROR_DEVICE = 5,
  RAPT_ERROR_INTERNAL = 6
};

/* DLPack's type code times 256, plus the width in bits. */
typedef int32_t rapt_dtype;
enum {
  RAPT_ABSENT = 0,
  RAPT_INT32 = 0x020,
  RAPT_INT64 = 0x040,
  RAPT_UINT8 = 0x108,
  RAPT_FLOAT16 = 0x210,
  RAPT_FLOAT32 = 0x220,
  RAPT_FLOAT64 = 0x240,
  RAPT_BFLOAT16 = 0x410,
  RAPT_BOOL = 0x608,
  RAPT_FLOAT8_E4M3 = 0xA08,
  RAPT_FLOAT8_E5M2 = 0xC08,
  RAPT_FLOAT8_E8M0 = 0xE08
};

typedef int32_t rapt_layout;
enum { RAPT_BHSD = 0, RAPT_BSHD = 1, RAPT_THD = 2 };

enum { RAPT_CPU = 0, RAPT_CUDA = 1 };
typedef struct rapt_device {
  int32_t kind;
  int32_t index; /* of the GPU */
} rapt_device;

/* A view of the caller's memory. A zeroed one stands for an argument that is not given. */
typedef struct rapt_tensor {
  void* data; /* element (0, 0, ...), aligned to the element's size */
  rapt_dtype dtype;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides; /* in elements, of any sign; NULL for a compact row-major tensor */
  rapt_device device;
} rapt_tensor;

enum { RAPT_UNSCALED = 0, RAPT_FP8 = 1, RAPT_MXFP8 = 2 };
/* FP8 with a scale for each `n` elements of a row, where n is from 1 to RAPT_MAX_HEAD_SIZE. */
#define RAPT_FP8_BLOCKS(n) (3 + 256 * (n))

/* What turns an 8-bit tensor into values: see docs/quantization.md. Zeroed for any other tensor. */
typedef struct rapt_scales {
  /* RAPT_FP8: floats, of shape (), (H,) or (B, H). RAPT_MXFP8: uint8, one for each 32 elements.
   * RAPT_FP8_BLOCKS(n): floats or E8M0, in the data's shape with a last extent of ceil(D / n). */
  rapt_tensor tensor;
  int32_t format;
  int32_t axes_after_blocks; /* RAPT_MXFP8: how many axes follow the one that blocks run along */
} rapt_scales;

/* Whether default dispatch tries the `cudnn` kernel first, or never. The default follows the
 * environment variable RAPT_CUDNN, which may be "prefer" or "forbid". */
enum { RAPT_CUDNN_DEFAULT = 0, RAPT_CUDNN_PREFER = 1, RAPT_CUDNN_FORBID = 2 };

/* Where a call runs. A NULL context means all the defaults. */
typedef struct rapt_context {
  size_t size;
  void* stream; /* a cudaStream_t of the tensors' device */

  /* Scratch memory on the tensors' device, with any alignment and any contents. The part that a
   * call takes may not overlap its tensors. It must last until the stream has run the call. If it
   * is too small, `allocate` is called once, and the caller frees what it returned. With neither, a
   * CPU call uses the heap and a GPU call fails. */
  void* workspace;
  size_t workspace_bytes;
  void* (*allocate)(void* allocator, size_t bytes);
  void* allocator;

  /* The host's thread pool, to use in place of rapt's own. It calls task(argument, i) once for each
   * i below `count`, on up to `threads` threads, and returns when all have ended. Without it,
   * `threads` above 0 is the most of rapt's own threads that the call takes. */
  void (*parallel_for)(void* pool, void (*task)(void* argument, size_t index), void* argument,
                       size_t count);
  void* pool;
  int32_t threads;

  int32_t synchronize; /* nonzero: wait for the stream before returning */
  int64_t cudnn;       /* a RAPT_CUDNN_ value */
} rapt_context;

/* Which results also get their packed rows of no sequence written: `out` zeros, `lse` -inf. */
enum { RAPT_FILL_OUT = 1, RAPT_FILL_LSE = 2 };

typedef struct rapt_attention_args {
  size_t size;
  rapt_tensor q, k, v;
  rapt_tensor out; /* q's shape with v's last extent, in any float type, or with out_scales */
  rapt_tensor lse; /* optional: (B, Hq, Sq), or (Hq, T) for RAPT_THD */

  rapt_tensor mask, alibi_slopes, sinks;
  rapt_tensor q_lens, kv_lens, kv_starts, cu_seqlens_q, cu_seqlens_kv, page_table;
  rapt_tensor q_offsets; /* q_offset for each sequence */

  rapt_layout layout;
  int32_t causal;
  int32_t has_scale, has_window, has_q_offset; /* whether the fields of those names count */
  int32_t batch_invariant;
  double scale;
  double softcap;
  int64_t window_left, window_right;
  int64_t q_offset;
  int64_t num_splits; /* 0 chooses from the lengths */
  const char* kernel; /* one to force */

  rapt_scales q_scales, k_scales, v_scales;

  int64_t fill; /* a sum of RAPT_FILL_ values, for results in fresh memory */

  rapt_tensor qv; /* optional: q's shape with v's last extent */
  rapt_scales qv_scales;
  rapt_tensor indices, key_ranges;
  int64_t index_rows, index_keys; /* index_block, where 0 stands for 1 */

  /* With page_table: the sequences hold their first so many keys in the same pages. */
  int64_t shared_prefix;
  rapt_tensor shared_prefix_tensor; /* that number, as one int32 or int64 */

  /* For an 8-bit `out`: RAPT_FP8 scales are read, and those of blocks are written. */
  rapt_scales out_scales;
} rapt_attention_args;

typedef struct rapt_explanation {
  size_t size;
  const char* kernel;
  size_t workspace_bytes;
  /* A line "name: reason" for each faster kernel. It lasts until this thread's next rapt_explain.
   */
  const char* declined;
  const char* prefix_kernel; /* the one that reads a shared prefix; NULL if the call shares none */
} rapt_explanation;

/* An attention call as its kernel gets it. `queries` and `keys` are what the tensors have room for:
 * in a sequence, or in the whole batch where they are packed. */
typedef struct rapt_call {
  size_t size;
  const char* kernel;
  const char* features; /* its types and options, with "; " between them */
  int64_t batch, q_heads, kv_heads, queries, keys, head_size, v_head_size;
} rapt_call;
typedef void (*rapt_observer)(const rapt_call* call);

typedef struct rapt_merge_args {
  size_t size;
  size_t parts;
  const rapt_tensor* outs; /* `parts` of each */
  const rapt_tensor* lses;
  rapt_tensor out, lse;
  int64_t layout;
  rapt_scales out_scales; /* as in rapt_attention_args */
} rapt_merge_args;

typedef struct rapt_append_args {
  size_t size;
  rapt_tensor k_cache, v_cache, k, v; /* a latent cache leaves out v_cache and v */
  rapt_tensor kv_lens, cu_seqlens, page_table;
  int64_t layout;
  rapt_scales k_scales, v_scales; /* of the caches: RAPT_FP8 ones are read, the others written */

  /* The rest is optional, done in the same pass, and for caches without scales. With rotary_cos
   * those may have 8 bits: new tokens then have their cache's type, and q and the tables any. */
  rapt_tensor new_kv_lens;            /* (B,) int32: gets kv_lens plus the new tokens, or -1 */
  rapt_tensor rotary_cos, rotary_sin; /* (positions, pairs): rotate the start of k's rows */
  rapt_tensor rotary_positions;       /* (B,): of each first new token; by default kv_lens */
  rapt_tensor q, rotated_q;           /* queries to rotate likewise, and where they go */
  rapt_tensor cu_seqlens_q;           /* for packed queries; others are laid out as the caches */
  int32_t rotary_interleaved;         /* a pair is two neighbours, not one from each half */
  int32_t q_at_first_position;        /* all of a sequence's queries take its first position */

  /* For RAPT_FP8 caches. A new value that the scale would clip does not saturate: it is an error on
   * the CPU, and is stored as NaN on a GPU. */
  int32_t k_must_fit, v_must_fit;

  /* (T,), in place of kv_lens, cu_seqlens and page_table: token t of packed k and v goes to row
   * slots[t] % page_size of page slots[t] / page_size. A negative slot is skipped. */
  rapt_tensor slots;
} rapt_append_args;

/* How a block's scale becomes a power of two: so that nothing clips, or by OCP's rule. */
enum { RAPT_ROUND_UP = 0, RAPT_ROUND_FLOOR = 1 };

typedef struct rapt_quantize_args {
  size_t size;
  rapt_tensor values; /* in any of the four float types */
  rapt_tensor data;   /* of the same shape, in e4m3 or e5m2 */
  rapt_scales scales; /* their shape says what shares a scale */
  rapt_layout layout; /* matters only to scales of shape (H,) or (B, H) */
  int32_t rounding;
} rapt_quantize_args;

typedef struct rapt_tiled_scales_args {
  size_t size;
  rapt_scales scales; /* RAPT_MXFP8, of a dense tensor */
  rapt_tensor tiled;  /* a uint8 vector in cuDNN's F8_128x4 order */
  int64_t layout;
} rapt_tiled_scales_args;

RAPT_API rapt_status rapt_attention(const rapt_attention_args* args, const rapt_context* context);

/* What rapt_attention would do, without running anything. Any tensor may have NULL data, and `out`
 * may be left out. It reads no tensor but lengths in host memory, and takes those without data as
 * full. */
RAPT_API rapt_status rapt_explain(const rapt_attention_args* args, rapt_explanation* explanation);
/* The same for a call in `context`, whose `cudnn` can change the kernel and so the workspace. */
RAPT_API rapt_status rapt_explain_in(const rapt_attention_args* args, const rapt_context* context,
                                     rapt_explanation* explanation);

/* Combines results over disjoint keys. On a GPU it needs rapt_merge_workspace_bytes(parts), which
 * is SIZE_MAX for 2^31 parts or more. */
RAPT_API rapt_status rapt_merge(const rapt_merge_args* args, const rapt_context* context);
RAPT_API size_t rapt_merge_workspace_bytes(size_t parts);

/* Writes new tokens into a cache, after each sequence's kv_lens or at slots. Needs no workspace. */
RAPT_API rapt_status rapt_append(const rapt_append_args* args, const rapt_context* context);

/* From `values` to `data` and `scales`, and back. Neither needs a workspace. */
RAPT_API rapt_status rapt_quantize(const rapt_quantize_args* args, const rapt_context* context);
RAPT_API rapt_status rapt_dequantize(const rapt_quantize_args* args, const rapt_context* context);

/* From `scales` to `tiled`, and back; and the length that `tiled` needs, which may be left out. */
RAPT_API rapt_status rapt_export_scales(const rapt_tiled_scales_args* args,
                                        const rapt_context* context);
RAPT_API rapt_status rapt_import_scales(const rapt_tiled_scales_args* args,
                                        const rapt_context* context);
RAPT_API rapt_status rapt_tiled_scales_bytes(const rapt_tiled_scales_args* args, size_t* bytes);

/* The kernels that can run on this machine, fastest first on each device; NULL past the last. */
RAPT_API const char* rapt_kernel_name(size_t index);

/* Has `observer` told of each attention call of the process, on the calling thread and before the
 * kernel runs. `call` lasts until it returns. NULL ends that, but for calls that are under way. */
RAPT_API void rapt_set_observer(rapt_observer observer);

/* How many plans the `cudnn` kernel has tried to compile in this process. */
RAPT_API size_t rapt_cudnn_plans_built(void);

/* The size of rapt's own CPU thread pool. 0 restores the default. */
RAPT_API rapt_status rapt_set_num_threads(int32_t threads);
RAPT_API int32_t rapt_num_threads(void);

/* Why this thread's latest failed call failed. It lasts until the thread's next failure. */
RAPT_API const char* rapt_last_error(void);

/* The RAPT_VERSION that the library was built with. */
RAPT_API const char* rapt_version(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* RAPT_RAPT_H_ */
