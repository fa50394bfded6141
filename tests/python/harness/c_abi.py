"""The C ABI of rapt/rapt.h, called through ctypes on PyTorch tensors."""

import contextlib
import ctypes
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

import rapt
from harness.checks import assert_guards_whole, data_of, guarded_out
from harness.memory import GUARD_BYTE, Guarded

LIBRARY = ctypes.CDLL(str(Path(rapt._native.__file__).with_name("librapt.so")))
LIBRARY.rapt_last_error.restype = c_char_p
HOST_IS_GPU = False  # for the library that interprets its GPU code
ERRORS = {1: ValueError, 2: TypeError, 3: NotImplementedError}
DTYPES = {
    torch.int8: 0x008, torch.int32: 0x020, torch.int64: 0x040, torch.float16: 0x210,
    torch.float32: 0x220, torch.float64: 0x240, torch.bfloat16: 0x410, torch.uint8: 0x108,
    torch.bool: 0x608, torch.float8_e4m3fn: 0xA08, torch.float8_e5m2: 0xC08,
}  # fmt: skip
LAYOUTS = ("bhsd", "bshd", "thd")
FORMATS = (None, "fp8", "mxfp8")
WORKSPACE_GUARD = 4097  # odd, since a workspace may have any alignment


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
Scales = struct((Tensor, "tensor"), (c_int32, "format axes_after_blocks"))
Arguments = struct(
    (c_size_t, "size"),
    (Tensor, "q k v out lse mask alibi_slopes sinks q_lens kv_lens kv_starts"),
    (Tensor, "cu_seqlens_q cu_seqlens_kv page_table q_offsets"),
    (c_int32, "layout causal has_scale has_window has_q_offset batch_invariant"),
    (c_double, "scale softcap"),
    (c_int64, "window_left window_right q_offset num_splits"),
    (c_char_p, "kernel"),
    (Scales, "q_scales k_scales v_scales"),
    (c_int64, "fill"),
    (Tensor, "qv"),
    (Scales, "qv_scales"),
    (Tensor, "indices key_ranges"),
    (c_int64, "index_rows index_keys shared_prefix"),
    (Tensor, "shared_prefix_tensor"),
    (Scales, "out_scales"),
)
FILL_OUT, FILL_LSE = 1, 2


def sized(kind, **fields):
    return kind(size=ctypes.sizeof(kind), **fields)


def to_c(value):
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = ((c_int64 * value.ndim)(*each) for each in (value.shape, value.stride()))
    device = int(value.is_cuda or HOST_IS_GPU), value.device.index or 0
    return Tensor(value.data_ptr(), DTYPES[value.dtype], value.ndim, shape, strides, *device)


def filled(kind, fields):
    return sized(kind, **{name: to_c(value) for name, value in fields.items() if value is not None})


def call(function, *arguments):
    if status := getattr(LIBRARY, function)(*map(ctypes.byref, arguments)):
        raise ERRORS.get(status, RuntimeError)(LIBRARY.rapt_last_error().decode())


def is_capturing(device):
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def guarded_context(workspace_bytes, device):
    """The current stream, and a poisoned workspace of just this size between guard bytes."""
    size = workspace_bytes + 2 * WORKSPACE_GUARD
    memory = torch.full((size,), GUARD_BYTE, dtype=torch.uint8, device=device)
    memory[WORKSPACE_GUARD:-WORKSPACE_GUARD] = 0xFF
    yield sized(
        Context,
        stream=torch.cuda.current_stream().cuda_stream if memory.is_cuda else None,
        workspace=memory.data_ptr() + WORKSPACE_GUARD,
        workspace_bytes=workspace_bytes,
    )
    if not is_capturing(memory.device):
        guards = torch.cat([memory[:WORKSPACE_GUARD], memory[-WORKSPACE_GUARD:]])
        assert guards.cpu().eq(GUARD_BYTE).all(), "wrote outside the workspace"


def attention(*, layout="bhsd", scale=None, window=(-1, -1), q_offset=None, **fields):
    """Takes the arguments of `rapt.attention`, with `out` and `lse`. Gives the kernel's name."""
    fields["index_rows"], fields["index_keys"] = fields.pop("index_block", (0, 0))
    for name in ("q", "k", "v", "qv", "out"):
        if isinstance(operand := fields.get(name), rapt.Quantized):
            axes_after_blocks = ~operand.block_axis % operand.data.ndim
            format = 3 + 256 * operand.block if operand.block else FORMATS.index(operand.format)
            scales = Scales(to_c(operand.scale), format, axes_after_blocks)
            fields |= {name: operand.data, f"{name}_scales": scales}
    fields |= {"layout": LAYOUTS.index(layout), "has_scale": scale is not None, "scale": scale}
    fields |= {"has_window": True, "window_left": window[0], "window_right": window[1]}
    if torch.is_tensor(q_offset):
        fields["q_offsets"] = q_offset
    else:
        fields |= {"has_q_offset": q_offset is not None, "q_offset": q_offset}
    if torch.is_tensor(fields.get("shared_prefix")):
        fields["shared_prefix_tensor"] = fields.pop("shared_prefix")
    arguments, explanation = filled(Arguments, fields), sized(Explanation)
    call("rapt_explain", arguments, explanation)
    with guarded_context(explanation.workspace_bytes, fields["q"].device) as context:
        call("rapt_attention", arguments, context)
    return explanation.kernel.decode()


def guarded_lse(q, layout, style="compact"):
    shape = data_of(q).shape[:-1]
    shape = shape if layout == "bhsd" else (*shape[:-2], shape[-1], shape[-2])
    dtype = torch.float64 if data_of(q).dtype == torch.float64 else torch.float32
    return Guarded(shape, dtype, data_of(q).device, style)


def attend(
    q, k, v, *, out_dtype=None, styles=("compact", "compact"), home=None, guarded=None, **options
):
    """The kernel's name, and (out, lse) on the device `home`, from between guard bytes."""
    out = guarded or guarded_out(q, v, out_dtype, styles[0])
    lse = guarded_lse(q, options.get("layout", "bhsd"), styles[1])
    name = attention(q=q, k=k, v=v, out=out.tensor, lse=lse.tensor, **options)
    for each in (out, lse) if home else ():
        each.move_to(home)
    if not is_capturing(lse.tensor.device):
        assert_guards_whole(out=out, lse=lse)
    return name, (out.tensor, lse.tensor)
