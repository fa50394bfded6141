"""Small calls that reach every family of GPU code, and whose results are checked on the CPU.

As a program, it makes one shard of one family's calls: `calls.py cuda sm80_decode 0 2`. It does not
import PyTorch, so the only kernels are rapt's, and each tensor is an allocation of its exact size.
"""

import dataclasses
import sys
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
from onnx_calls import operator_calls

import rapt
from rapt import _native
from rapt._core import nvidia
from rapt._core.reference import BOUNDS
from rapt._selftest.cases import AFTER_A_PREFIX, DECODE, FEW_QUERIES, LATENT, RECORDS, Case
from rapt._selftest.check import check, errors
from rapt._selftest.gpu_array import GpuArray
from rapt._selftest.inputs import Inputs

HELPERS = "helpers"  # the family of everything but attention
BFLOAT16 = ml_dtypes.bfloat16
SHORT_PREFILL = ((141, 200), (5, 37))
RAGGED_DECODE = ((1, 1500), (1, 1), (1, 64), (1, 333))
# More sequences than the plan has threads, and more work than a GPU has blocks.
CROWD = tuple((1 + index % 2, 1 + 37 * index % 70) for index in range(290))

# These kernels keep counters at the end of their workspace, and by design read whatever lies there.
COUNTER_BYTES = {"sm80_decode": 8192, "sm90_prefill": 1536, "sm90_latent": 256}
COUNTER_BYTES |= {"sm100_prefill": 256}
# Two launches share the workspace of these, each with counters of its own.
COUNTER_BYTES |= dict.fromkeys(["mixed_step", "repack+sm90_prefill"], 1 << 30)

