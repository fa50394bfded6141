"""The C ABI of rapt/onnx.h, called through ctypes on PyTorch tensors."""

import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

import rapt

LIBRARY = ctypes.CDLL(str(Path(rapt._native.__file__).with_name("librapt.so")))
LIBRARY.rapt_last_error.restype = c_char_p
ERRORS = {1: ValueError, 2: TypeError, 3: NotImplementedError}
DTYPES = {
    torch.int8: 0x008, torch.int32: 0x020, torch.int64: 0x040, torch.float16: 0x210,
    torch.float32: 0x220, torch.float64: 0x240, torch.bfloat16: 0x410,
}  # fmt: skip


def struct(*groups):
    """A ctypes struct, from pairs of a type and the names of the fields that have it."""
    fields = [(name, kind) for kind, names in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


Tensor = struct(
    (c_void_p, "data"), (c_int32, "dtype ndim"), (POINTER(c_int64), "shape strides"),
    (c_int32, "kind index"),
)  # fmt: skip
Context = struct(
    (c_size_t, "size"), (c_void_p, "stream workspace"), (c_size_t, "workspace_bytes"),
    (c_void_p, "allocate allocator parallel_for pool"), (c_int32, "threads synchronize"),
)  # fmt: skip
Explanation = struct(
    (c_size_t, "size"), (c_char_p, "kernel"), (c_size_t, "workspace_bytes"), (c_char_p, "declined")
)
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


def sized(kind, **fields):
    return kind(size=ctypes.sizeof(kind), **fields)


def to_c(value):
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = ((c_int64 * value.ndim)(*each) for each in (value.shape, value.stride()))
    device = int(value.is_cuda), value.device.index or 0
    return Tensor(value.data_ptr(), DTYPES[value.dtype], value.ndim, shape, strides, *device)


def call(operator, suffix, fields, *others):
    fields = {name: to_c(value) for name, value in fields.items() if value is not None}
    arguments = map(ctypes.byref, (sized(ARGUMENTS[operator], **fields), *others))
    if status := getattr(LIBRARY, f"rapt_{operator}{suffix}")(*arguments):
        raise ERRORS.get(status, RuntimeError)(LIBRARY.rapt_last_error().decode())


def shapes(operator, **fields):
    call(operator, "_shapes", fields, result := sized(Shapes))
    return [tuple(each.shape[: each.ndim]) for each in result.outputs if each.dtype]


def run(operator, device, **fields):
    """Runs in a poisoned workspace of just the explained size, and returns the kernel's name."""
    context, explanation, kernel = sized(Context), sized(Explanation), c_char_p()
    call(operator, "_explain", fields, context, explanation)
    size = explanation.workspace_bytes
    memory = torch.full((size + 257,), 0xFF, dtype=torch.uint8, device=device)
    context.workspace, context.workspace_bytes = memory.data_ptr() + 1, size
    context.stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else None
    call(operator, "", fields, context, kernel)
    assert kernel.value == explanation.kernel
    if device == "cpu" or not torch.cuda.is_current_stream_capturing():
        assert memory[size + 1 :].eq(0xFF).all(), "wrote past the workspace"
    return kernel.value.decode()
