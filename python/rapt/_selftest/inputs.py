"""A case's tensors in host memory, and what float64 makes of them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

import rapt
from rapt._core.reference import MXFP8_BLOCK, exact_attention, values_of
from rapt._selftest.cases import Case
from rapt._selftest.key_choices import KeyChoices

SPARE_TOKENS = 5


@dataclass
class Storage:
    """Where one side's tokens lie, in a tensor whose last two axes are heads and head size."""

    shape: tuple[int, ...]
    places: list[Any]  # an index for each sequence
    lens: np.ndarray | None = None
    offsets: np.ndarray | None = None
    options: dict[str, Any] = field(default_factory=dict)


def dtype_named(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def store(lens: list[int], kind: str, case: Case, rng: np.random.Generator) -> Storage:
    if kind == "packed":
        offsets = np.cumsum([0, *lens], dtype=np.int32)
        places: list[Any] = [slice(*span) for span in itertools.pairwise(offsets)]
        return Storage((sum(lens),), places, offsets=offsets)
    tensor = np.array(lens, np.int32)
    if kind == "paged":
        page_size = case.page_size
        pages = len(lens) * -(-max(lens) // page_size)
        table = rng.permutation(pages).astype(np.int32).reshape(len(lens), -1)
        shared = -(-case.shared_prefix // page_size)
        table[:, :shared] = table[0, :shared]
        places = [
            (row[np.arange(count) // page_size], np.arange(count) % page_size)
            for row, count in zip(table, lens, strict=True)
        ]
        return Storage((pages, page_size), places, tensor, options={"page_table": table})
    places = [(index, slice(count)) for index, count in enumerate(lens)]
    if kind == "dense":
        return Storage((len(lens), lens[0]), places)
    spare = SPARE_TOKENS if max(lens) > 1 else 0  # a decode keeps its one query
    return Storage((len(lens), max(lens) + spare), places, tensor)


class Inputs:
    """Normally distributed values, with NaN wherever no valid token lies."""

    def __init__(self, case: Case) -> None:
        self.case, self.rng = case, np.random.default_rng(0)
        lengths = case.lengths
        if case.storage == "dense":
            lengths = lengths[:1] * len(lengths)
        q_lens, kv_lens = ([pair[side] for pair in lengths] for side in (0, 1))
        q_kind = "padded" if case.storage == "paged" else case.storage
        self.queries = store(q_lens, q_kind, case, self.rng)
        self.keys = store(kv_lens, case.storage, case, self.rng)
        self.layout = "thd" if case.storage == "packed" else "bshd"
        self.dtype = dtype_named(case.dtype)

        self.q = self.draw(
            self.queries, case.heads, case.dim, case.quantized_q, deviation=case.q_deviation
        )
        self.k = self.draw(
            self.keys, case.kv_heads, case.dim, bool(case.format) and not case.unquantized_k
        )
        v_block_axis = -3 if case.v_blocked_along_tokens else -1
        self.v = self.draw(self.keys, case.kv_heads, case.v_dim, bool(case.format), v_block_axis)
        if case.v_inside_k:
            self.v = self.k[..., : case.v_dim]
        self.mask = self.draw_mask()
        self.scores: dict[str, Any] = {
            "causal": case.causal,
            "window": case.window,
            "softcap": case.softcap,
            "alibi_slopes": self.draw_for_heads(1 / 16) if case.alibi else None,
            "sinks": self.draw_for_heads(5) if case.sinks else None,
        }
        self.qv = None
        if case.qv:
            self.qv = self.draw(self.queries, case.heads, case.v_dim, case.quantized_q)
        self.choices = KeyChoices(case, self.queries.shape, self.queries.places, kv_lens, self.rng)

    def draw(
        self,
        storage: Storage,
        heads: int,
        dim: int,
        quantized: bool,
        block_axis: int = -1,
        deviation: float = 1,
    ) -> Any:
        values = np.full((*storage.shape, heads, dim), np.nan, np.float32)
        for place in storage.places:
            values[place] = deviation * self.rng.standard_normal(values[place].shape, np.float32)
        if not quantized:
            return values.astype(self.dtype)
        element = self.case.element
        if self.case.block:
            return rapt.quantize(values, "fp8", element=element, block=self.case.block)
        if self.case.format == "fp8":
            return rapt.quantize(values, "fp8", element=element, per="head", layout=self.layout)
        return rapt.quantize(values, "mxfp8", element=element, block_axis=block_axis)

    def draw_for_heads(self, most: float) -> np.ndarray:
        values = self.rng.random(self.case.heads, np.float32) * most
        return values.astype(dtype_named(self.case.option_dtype or "float32"))

    def draw_mask(self) -> np.ndarray | None:
        if self.case.mask is None:
            return None
        bias = self.rng.standard_normal((self.queries.shape[1], self.keys.shape[1]))
        dtype = dtype_named(self.case.option_dtype or self.case.dtype)
        return bias > 0 if self.case.mask == "boolean" else bias.astype(dtype)

    def blank_out(self) -> Any:
        case = self.case
        rows = (*self.queries.shape, case.heads)
        if case.out_format is None:
            return np.full((*rows, case.v_dim), np.nan, self.dtype)
        data = np.full((*rows, case.v_dim), np.nan, ml_dtypes.float8_e4m3fn)
        if case.out_format == "fp8":
            return rapt.Quantized(
                data, np.linspace(0.02, 0.05, case.heads, dtype=np.float32), "fp8"
            )
        scale = np.full((*rows, -(-case.v_dim // MXFP8_BLOCK)), 255, np.uint8)
        return rapt.Quantized(data, scale, "mxfp8")

    def arguments(self) -> dict[str, Any]:
        """Those of `rapt.attention`, with an `out` that is full of NaN."""
        case = self.case
        tensors = {"q": self.q, "k": self.k, "v": self.v, "out": self.blank_out()}
        if case.qv:
            tensors["qv"] = self.qv
        if case.head_major:
            tensors = {name: tensor.swapaxes(1, 2) for name, tensor in tensors.items()}
        return {
            **tensors,
            **self.scores,
            **self.keys.options,
            **self.choices.options(),
            "layout": "bhsd" if case.head_major else self.layout,
            "out_dtype": None if case.out_format else case.dtype,
            "mask": self.mask,
            "q_lens": self.queries.lens,
            "kv_lens": self.keys.lens,
            "cu_seqlens_q": self.queries.offsets,
            "cu_seqlens_kv": self.keys.offsets,
            "shared_prefix": case.shared_prefix,
            "num_splits": case.num_splits,
            "batch_invariant": case.batch_invariant,
            "return_lse": True,
        }

    def sequences_of(self, out: Any, lse: np.ndarray) -> Iterator[tuple[Any, Any]]:
        """Each sequence's part of a result, in the shapes of `expected`."""
        out = out.swapaxes(1, 2) if self.case.head_major else values_of(np, out)
        for place in self.queries.places:
            yield out[place].astype(np.float64), lse.swapaxes(-1, -2)[place]

    def expected(self) -> Iterator[tuple[Any, Any]]:
        q, k, v = (values_of(np, x).astype(np.float64) for x in (self.q, self.k, self.v))
        if self.case.qv:
            q, k = np.concatenate([q, values_of(np, self.qv)], -1), np.concatenate([k, v], -1)
        places = zip(self.queries.places, self.keys.places, strict=True)
        for index, (rows, keys) in enumerate(places):
            sequence = q[rows], k[keys], v[keys]
            queries, tokens = len(sequence[0]), len(sequence[1])
            distance = np.arange(tokens - queries, tokens)[:, None] - np.arange(tokens)
            mask = None if self.mask is None else self.mask[:queries, :tokens]
            mask = self.choices.narrow(mask, index, queries)
            yield exact_attention(np, *sequence, distance, mask=mask, **self.scores)