HALVES = (
    {},
    {"dim": 64, "v_dim": 64, "dtype": "float16", "storage": "padded", "causal": False},
    {"dim": 192, "storage": "paged"},
    {"dim": 160, "v_dim": 160},
    {"dim": 256, "v_dim": 256, "storage": "paged", "page_size": 128},
    {"dim": 96, "v_dim": 96, "storage": "paged", "page_size": 3},
    {"storage": "packed", "num_splits": 3, "sinks": True},
    {"mask": "bias", "storage": "padded", "softcap": 3.0, "alibi": True, "window": (100, 0)},
    {"lengths": ((9, 320),), "mask": "boolean", "causal": False},  # aligned rows of the mask
    {"lengths": CROWD, "storage": "packed", "dim": 64, "v_dim": 64},
)
# Keys that stay in shared memory, keys that stream, and a long sequence among short ones.
SHORTS = (
    {"lengths": ((49, 49),) * 3, "dim": 32, "v_dim": 32, "mask": "bias", "causal": False},
    {"lengths": ((300, 77),), "dim": 80, "v_dim": 72, "causal": False},
    {"lengths": ((1, 33),) * 5, "dim": 64, "v_dim": 64, "mask": "boolean", "storage": "padded"},
    {"lengths": (*CROWD[:40], (400, 600)), "dim": 32, "v_dim": 32, "storage": "packed"},
    {"storage": "packed", "sinks": True},
    {"lengths": ((100, 100),) * 2},  # one step of keys
)
# What only sm80_short takes: wide heads, and rows of 2-byte and 4-byte pieces.
ANY_SHORTS = (
    {"dim": 192, "storage": "packed"},
    {"dim": 251, "v_dim": 131},
    {"dim": 15, "v_dim": 15, "storage": "packed"},
    {"dim": 100, "v_dim": 26, "storage": "padded"},
    {"dim": 85, "v_dim": 85, "sinks": True},
)
MXFP8 = {"format": "mxfp8", "quantized_q": True}
EIGHT_BITS = (
    {"format": "fp8", "storage": "paged"},
    {"format": "fp8", "dtype": "float16", "element": "e5m2", "storage": "packed"},
    {"format": "fp8", "quantized_q": True},
    # Scores too large for Hopper's FP8 matmul, with Q in registers and in shared memory.
    {"format": "fp8", "quantized_q": True, "q_deviation": 30, "storage": "packed"},
    {"format": "fp8", "quantized_q": True, "q_deviation": 30, "dim": 256, "v_dim": 256},
    {"format": "mxfp8", "storage": "paged", "page_size": 128},
    {"format": "mxfp8", "dtype": "float16"},
    MXFP8 | {"dim": 192, "storage": "padded"},
    MXFP8 | {"v_blocked_along_tokens": True},
    MXFP8 | {"v_blocked_along_tokens": True, "storage": "paged", "page_size": 32, "num_splits": 2},
    MXFP8 | {"storage": "packed", "softcap": 3.0},
    {"format": "fp8", "block": 128, "storage": "padded"},
    {"format": "fp8", "block": 48, "quantized_q": True, "storage": "paged"},
)
# The ways in which decode schedules, loads and merges.
DECODES = (
    {"lengths": ((1, 3000),)},
    {"lengths": ((1, 3000),), "storage": "packed"},
    {"lengths": ((1, 3000),), "heads": 12, "storage": "packed"},
    {"lengths": ((1, 3000),), "heads": 64},
    {"lengths": FEW_QUERIES, "storage": "padded", "heads": 8},
    {"lengths": RAGGED_DECODE, "storage": "padded"},
    {"lengths": ((1, 250),), "storage": "padded", "heads": 12, "dim": 40, "v_dim": 72},
    {"format": "mxfp8", "dim": 96, "v_dim": 240, "storage": "paged", "page_size": 3},
    {"lengths": RAGGED_DECODE, "storage": "paged", "batch_invariant": True},
    {"lengths": ((1, 20),) * 600, "heads": 4, "kv_heads": 4, "dim": 16, "v_dim": 16},
    {"lengths": (*CROWD, *RAGGED_DECODE), "storage": "paged", "batch_invariant": True},
    {"lengths": CROWD[:60], "storage": "paged", "page_size": 3},
    {"lengths": CROWD, "storage": "paged", "softcap": 3.0},
    {"dim": 100, "v_dim": 36, "storage": "paged"},
    {"dim": 250, "v_dim": 6, "storage": "packed"},
    {"dim": 37, "v_dim": 129},
    {"lengths": ((1, 3000),), "heads": 64, "out_format": "mxfp8"},
)
LATENTS = (
    {},
    {"heads": 128, "num_splits": 2},  # in clusters
    {"heads": 40, "page_size": 3, "dtype": "float16"},
    {"lengths": SHORT_PREFILL, "heads": 1, "dim": 512, "v_inside_k": False, "storage": "packed"},
    {"lengths": SHORT_PREFILL, "heads": 1, "mask": "bias", "storage": "padded", "softcap": 3.0},
    {"lengths": CROWD, "dim": 320, "v_dim": 256, "page_size": 16},
)
WITH_QV = {"dim": 64, "v_inside_k": False, "qv": True}
SPARSE_LATENTS = (
    WITH_QV | {"heads": 16, "lengths": RAGGED_DECODE},
    WITH_QV | {"v_dim": 256, "lengths": SHORT_PREFILL, "heads": 1, "storage": "packed"},
    {"heads": 128, "listed": 150, "page_size": 3},
    {"heads": 16, "listed": 20, "index_block": (3, 5), "lengths": FEW_QUERIES, "alibi": True},
    {"lengths": SHORT_PREFILL, "heads": 1, "dim": 128, "v_dim": 128, "key_ranges": True},
)
EIGHT_BIT_LATENTS = (
    WITH_QV | RECORDS | {"heads": 128, "listed": 150},
    WITH_QV | RECORDS | {"heads": 16, "lengths": RAGGED_DECODE},
    {"v_inside_k": False, "format": "fp8", "storage": "packed"},
    WITH_QV | MXFP8 | {"storage": "padded"},
)
RANGES = (
    {"key_ranges": True, "causal": False},
    {"key_ranges": True, "storage": "packed", "softcap": 3.0, "num_splits": 2},
)
BLOCK_LISTS = (
    {"listed": 2, "index_block": (128, 128), "storage": "padded"},
    {"listed": 3, "index_block": (128, 128), "storage": "paged", "key_ranges": True},
)
FLOAT32_TILES = (
    {"dim": 32, "v_dim": 20, "storage": "packed", "softcap": 3.0},
    {"dim": 37, "v_dim": 131, "storage": "padded", "mask": "boolean"},
    {"lengths": ((70, 70), (9, 9)), "storage": "packed"},
    {"lengths": ((5, 5), (40, 40)) * 33, "storage": "packed", "dim": 32, "v_dim": 32},
    {"lengths": ((500, 130),) * 8, "heads": 4},
    {"lengths": RAGGED_DECODE, "dim": 32, "v_dim": 32, "storage": "padded"},
    {"lengths": RAGGED_DECODE, "dim": 64, "v_dim": 64, "storage": "paged"},
    {"lengths": RAGGED_DECODE, "dim": 256, "v_dim": 256, "storage": "paged", "page_size": 3},
    {"lengths": RAGGED_DECODE, "storage": "packed", "heads": 8, "kv_heads": 1},
    {"lengths": RAGGED_DECODE, "storage": "packed", "heads": 16, "kv_heads": 1},
    {"lengths": ((9, 9),) * 3, "dim": 200, "v_dim": 200, "mask": "boolean"},
)
WIDE = (
    {"dtype": "float32", "dim": 37, "v_dim": 320, "storage": "padded"},
    {"dtype": "float64", "dim": 5, "v_dim": 64, "num_splits": 2},
)
QUANTIZED_OUTS = (
    {"out_format": "fp8", "storage": "packed"},
    {"out_format": "mxfp8", "v_dim": 96},
    {"out_format": "mxfp8", "storage": "padded", "num_splits": 3},
    {"out_format": "mxfp8", "v_dim": 72, "storage": "packed"},  # rounded by a second launch
)
ODD = {"dim": 37, "v_dim": 100}
REPACKED = (
    ODD,
    ODD | {"storage": "padded", "head_major": True, "mask": "bias"},
    ODD | {"lengths": CROWD, "storage": "packed", "format": "fp8"},
    ODD | MXFP8 | {"v_blocked_along_tokens": True, "storage": "paged", "page_size": 3},
    {"storage": "paged", "page_size": 1, "window": (100, 0)},
    *EIGHT_BITS[:8],
)


