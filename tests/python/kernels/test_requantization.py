"""MXFP8 on Hopper's FP8 matmul, and the heads that must be dequantised instead."""

import math
import os

import pytest
import torch
from harness.checks import assert_right, attend, reported_in_one_line
from harness.draws import draw_case
from harness.graphs import capture
from harness.inputs import integers
from harness.kernels import REPACK, kernel_named
from harness.memory import same_bits
from harness.quantized import values_of
from harness.randomised import Trial
from harness.simple import normal

import rapt

IN_PLACE, REPACKED = kernel_named("sm90_prefill"), kernel_named(REPACK + "sm90_prefill")
SEEDS = range(int(os.environ.get("RAPT_TEST_SEEDS", "500")))
HEAD_SIZES = [(112, 112), (64, 128), (128, 128), (160, 160), (192, 128), (256, 256)]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(IN_PLACE.name not in rapt.kernels(), reason="needs Hopper"),
]


def floats(dims=(128, 128), batch=2, heads=(6, 3), tokens=700):
    """q, k and v."""
    shapes = zip((heads[0], heads[1], heads[1]), (dims[0], *dims), strict=True)
    return [
        normal("cuda", batch, count, tokens, dim, dtype=torch.float32, seed=seed)
        for seed, (count, dim) in enumerate(shapes)
    ]


def in_mxfp8(q, k, v, v_axis=-1):
    q, k = (rapt.quantize(each, "mxfp8") for each in (q, k))
    return q, k, rapt.quantize(v, "mxfp8", block_axis=v_axis)


def dequantized_heads(inputs, out, **options):
    """The (sequence, KV head) pairs in which `out` has the bits of the 16-bit matmuls."""
    options |= {"num_splits": 1, "out_dtype": torch.float32}
    heads = inputs[1].data.shape[:2]
    ours, theirs = (
        each.reshape(*heads, -1).nan_to_num(7)
        for each in (out, attend(IN_PLACE, *inputs, **options)[0])
    )
    return [tuple(each) for each in (ours == theirs).all(-1).nonzero().tolist()]


def check_heads(inputs, expected, **options):
    out, lse = attend(REPACKED, *inputs, out_dtype=torch.float32, **options)
    assert_right(out, lse, *map(values_of, inputs), precision=torch.bfloat16, **options)
    assert dequantized_heads(inputs, out, **options) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_random_crosses(seed):
    def reshape(rng, case):
        case.dim, case.v_dim = (16 * math.ceil(dim / 16) for dim in (case.dim, case.v_dim))
        if max(case.dim, case.v_dim) <= 96:  # which would be copied to 16 bits
            setattr(case, rng.choice(["dim", "v_dim"]), rng.choice([112, 128]))
        case.forms, case.elements = ("dims", "dims", rng.choice(["dims", "tokens"])), ("e4m3",) * 3
        case.shift = rng.choice([0, 0, 0, 3, -3, 20])

    case = draw_case(IN_PLACE, seed, "light", reshape)
    case.batch_invariant = False
    with reported_in_one_line(case):
        assert Trial(case, "cuda", "cpu").check(REPACKED) == REPACKED


