/* The C ABI of rapt's ONNX operators: Attention (opsets 23 to 25), and com.microsoft's
 * GroupQueryAttention, MultiHeadAttention and PagedAttention. Inputs, outputs and attributes have
 * the operators' names and meanings, and the conventions are those of rapt.h: zero always means the
 * default, or an absent tensor.
 *
 * Each operator has three calls.
 *   _shapes   checks the inputs and attributes, and gives the shape of every output. It ignores the
 *             output fields and reads no tensor's memory.
 *   _explain  says what the run would do. It reads no tensor but lengths in host memory; any
 *             may have NULL data, and the first output may be left out.
 *   the run   writes the outputs that are given. If `kernel` is not NULL, it gets the name of the
 *             attention kernel that served the call, which lasts as long as the process.
 */
#ifndef RAPT_ONNX_H_
#define RAPT_ONNX_H_

/* NOLINTBEGIN(modernize-*): this header is C. */
#include "rapt/rapt.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The further types that attn_mask may have. An integer mask is added to the scores.
 * A quantised cache may be RAPT_INT8 too. */
enum {
  RAPT_INT8 = 0x008,
  RAPT_INT16 = 0x010,
  RAPT_UINT16 = 0x110,
  RAPT_UINT32 = 0x120,
  RAPT_UINT64 = 0x140
};

typedef struct rapt_onnx_shape {
  rapt_dtype dtype;
  int32_t ndim;
  int64_t shape[4];
} rapt_onnx_shape;

typedef struct rapt_onnx_shapes {
  size_t size;
  rapt_onnx_shape outputs[4]; /* in the operator's order; those past its last are absent */
} rapt_onnx_shapes;

typedef struct rapt_onnx_attention_args {
  size_t size;
  rapt_tensor q, k, v, attn_mask, past_key, past_value, nonpad_kv_seqlen;
  rapt_tensor y, present_key, present_value, qk_matmul_output; /* all but y are optional */

  int64_t is_causal;
  int64_t q_num_heads, kv_num_heads;
  int64_t qk_matmul_output_mode;
  int64_t softmax_precision;     /* a TensorProto.DataType */
  int32_t has_scale, has_window; /* whether `scale` and the two window sizes count */
  double scale;
  double softcap;
  int64_t left_window_size, right_window_size; /* -1 leaves a side open */
  const char* kernel;                          /* one to force */
} rapt_onnx_attention_args;

/* sliding_window_cache and output_qk are not served, and have no fields. */
typedef struct rapt_group_query_attention_args {
  size_t size;
  rapt_tensor query, key, value; /* without key and value, query is the packed QKV */
  rapt_tensor past_key, past_value, seqlens_k;
  rapt_tensor cos_cache, sin_cache, position_ids, attention_bias, head_sink, query_seqlens;
  /* The presents are optional. One that is its past's own memory is updated in place. */
  rapt_tensor output, present_key, present_value;

  int64_t total_sequence_length; /* the value of that input, which decides the presents' shape */
  int64_t num_heads, kv_num_heads;
  int64_t local_window_size; /* the keys that a query sees, its own included; 0 or -1 for all */
  int64_t do_rotary, rotary_interleaved;
  int64_t smooth_softmax; /* 1 turns it on */
  int64_t bidirectional;  /* 1 where the attribute `causal` is 0 */
  double scale;           /* 0 for 1 / sqrt(head size) */
  double softcap;
  const char* kernel; /* one to force */

  /* For a past of type RAPT_INT8, RAPT_FLOAT8_E4M3 or RAPT_UINT8, which holds two int4 in a byte.
   * Each is float32, and broadcasts to (kv_num_heads, 1, D) or is as long a vector. */
  rapt_tensor k_scale, v_scale;
  rapt_tensor q_norm_weight, k_norm_weight;
  double q_norm_epsilon, k_norm_epsilon; /* 0 for 1e-6 */
} rapt_group_query_attention_args;