class Array(GpuArray):
    """With the types of every result."""

    float16, bfloat16, int32 = np.float16, BFLOAT16, np.int32
    float8_e4m3fn, float8_e5m2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2

    def __array_namespace__(self):
        return Array


class Gpu(nvidia.Gpu):
    """Fills the last `counter_bytes` of each allocation, and leaves the rest uninitialised."""

    counter_bytes = 0

    def allocate(self, size):
        address, filled = super().allocate(size), min(size, self.counter_bytes)
        if filled:
            self.upload(address + size - filled, np.full(filled, 0xFF, np.uint8))
        return address


def attend(case, kernel, gpu):
    result = check(case, kernel, gpu)
    assert "fault" not in result, result["fault"]
    return "declined" if "refusal" in result else "right"


def run_changed(inputs, kernel, gpu, **changes):
    """The (out, lse) of a call with other arguments, in memory that rapt allocates."""
    arguments = inputs.arguments() | {"kernel": kernel, "out": None} | changes
    if gpu is None:
        return rapt.attention(**arguments)

    if kernel == "sm90_prefill":
        # initcheck does not see what TMA stores, so the results are filled beforehand.
        gpu = Gpu(gpu.index)
        gpu.counter_bytes = 1 << 30

    def upload(value):
        return Array.asarray(value, device=gpu) if isinstance(value, np.ndarray) else value

    arguments = {name: convert(value, upload) for name, value in arguments.items()}
    return [each.to_numpy() for each in rapt.attention(**arguments)]


def assert_right(case, got, want):
    assert max(errors(got, want)) <= BOUNDS[case.precision]


def attend_to_a_bad_page(case, entry, kernel, gpu):
    """The first sequence gets NaN, and the others stay right. A CPU refuses the call."""
    inputs = Inputs(case)
    table = inputs.keys.options["page_table"].copy()
    table[0, 1] = entry
    try:
        result = run_changed(inputs, kernel, gpu, page_table=table)
    except ValueError as error:
        assert gpu is None and "page_table" in str(error)
        return "right"
    assert gpu is not None
    first, *others = zip(inputs.sequences_of(*result), inputs.expected(), strict=True)
    assert all(np.isnan(each).all() for each in first[0])
    for got, want in others:
        assert_right(case, got, want)
    return "right"


def attend_with_rows_of_no_sequence(case, kernel, gpu):
    """Those before the first sequence and after the last get zeros, and an LSE of -inf."""
    inputs, spare = Inputs(case), 3

    def padded(x):
        return np.concatenate([x[:1].repeat(spare, 0), x, x[:1].repeat(spare, 0)])

    offsets = inputs.queries.offsets + spare
    out, lse = run_changed(inputs, kernel, gpu, q=convert(inputs.q, padded), cu_seqlens_q=offsets)
    for rows in (slice(spare), slice(-spare, None)):
        assert (out[rows] == 0).all() and np.isneginf(lse[:, rows]).all()
    got = inputs.sequences_of(out[spare:-spare], lse[:, spare:-spare])
    for pair in zip(got, inputs.expected(), strict=True):
        assert_right(case, *pair)
    return "right"


def attend_after_a_prefix(case, kernel, gpu):
    if gpu is not None and kernel in COUNTER_BYTES:
        # The two parts use one workspace, so the counters of one lie short of its end.
        gpu = Gpu(gpu.index)
        gpu.counter_bytes = 1 << 30
    return attend(case, kernel, gpu)


