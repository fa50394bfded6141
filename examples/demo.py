"""Runs a prefill and a decode on the CPU, and prints each one's kernel, error and speed."""

import timeit
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import rapt

HEADS, KV_HEADS, DIM = 32, 8, 128


def error_against_float64(out: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> float:
    """The relative error of one head in each group, for causal attention over one sequence."""
    group = HEADS // KV_HEADS
    out, q, k, v = (x.astype(np.float64) for x in (out[0, ::group], q[0, ::group], k[0], v[0]))
    queries, keys = q.shape[1], k.shape[1]
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(DIM)
    weights = np.exp(scores) * np.tri(queries, keys, keys - queries)
    exact = weights @ v / weights.sum(-1, keepdims=True)
    return float(np.linalg.norm(out - exact) / np.linalg.norm(exact))


def show(name: str, queries: int, keys: int, dtype: Any) -> None:
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal((1, heads, tokens, DIM), dtype=np.float32).astype(dtype)
        for heads, tokens in ((HEADS, queries), (KV_HEADS, keys), (KV_HEADS, keys))
    )
    call = partial(rapt.attention, q, k, v, causal=True)
    seconds = min(timeit.repeat(call, number=1, repeat=7))
    if queries == 1:
        speed = f"{(k.nbytes + v.nbytes) / seconds / 1e9:.1f} GB/s"
    else:
        pairs = queries * keys - queries * (queries - 1) // 2
        speed = f"{4 * pairs * HEADS * DIM / seconds / 1e9:.0f} GFLOP/s"
    print(
        f"{name:<8}{keys:>6} keys  {q.dtype.name:<9}{rapt.explain(q, k, v, causal=True).kernel:<24}"
        f"error {error_against_float64(call(), q, k, v):.1e}{seconds * 1e3:8.2f} ms  {speed}"
    )


def main() -> None:
    print(f"Causal attention, {HEADS} query and {KV_HEADS} KV heads of size {DIM}; best of 7 calls")
    for dtype in (np.float32, ml_dtypes.bfloat16):
        show("prefill", 1024, 1024, dtype)
        show("decode", 1, 16384, dtype)


if __name__ == "__main__":
    main()
