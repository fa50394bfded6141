"""The C ABI of rapt/onnx.h, called through ctypes on PyTorch tensors."""

from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t

from harness.c_abi import Context, Explanation, Tensor, call, filled, guarded_context, sized, struct

Shapes = struct(
    (c_size_t, "size"), (struct((c_int32, "dtype ndim"), (c_int64 * 4, "shape")) * 4, "outputs")
)
ARGUMENTS = {
    "onnx_attention": struct(
        (c_size_t, "size"),
        (Tensor, "q k v attn_mask past_key past_value nonpad_kv_seqlen"),
        (Tensor, "y present_key present_value qk_matmul_output"),
        (c_int64, "is_causal q_num_heads kv_num_heads qk_matmul_output_mode softmax_precision"),
        (c_int32, "has_scale has_window"),
        (c_double, "scale softcap"),
        (c_int64, "left_window_size right_window_size"),
        (c_char_p, "kernel"),
    ),
    "group_query_attention": struct(
        (c_size_t, "size"),
        (Tensor, "query key value past_key past_value seqlens_k cos_cache sin_cache position_ids"),
        (Tensor, "attention_bias head_sink query_seqlens output present_key present_value"),
        (c_int64, "total_sequence_length num_heads kv_num_heads local_window_size do_rotary"),
        (c_int64, "rotary_interleaved smooth_softmax bidirectional"),
        (c_double, "scale softcap"),
        (c_char_p, "kernel"),
    ),
}


def shapes(operator, **fields):
    call(f"rapt_{operator}_shapes", filled(ARGUMENTS[operator], fields), result := sized(Shapes))
    return [tuple(each.shape[: each.ndim]) for each in result.outputs if each.dtype]


def run(operator, device, **fields):
    """Runs in a poisoned workspace of just the explained size, and returns the kernel's name."""
    arguments = filled(ARGUMENTS[operator], fields)
    explanation, kernel = sized(Explanation), c_char_p()
    call(f"rapt_{operator}_explain", arguments, sized(Context), explanation)
    with guarded_context(explanation.workspace_bytes, device) as context:
        call(f"rapt_{operator}", arguments, context, kernel)
    assert kernel.value == explanation.kernel
    return kernel.value.decode()