def edge_calls(base, kernel):
    base = replace(base, **MXFP8) if kernel == "sm120_prefill" else base
    paged, packed = replace(base, storage="paged"), replace(base, storage="packed")
    if kernel.endswith("_short"):  # it takes neither pages nor splits
        yield f"spare rows in {packed}", partial(attend_with_rows_of_no_sequence, packed, kernel)
        return
    small = 8 if kernel == "sm100_prefill" else 3
    for entry, case in ((-1, paged), (1 << 30, replace(paged, page_size=small, num_splits=2))):
        yield f"page {entry} in {case}", partial(attend_to_a_bad_page, case, entry, kernel)
    for case in (packed, replace(packed, num_splits=2)):
        yield f"spare rows in {case}", partial(attend_with_rows_of_no_sequence, case, kernel)
    sharing = replace(paged, lengths=AFTER_A_PREFIX, shared_prefix=150, sinks=True)
    for case in (sharing, replace(sharing, page_size=small, head_major=True, shared_prefix=9999)):
        yield str(case), partial(attend_after_a_prefix, case, kernel)


def attention_calls(kernel):
    decodes = kernel.endswith("_decode")
    base = Case(DECODE if decodes else SHORT_PREFILL, heads=2, kv_heads=1)
    if kernel == "sm120_prefill":
        changes = [each for each in EIGHT_BITS if MXFP8.items() <= each.items()]
    elif kernel == "sm100_prefill":
        packed = EIGHT_BITS[6] | {"dim": 192, "storage": "packed"}
        changes = [*HALVES[:3], HALVES[6], HALVES[9], EIGHT_BITS[2], *EIGHT_BITS[6:8], packed]
    elif kernel.startswith("repack+"):
        base, changes = replace(base, v_dim=100), [{"v_dim": 128} | each for each in REPACKED]
    elif kernel.endswith("_latent"):
        base, changes = LATENT, [*LATENTS, *SPARSE_LATENTS]
        changes += EIGHT_BIT_LATENTS * (kernel == "sm90_latent")
    elif kernel.endswith("_float32"):
        base, changes = replace(base, dtype="float32"), [*HALVES, *FLOAT32_TILES, RANGES[1]]
        if kernel == "sm80_float32":
            changes += [
                WIDE[0],
                EIGHT_BITS[3],
                BLOCK_LISTS[1],
                WITH_QV | {"v_dim": 512, "listed": 9},
            ]
        changes = [each | {"dtype": "float32"} for each in changes]
    elif kernel == "mixed_step":
        base = replace(base, lengths=((141, 200), (1, 700), (2, 37)), storage="packed")
        changes = [{}, {"storage": "paged", "num_splits": 2}, {"softcap": 3.0}, EIGHT_BITS[0]]
    elif kernel.endswith("_short"):
        changes = [*HALVES[:2], *HALVES[6:], *SHORTS, *ANY_SHORTS * (kernel == "sm80_short")]
    elif kernel == "cuda_general":
        changes = [*HALVES[4:7], *EIGHT_BITS[1::3], *WIDE, RANGES[1], BLOCK_LISTS[1]]
        changes += QUANTIZED_OUTS[::2]
        changes += [WITH_QV | RECORDS | {"lengths": RAGGED_DECODE, "storage": "paged", "listed": 9}]
    else:
        changes = [*HALVES, *EIGHT_BITS, *QUANTIZED_OUTS, *DECODES * decodes]
        changes += RANGES * (not decodes) + BLOCK_LISTS * (kernel == "sm90_prefill")
    cases = [replace(base, **each) for each in changes]
    calls = [(str(case), partial(attend, case, kernel)) for case in cases]
    return [*calls, *edge_calls(base, kernel)]


def convert(value, change):
    if isinstance(value, rapt.Quantized):
        return dataclasses.replace(value, data=change(value.data), scale=change(value.scale))
    if isinstance(value, list | tuple):
        return [convert(each, change) for each in value]
    return change(value)


def values_in(result):
    if isinstance(result, list):
        return np.concatenate([values_in(each) for each in result])
    values = result.dequantize() if isinstance(result, rapt.Quantized) else result
    return values.astype(np.float64).ravel()


def compare_with_the_cpu(call, arguments, gpu):
    copy = np.copy if gpu is None else partial(Array.asarray, device=gpu)
    got = call(*convert(arguments, copy))
    got = convert(got, np.asarray if gpu is None else Array.to_numpy)
    want = convert(call(*convert(arguments, np.copy)), np.asarray)
    np.testing.assert_allclose(values_in(got), values_in(want), rtol=2e-2, atol=2e-2)
    return "right"