@pytest.mark.parametrize("dims", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("v_axis", [-1, -2])
def test_a_long_prompt_takes_the_fp8_matmul_by_default(dims, v_axis):
    inputs = in_mxfp8(*floats(dims, batch=1, heads=(32, 4), tokens=4096), v_axis)
    assert rapt.explain(*inputs, causal=True).kernel == REPACKED.name
    check_heads(inputs, [], causal=True)


@pytest.mark.parametrize("dim", [32, 64, 72, 80, 96])
@pytest.mark.parametrize("v_axis", [-1, -2])
def test_a_long_prompt_of_narrow_heads_is_copied_to_16_bits(dim, v_axis):
    inputs = in_mxfp8(*floats((dim, dim), batch=1, heads=(16, 4), tokens=4096), v_axis)
    plan = rapt.explain(*inputs, causal=True)
    assert plan.kernel == REPACKED.name
    assert plan.workspace_bytes >= 2 * sum(each.data.nbytes for each in inputs)
    out, lse = attend(None, *inputs, causal=True)
    assert_right(out, lse, *map(values_of, inputs), precision=torch.bfloat16, causal=True)


def test_heads_and_rows_of_any_size_keep_the_fp8_matmul():
    q, k, v = floats()
    k[0, 1] *= 2.0**20
    q[0, 2:4] *= 2.0**-20
    v[1, 0] *= 2.0**-10
    v[1, 2] *= 2.0**30
    v[0, 0, 5] /= 50  # as an attention sink's
    q[0, 0, 9] = k[0, 0, 20] = v[0, 0, 30] = 0
    q[1, 1, 40] *= 2.0**-12
    check_heads(in_mxfp8(q, k, v), [], causal=True)


def with_a_large_key(q, k, v):
    k[1, 2, 650] *= 1e6


def with_a_large_value(q, k, v):
    v[1, 2, 650] *= 1e6


def with_a_small_first_value(q, k, v):
    v[1, 2, 0] *= 1e-6


def with_a_block_of_q_that_k_ignores(q, k, v):
    q[1, 5, 333, 32:64] *= 2.0**20
    k[1, 2, :, 32:64] = 0


def with_small_blocks_of_q_that_add_up(q, k, v):
    """Each product is lost beside the first block, and together they decide the result."""
    signs = torch.tensor([1.0, -1.0], device="cuda").repeat(350)[:, None]
    q[1, 4:, :, :32], q[1, 4:, :, 32:] = 1.75 * 2**8, 2.0**-10
    k[1, 2, :, :32], k[1, 2, :, 32:], v[1, 2] = 0, 7 * signs, signs


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("v_axis", [-1, -2])
@pytest.mark.parametrize(
    "spoil",
    [
        with_a_large_key,
        with_a_large_value,
        with_a_small_first_value,
        with_a_block_of_q_that_k_ignores,
        with_small_blocks_of_q_that_add_up,
    ],
)
def test_only_a_head_that_would_lose_too_much_is_dequantized(spoil, v_axis, num_splits):
    tensors = floats()
    spoil(*tensors)
    # Blocks of tokens have already lost that value, or the neighbours of the large one.
    is_kept = spoil is with_a_small_first_value and v_axis == -2
    inputs, options = in_mxfp8(*tensors, v_axis), {"causal": True, "num_splits": num_splits}
    check_heads(inputs, [] if is_kept else [(1, 2)], **options)


@pytest.mark.parametrize("spoilt", range(3))
def test_a_nan_scale_reaches_only_its_rows(spoilt):
    inputs = in_mxfp8(*floats(heads=(3, 3)))
    inputs[spoilt].scale.view(torch.uint8)[1, 2, 650, 1] = 255
    out, _ = attend(REPACKED, *inputs, causal=True, out_dtype=torch.float32)
    assert out[1, 2, 650].isnan().any() and out.isnan().flatten(2).any(-1).sum() == 1
    assert dequantized_heads(inputs, out, causal=True) == [(1, 2)]


def test_a_graph_forgets_the_heads_that_an_earlier_replay_marked():
    inputs, lens = in_mxfp8(*floats()), integers([700, 500], "cuda")
    replay = capture(REPACKED, *inputs, kv_lens=lens, out_dtype=torch.float32)
    first = replay()[0].clone()
    scales = inputs[2].scale.view(torch.uint8)
    scales[0, 1, 600] += 30
    scales[1, 1, 600] += 30  # which lies past its sequence's keys
    assert dequantized_heads(inputs, replay()[0], kv_lens=lens) == [(0, 1)]
    scales[:, 1, 600] -= 30
    assert same_bits(replay()[0], first)


def test_heads_go_in_rounds_and_keep_their_own_scales():
    q, _, _ = floats(batch=1, heads=(4, 4), tokens=130)
    _, k, v = floats(batch=1, heads=(1, 4), tokens=300_000)
    v[0, 1] *= 1000
    v[0, 3, 299_999] *= 1e6
    inputs = in_mxfp8(q, k, v)
    assert rapt.explain(*inputs, kernel=REPACKED.name).workspace_bytes < 256 << 20
    check_heads(inputs, [(0, 3)])
