"""A row from the words of `--shape`."""

from dataclasses import replace

import torch

from rapt._core.parsing import parse_count, parse_flag, parse_pairs
from rapt._integrations.mla_records import LATENT_DIM, ROTARY_DIM
from rapt.bench.footprint import nominal_seconds
from rapt.bench.formats import FORMATS, RECORDS, Formats
from rapt.bench.rows import MASKS, NO_WINDOW, Options, Row, geometric

MOST_SEQUENCES = 1 << 24
SEQUENCE_COUNTS = ("batch", "decodes", "empty")
SHORT_SECONDS = 50e-6  # a shape whose nominal time is less is timed after a matmul
DTYPES = ("bfloat16", "float16", "float32", "float64")
DTYPE_ALIASES = {
    "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32",
    "float": "float32", "fp64": "float64", "double": "float64",
}  # fmt: skip


class Words:
    """The pairs of a shape. Each is taken once, so those left over are unknown."""

    def __init__(self, text: str) -> None:
        self.left = parse_pairs(text)
        self.title = ",".join(f"{name}={value}" for name, value in self.left.items())

    def number(self, name: str, default: int = 0) -> int:
        count = parse_count(name, self.left.pop(name, str(default)))
        # A row lists each sequence's lengths, which alone would take gigabytes.
        most = MOST_SEQUENCES if name in SEQUENCE_COUNTS else 2**31 - 1
        if count > most:
            raise ValueError(f"{name}={count} is too large for memory; it must be at most {most}")
        return count

    def extent(self, name: str, default: int) -> int:
        if (count := self.number(name, default)) < 1:
            raise ValueError(f"every extent must be at least 1, got {name}=0")
        return count

    def flag(self, name: str, default: bool = False) -> bool:
        return parse_flag(name, self.left.pop(name, str(int(default))))

    def choice(self, name: str, allowed: tuple[str, ...]) -> str | None:
        value = self.left.pop(name, None)
        if value is not None and value not in allowed:
            raise ValueError(f"{name} must be {' or '.join(allowed)}, got {value!r}")
        return value

    def span(self, name: str, default: tuple[int, int]) -> tuple[int, int]:
        """`least_NAME` and `NAME`."""
        given = name in self.left
        most = self.extent(name, default[1])
        least = self.extent(f"least_{name}", most if given else default[0])
        if least > most:
            raise ValueError(f"least_{name} must be at most {name}, got {least}")
        return least, most


def parse_types(words: Words) -> Options:
    formats = Formats(
        words.choice("q", FORMATS),
        words.choice("kv", (*FORMATS, RECORDS)),
        words.choice("element", ("e4m3", "e5m2")) or "e4m3",
        words.choice("v_blocks", ("dv", "tokens")) == "tokens",
    )
    if formats.v_along_tokens and formats.kv != "mxfp8":
        raise ValueError("v_blocks=tokens needs kv=mxfp8")
    dtype = words.left.pop("dtype", "bfloat16").removeprefix("torch.")
    dtype = DTYPE_ALIASES.get(dtype, dtype)
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be {' or '.join(DTYPES)}, got {dtype!r}")
    return {"formats": formats, "dtype": getattr(torch, dtype)}


