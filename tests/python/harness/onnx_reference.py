"""ONNX's Attention and GroupQueryAttention in float64, on CPU tensors, and random cases."""

import math
import random
from dataclasses import dataclass

import torch

from harness.checks import BOUNDS, ROW_ALLOWANCE, SMALLEST_OUTPUT
from harness.kernels import KERNELS

CROSSES_ON_A_DEVICE = 520


def draws_for(kernel):
    """A kernel's share of its device's random cases, as (seed, generator). It seeds PyTorch too."""
    peers = sum(each.device == kernel.device for each in KERNELS)
    for seed in range(-(-CROSSES_ON_A_DEVICE // peers)):
        draw = random.Random(f"{kernel.name} {seed}")
        torch.default_generator.manual_seed(draw.getrandbits(32))
        yield seed, draw


def split_heads(tensor, heads):
    """(B, S, H * D) as (B, H, S, D)."""
    return tensor.unflatten(2, (heads, tensor.shape[2] // heads)).transpose(1, 2)


@dataclass
class Expected:
    out: torch.Tensor  # (B, H, S, Dv)
    typical: torch.Tensor  # each row's norm, had its terms not happened to cancel
    stages: list  # of the scores, by qk_matmul_output_mode

    def assert_matches(self, out, dtype):
        out = out.cpu().double()
        assert out.shape == self.out.shape
        floor = SMALLEST_OUTPUT * math.sqrt(out.shape[-1])
        size = torch.maximum(self.out.norm(dim=-1), self.typical).clamp(min=floor)
        allowed = (ROW_ALLOWANCE * BOUNDS[dtype] * size).masked_fill(self.typical == 0, 0)
        errors = (out - self.out).norm(dim=-1)
        bad = ~(errors <= allowed)
        assert not bad.any(), f"{int(bad.sum())} wrong rows, first {bad.nonzero()[0].tolist()}"
        if out.numel() >= 64:
            assert errors.norm() <= BOUNDS[dtype] * size.norm()


def attend(
    q, k, v, *, lens, offsets, left, right, scale, softcap, bias=None, sinks=None, rows=None
):
    """Query i of sequence b stands at offsets[b] + i. A side of None is open."""
    batch, heads, queries, dim = q.shape
    k, v = (each.double().repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    key = torch.arange(k.shape[2])
    per_sequence = lambda values: torch.tensor(values).reshape(batch, 1, 1, 1)  # noqa: E731
    query = torch.arange(queries)[:, None]
    distance = key - query - per_sequence(offsets)
    valid = key < per_sequence(lens)
    visible = valid & (query < per_sequence(rows or [queries] * batch))
    if left is not None:
        visible = visible & (distance >= -left)
    if right is not None:
        visible = visible & (distance <= right)

    products = q.double() @ k.mT * (dim**-0.5 if scale is None else scale)
    capped = softcap * (products / softcap).tanh() if softcap else products
    biased = capped
    if bias is not None:
        biased, visible = capped + bias, visible & (bias != -math.inf)
    biased = biased.masked_fill(~visible, -math.inf)
    sinks = torch.full((heads,), -math.inf) if sinks is None else sinks
    column = sinks.double().reshape(1, heads, 1, 1).expand(batch, heads, queries, 1)
    weights = torch.cat([biased, column], -1).softmax(-1)[..., :-1].masked_fill(~visible, 0)
    v = v.masked_fill(~valid.mT, 0)
    typical = (weights.square() @ v.square()).sum(-1).sqrt()
    return Expected(weights @ v, typical, [products, capped, biased, weights])


def attention(
    Q, K, V, attn_mask=None, past_key=None, past_value=None, nonpad_kv_seqlen=None, *,
    is_causal=0, q_num_heads=None, kv_num_heads=None, scale=None, softcap=0.0,
    left_window_size=-1, right_window_size=-1, **_,
):  # fmt: skip
    """(Expected, present_key, present_value)."""
    if Q.ndim == 3:
        Q, K, V = split_heads(Q, q_num_heads), *(split_heads(x, kv_num_heads) for x in (K, V))
    batch, offset = Q.shape[0], 0
    if past_key is not None:
        K, V, offset = torch.cat([past_key, K], 2), torch.cat([past_value, V], 2), past_key.shape[2]
    lens, offsets = [K.shape[2]] * batch, [offset] * batch
    if nonpad_kv_seqlen is not None:
        lens = nonpad_kv_seqlen.tolist()
        offsets = [length - Q.shape[2] for length in lens]
    bias = None
    if attn_mask is not None:
        bias = attn_mask.double().log() if attn_mask.dtype == torch.bool else attn_mask.double()
        bias = torch.nn.functional.pad(bias, (0, K.shape[2] - bias.shape[-1]), value=-math.inf)
    left, right = (None if side < 0 else side for side in (left_window_size, right_window_size))
    expected = attend(
        Q, K, V, lens=lens, offsets=offsets, left=left, right=0 if is_causal else right,
        scale=scale, softcap=softcap, bias=bias,
    )  # fmt: skip
    return expected, K, V


def rotate(x, cos, sin, interleaved):
    """Turns pairs of x, (H, S, D), as complex numbers, and rounds them to x's type."""
    pairs = cos.shape[-1]
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    wide = x.double().clone()
    turned = torch.complex(wide[..., real], wide[..., imaginary]) * torch.complex(cos, sin)
    wide[..., real], wide[..., imaginary] = turned.real, turned.imag
    return wide.to(x.dtype)


def group_query_attention(
    *, query, seqlens_k, total_sequence_length, num_heads, kv_num_heads, key=None, value=None,
    past_key=None, past_value=None, cos_cache=None, sin_cache=None, position_ids=None,
    attention_bias=None, head_sink=None, query_seqlens=None, local_window_size=-1, do_rotary=0,
    rotary_interleaved=0, smooth_softmax=0, bidirectional=0, scale=0.0, softcap=0.0,
):  # fmt: skip
    """(Expected, present_key, present_value). Beyond its end, a present keeps its past's rows."""
    if key is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_heads(query, sum(counts)).split(counts, 1)
    else:
        q, k, v = (
            split_heads(query, num_heads),
            *(split_heads(x, kv_num_heads) for x in (key, value)),
        )
    q, (batch, _, tokens, dim) = q.clone(), q.shape
    held = 0 if past_key is None else past_key.shape[2]
    caches = torch.zeros(
        2, batch, kv_num_heads, max(held, total_sequence_length), dim, dtype=q.dtype
    )
    if held:
        caches[0, :, :, :held], caches[1, :, :, :held] = past_key, past_value

    lens = [last + 1 for last in seqlens_k.flatten().tolist()]
    rows = [min(tokens, n) for n in lens] if query_seqlens is None else query_seqlens.tolist()
    starts = [length - count for length, count in zip(lens, rows, strict=True)]
    for b, (start, count) in enumerate(zip(starts, rows, strict=True)):
        new_keys = k[b, :, :count]
        if do_rotary:
            positions = torch.arange(start, start + count)
            if position_ids is not None:
                first_prompt = tokens == total_sequence_length and query_seqlens is None
                given = position_ids[b, :count]
                positions = position_ids[0, 0] + torch.arange(count) if first_prompt else given
            turn = cos_cache[positions].double(), sin_cache[positions].double(), rotary_interleaved
            q[b, :, :count] = rotate(q[b, :, :count], *turn)
            new_keys = rotate(new_keys, *turn) if k.shape[2] else new_keys
        if k.shape[2]:
            caches[0, b, :, start : start + count] = new_keys
            caches[1, b, :, start : start + count] = v[b, :, :count]

    if attention_bias is not None:
        spare = caches.shape[3] - attention_bias.shape[-1]
        attention_bias = torch.nn.functional.pad(attention_bias.double(), (0, spare))
    if head_sink is None and smooth_softmax:
        head_sink = torch.zeros(num_heads)
    expected = attend(
        q, *caches, lens=lens, offsets=starts, rows=rows,
        left=local_window_size - 1 if local_window_size > 0 else None,
        right=None if bidirectional else 0,
        scale=scale or None, softcap=softcap, bias=attention_bias, sinks=head_sink,
    )  # fmt: skip
    return expected, *caches
