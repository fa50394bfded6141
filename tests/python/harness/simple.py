"""Inputs whose results can be worked out by hand."""

import math

import torch

from harness.checks import BOUNDS

EMPTY = None


def normal(device, *shape, dtype=torch.float16, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def ramp(device, queries, keys, *, batch=1, heads=1, kv_heads=1, dtype=torch.float16):
    """Q is zero and row j of V is j + 1, so a result is the mean of j + 1 over the visible keys."""
    q = torch.zeros(batch, heads, queries, 64, dtype=dtype, device=device)
    k = normal(device, batch, kv_heads, keys, 64, dtype=dtype)
    rows = torch.arange(1, keys + 1, device=device).to(dtype)
    return q, k, rows[:, None].expand(k.shape).contiguous()


def packed_ramp(device, q_lens, kv_lens, **heads):
    sequences = [ramp(device, *lens, **heads) for lens in zip(q_lens, kv_lens, strict=True)]
    return [
        torch.cat(part, dim=2)[0].transpose(0, 1).contiguous()
        for part in zip(*sequences, strict=True)
    ]


def first_rows(result, count):
    """Of a dense result with one head."""
    out, lse = result
    return out[:, :, :count], None if lse is None else lse[:, :, :count]


def assert_rows(result, values):
    """Row i of a result, in the order of its storage, is filled with values[i] or is EMPTY."""
    out, lse = result
    got = out.reshape(len(values), -1).double().cpu()
    want = torch.tensor([value or 0.0 for value in values], dtype=torch.float64)[:, None]
    right = (got - want).abs() <= BOUNDS[out.dtype] * want.abs()
    assert right.all(), f"got {got[:8, 0].tolist()}, want {values[:8]}; {int((~right).sum())} wrong"
    if lse is None:
        return
    lse = lse.T if out.dim() == 3 else lse
    for row, value in zip(lse.reshape(len(values), -1).cpu(), values, strict=True):
        assert (row == -math.inf).all() if value is EMPTY else row.isfinite().all(), f"lse {row}"