/* cache_indirection and the output qk are not served, and have no fields. */
typedef struct rapt_multi_head_attention_args {
  size_t size;
  /* Each is (B, S, H * D) or (B, H, S, D), so give a packed input as views. A key and a value of
   * another rank than the query's have had their bias. */
  rapt_tensor query, key, value;
  rapt_tensor bias, key_padding_mask, attention_bias, past_key, past_value;
  rapt_tensor output, present_key, present_value; /* the presents are optional */

  int64_t num_heads;
  int64_t unidirectional;
  int32_t has_mask_filter_value, has_past_sequence_length; /* whether those two fields count */
  double mask_filter_value;
  int64_t past_sequence_length; /* with it, a present has its past's shape, and may be its memory */
  double scale;                 /* 0 for 1 / sqrt(head size) */
  const char* kernel;           /* one to force */
} rapt_multi_head_attention_args;

/* Fields that GroupQueryAttention has too are as there. */
typedef struct rapt_paged_attention_args {
  size_t size;
  rapt_tensor query, key, value, key_cache, value_cache;
  rapt_tensor cumulative_sequence_length, past_seqlens, block_table, cos_cache, sin_cache;
  rapt_tensor slot_mapping, head_sink, q_norm_weight, k_norm_weight, k_scale, v_scale;
  rapt_tensor output; /* the only one: the caches are updated in place */

  int64_t num_heads, kv_num_heads;
  int64_t local_window_size;
  int64_t do_rotary, rotary_interleaved, rotary_offset;
  int64_t bidirectional; /* 1 where the attribute `is_causal` is 0 */
  int64_t latent;        /* 1 where kv_cache_layout is LATENT */
  int64_t v_head_size;
  double scale, softcap, qk_norm_epsilon;
  const char* kernel;
} rapt_paged_attention_args;

RAPT_API rapt_status rapt_onnx_attention_shapes(const rapt_onnx_attention_args* args,
                                                rapt_onnx_shapes* shapes);
RAPT_API rapt_status rapt_onnx_attention_explain(const rapt_onnx_attention_args* args,
                                                 const rapt_context* context,
                                                 rapt_explanation* explanation);
RAPT_API rapt_status rapt_onnx_attention(const rapt_onnx_attention_args* args,
                                         const rapt_context* context, const char** kernel);

RAPT_API rapt_status rapt_group_query_attention_shapes(const rapt_group_query_attention_args* args,
                                                       rapt_onnx_shapes* shapes);
RAPT_API rapt_status rapt_group_query_attention_explain(const rapt_group_query_attention_args* args,
                                                        const rapt_context* context,
                                                        rapt_explanation* explanation);
RAPT_API rapt_status rapt_group_query_attention(const rapt_group_query_attention_args* args,
                                                const rapt_context* context, const char** kernel);

RAPT_API rapt_status rapt_multi_head_attention_shapes(const rapt_multi_head_attention_args* args,
                                                      rapt_onnx_shapes* shapes);
RAPT_API rapt_status rapt_multi_head_attention_explain(const rapt_multi_head_attention_args* args,
                                                       const rapt_context* context,
                                                       rapt_explanation* explanation);
RAPT_API rapt_status rapt_multi_head_attention(const rapt_multi_head_attention_args* args,
                                               const rapt_context* context, const char** kernel);

RAPT_API rapt_status rapt_paged_attention_shapes(const rapt_paged_attention_args* args,
                                                 rapt_onnx_shapes* shapes);
RAPT_API rapt_status rapt_paged_attention_explain(const rapt_paged_attention_args* args,
                                                  const rapt_context* context,
                                                  rapt_explanation* explanation);
RAPT_API rapt_status rapt_paged_attention(const rapt_paged_attention_args* args,
                                          const rapt_context* context, const char** kernel);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif /* RAPT_ONNX_H_ */
