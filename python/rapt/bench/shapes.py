"""A row from the words of `--shape`."""

from dataclasses import replace

import torch

from rapt._core.parsing import parse_count, parse_flag, parse_pairs
from rapt._integrations.mla_records import LATENT_DIM, ROTARY_DIM
from rapt.bench.formats import FORMATS, RECORDS, Formats
from rapt.bench.rows import Row, geometric

MOST_SEQUENCES = 1 << 24
DTYPES = ("bfloat16", "float16", "float32", "float64")
DTYPE_ALIASES = {
    "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32",
    "float": "float32", "fp64": "float64", "double": "float64",
}  # fmt: skip


def check_latent_and_lists(row: Row) -> None:
    is_deepseek = row.v_inside_k and (row.dim, row.v_dim) == (LATENT_DIM + ROTARY_DIM, LATENT_DIM)
    if row.formats.kv == RECORDS:
        if not is_deepseek or row.dtype != torch.bfloat16 or row.formats != Formats(kv=RECORDS):
            raise ValueError("kv=records needs latent=1, d=576, dv=512 and a q of bfloat16")
    elif row.v_inside_k and (row.v_dim > row.dim or row.formats.kv):
        raise ValueError("latent=1 needs a dv of at most d, and no kv but records")
    if row.listed and row.causal:
        raise ValueError("listed needs causal=0")
    if row.index_block != (1, 1) and not row.listed:
        raise ValueError("block needs listed")


def parse_shape(text: str) -> Row:
    """A row from words such as 'batch=4,sq=1,skv=8192,dtype=float16'."""
    words = parse_pairs(text)
    title = ",".join(f"{name}={value}" for name, value in words.items())

    def number(name: str, default: int) -> int:
        count = parse_count(name, words.pop(name, str(default)))
        # A row lists each sequence's lengths, which alone would take gigabytes.
        most = MOST_SEQUENCES if name == "batch" else 2**31 - 1
        if count > most:
            raise ValueError(f"{name}={count} is too large for memory; it must be at most {most}")
        return count

    def flag(name: str, default: str) -> bool:
        return parse_flag(name, words.pop(name, default))

    def choice(name: str, allowed: tuple[str, ...]) -> str | None:
        value = words.pop(name, None)
        if value is not None and value not in allowed:
            raise ValueError(f"{name} must be {' or '.join(allowed)}, got {value!r}")
        return value

    formats = Formats(
        choice("q", FORMATS),
        choice("kv", (*FORMATS, RECORDS)),
        choice("element", ("e4m3", "e5m2")) or "e4m3",
        choice("v_blocks", ("dv", "tokens")) == "tokens",
    )
    if formats.v_along_tokens and formats.kv != "mxfp8":
        raise ValueError("v_blocks=tokens needs kv=mxfp8")
    dtype = words.pop("dtype", "bfloat16").removeprefix("torch.")
    dtype = DTYPE_ALIASES.get(dtype, dtype)
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be {' or '.join(DTYPES)}, got {dtype!r}")
    batch, queries, dim = number("batch", 1), number("sq", 1), number("d", 128)
    keys, listed = number("skv", queries), number("listed", 0)
    least_keys, block = number("least_skv", keys), number("block", 1)
    if least_keys > keys:
        raise ValueError(f"least_skv must be at most skv, got {least_keys}")
    ragged = batch > 1 and 0 < least_keys < keys
    page_size = number("page_size", 0)
    row = Row(
        title, [queries] * batch, geometric(batch, least_keys, keys) if ragged else [keys] * batch,
        heads=number("heads", 32), kv_heads=number("kv_heads", 8), dim=dim, v_dim=number("dv", dim),
        dtype=getattr(torch, dtype), formats=formats, causal=flag("causal", str(int(not listed))),
        capacity=number("capacity", keys if ragged and not page_size else 0) or None,
        page_size=page_size or None, v_inside_k=flag("latent", "0"), listed=listed,
        index_block=(block, block),
    )  # fmt: skip
    options = {
        "num_splits": number("num_splits", 0),
        "batch_invariant": flag("batch_invariant", "0"),
        "kernel": words.pop("kernel", None),
    }
    if words:
        raise ValueError(f"unknown names in the shape: {', '.join(words)}")
    if min(batch, queries, least_keys, block, row.heads, row.kv_heads, row.dim, row.v_dim) < 1:
        raise ValueError(f"every extent must be at least 1, got {text!r}")
    if row.heads % row.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, {row.kv_heads}, got {row.heads}")
    if row.capacity and row.capacity < keys:
        raise ValueError(f"capacity must be at least skv, got {row.capacity}")
    check_latent_and_lists(row)
    return replace(row, options={name: value for name, value in options.items() if value})