def merge_into(outs, lses, out):
    return rapt.merge(outs, lses, out=out)


def append(k_cache, v_cache, k, v, lens, table=None, sums=None):
    layout = "bshd" if sums is None else "thd"
    places = {"kv_lens": lens, "page_table": table, "cu_seqlens": sums, "layout": layout}
    rapt.append(k_cache, v_cache, k, v, **places)
    return k_cache, v_cache


def append_at(k_cache, v_cache, k, v, slots):
    rapt.append(k_cache, v_cache, k, v, slots=slots, layout="thd")
    return k_cache, v_cache


def rotate_and_append(k_cache, v_cache, k, v, lens, cos, sin, q):
    arguments = (k_cache, v_cache, k, v, lens, "bshd", None, None, cos, sin, None, q, None)
    return k_cache, v_cache, *_native.step_cache((*arguments, True, False))


def tile_and_untile_scales(x):
    return rapt.Quantized(
        x.data, _native.import_scales((x.data, x.to_f8_128x4(), -1, "bhsd")), "mxfp8"
    )


def onnx_with_a_past(q, k, v, past_key, past_value):
    return rapt.onnx_attention(q, k, v, None, past_key, past_value, num_outputs=4, is_causal=1)


def helper_calls():
    rng = np.random.default_rng(0)

    def normal(*shape, dtype=BFLOAT16):
        return rng.standard_normal(shape).astype(dtype)

    def parts(count, dim):
        return list(normal(count, 2, 3, 5, dim)), list(normal(count, 2, 3, 5, dtype=np.float32))

    x, new, packed = normal(2, 3, 45, 80), normal(2, 2, 3, 2, 64), normal(2, 5, 2, 64)
    caches, pools = normal(2, 2, 20, 2, 64), normal(2, 10, 4, 2, 64)
    lens, table = np.int32([17, 0]), rng.permutation(10).astype(np.int32).reshape(2, 5)
    fp8, mxfp8 = ([rapt.quantize(each, name) for each in pools] for name in ("fp8", "mxfp8"))
    blocks = [rapt.quantize(pools[0], "fp8", block=48), rapt.quantize(pools[1], "fp8", block=16)]
    step = (*caches, *new, lens, *normal(2, 20, 24), normal(2, 3, 4, 64))
    calls = {
        "merge": (rapt.merge, parts(3, 64)),
        "merge of many odd parts": (rapt.merge, parts(20, 37)),
        "merge into fp8": (merge_into, (*parts(2, 37), rapt.quantize(x[:, :, :5, :37], "fp8"))),
        "append": (append, (*caches, *new, lens)),
        "append to pages": (append, (*pools, *packed, lens, table, np.int32([0, 1, 5]))),
        "append in fp8": (append, (*fp8, *new, lens, table)),
        "append in mxfp8": (append, (*mxfp8, *new, lens, table)),
        "append in fp8 blocks": (append, (*blocks, *new, lens, table)),
        "append at slots": (append_at, (*pools, *packed, np.int64([39, -1, 0, 7, 8]))),
        "rotary append": (rotate_and_append, step),
        "rotary append in 8 bits": (
            rotate_and_append,
            [each if each is lens else each.astype(ml_dtypes.float8_e4m3fn) for each in step],
        ),
        "quantize to fp8 blocks": (partial(rapt.quantize, format="fp8", block=48), [x]),
        "quantize to fp8": (partial(rapt.quantize, format="fp8", per="head"), [x]),
        "quantize to mxfp8": (partial(rapt.quantize, format="mxfp8"), [x]),
        "quantize along tokens": (partial(rapt.quantize, format="mxfp8", block_axis=2), [x]),
        "dequantize": (rapt.Quantized.dequantize, mxfp8[:1]),
        "tiled scales": (tile_and_untile_scales, [rapt.quantize(x, "mxfp8")]),
        "copy and score matrix": (onnx_with_a_past, (*new, new[0], *normal(2, 2, 3, 9, 64))),
    }
    direct = [(name, partial(compare_with_the_cpu, *call)) for name, call in calls.items()]
    return direct + operator_calls()


def main(device, family, shard, shards):
    gpu = None
    if device == "cuda":
        gpu = Gpu(nvidia.find_gpus()[0].index)
        gpu.counter_bytes = COUNTER_BYTES.get(family, 0)
    calls = helper_calls() if family == HELPERS else attention_calls(family)
    for name, call in calls[int(shard) :: int(shards)]:
        print(f"call: {name}", flush=True)
        print(f"result: {call(gpu)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