def parse_sequences(words: Words) -> Options:
    """The batch, then the decodes, then the empty sequences, and where their tokens lie."""
    batch, decodes, empty = words.extent("batch", 1), words.number("decodes"), words.number("empty")
    queries = words.span("sq", (1, 1))
    keys = words.span("skv", queries)
    q_lens = geometric(batch, *queries) + [1] * decodes + [0] * empty
    if not decodes and words.left.keys() & {"decode_skv", "least_decode_skv"}:
        raise ValueError("decode_skv needs decodes")
    decode_keys = geometric(decodes, *words.span("decode_skv", keys))
    kv_lens = geometric(batch, *keys) + decode_keys + [0] * empty
    page_size, spare_rows = words.number("page_size"), words.number("spare_rows")
    must_pack = spare_rows > 0 or len(set(q_lens)) > 1
    if not (packed := words.flag("packed", must_pack)) and must_pack:
        raise ValueError("spare rows, and sequences with unequal queries, need packed=1")
    needs_capacity = len(set(kv_lens)) > 1 and not (packed or page_size)
    capacity = words.number("capacity", max(kv_lens) if needs_capacity else 0)
    if capacity and capacity < max(kv_lens):
        raise ValueError(f"capacity must be at least skv, got {capacity}")
    if capacity and (packed or page_size):
        raise ValueError("capacity needs packed=0 and no page_size")
    shared = words.number("shared_prefix")
    if shared and (not page_size or shared % page_size or shared > min(filter(None, kv_lens))):
        raise ValueError("shared_prefix must be whole pages, and no longer than any sequence")
    return {
        "q_lens": q_lens, "kv_lens": kv_lens, "packed": packed, "spare_rows": spare_rows,
        "capacity": capacity or None, "page_size": page_size or None, "shared_prefix": shared,
    }  # fmt: skip


def parse_visibility(words: Words) -> Options:
    listed, block = words.number("listed"), words.extent("block", 1)
    causal, window = words.flag("causal", not listed), NO_WINDOW
    if "window" in words.left:
        side = words.number("window")
        window = (side, -1 if causal else side)
    return {
        "causal": causal, "window": window, "mask": words.choice("mask", tuple(MASKS)),
        "listed": listed, "index_block": (block, block),
    }  # fmt: skip


def check_heads_and_mask(row: Row) -> None:
    if row.heads % row.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, {row.kv_heads}, got {row.heads}")
    if row.mask in ("documents", "padding") and not row.equal_lengths:
        raise ValueError(f"mask={row.mask} needs equal lengths")
    if row.mask == "documents" and row.q_lens[0] > row.kv_lens[0]:
        raise ValueError("mask=documents needs an sq of at most skv")
    if row.token_innermost and (row.formats.kv or row.v_inside_k):
        raise ValueError("token_innermost takes no kv and no latent")


def check_latent_and_lists(row: Row) -> None:
    is_deepseek = row.v_inside_k and (row.dim, row.v_dim) == (LATENT_DIM + ROTARY_DIM, LATENT_DIM)
    if row.formats.kv == RECORDS:
        if not is_deepseek or row.dtype != torch.bfloat16 or row.formats != Formats(kv=RECORDS):
            raise ValueError("kv=records needs latent=1, d=576, dv=512 and a q of bfloat16")
    elif row.v_inside_k and (row.v_dim > row.dim or row.formats.kv):
        raise ValueError("latent=1 needs a dv of at most d, and no kv but records")
    if row.listed and row.causal:
        raise ValueError("listed needs causal=0")
    if row.listed and (row.packed or row.mask or row.windowed):
        raise ValueError("listed needs packed=0, no mask and no window")
    if row.index_block != (1, 1) and not row.listed:
        raise ValueError("block needs listed")


def parse_shape(text: str) -> Row:
    """A row from words such as 'batch=4,sq=1,skv=8192,dtype=float16'."""
    words = Words(text)
    dim = words.extent("d", 128)
    row = Row(
        words.title, **parse_types(words), **parse_sequences(words), **parse_visibility(words),
        heads=words.extent("heads", 32), kv_heads=words.extent("kv_heads", 8), dim=dim,
        v_dim=words.extent("dv", dim), v_inside_k=words.flag("latent"),
        token_innermost=words.choice("token_innermost", ("k", "kv")) or "",
    )  # fmt: skip
    options = {
        "num_splits": words.number("num_splits"),
        "batch_invariant": words.flag("batch_invariant"),
        "kernel": words.left.pop("kernel", None),
    }
    after_matmul = words.flag("after_matmul", nominal_seconds(row) < SHORT_SECONDS)
    if words.left:
        raise ValueError(f"unknown names in the shape: {', '.join(words.left)}")
    check_heads_and_mask(row)
    check_latent_and_lists(row)
    given = {name: value for name, value in options.items() if value}
    return replace(row, options=given, after_matmul=after_matmul)
