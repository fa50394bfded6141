"""The standard workloads and their targets."""

import random
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from rapt._core.parsing import parse_count, parse_flag, parse_pairs
from rapt.bench.formats import FORMATS, Formats
from rapt.bench.results import CpuTarget

Options = dict[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    q_lens: list[int]
    kv_lens: list[int]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    v_dim: int = 128
    v_inside_k: bool = False  # v is a view of k's first columns
    dtype: torch.dtype = torch.bfloat16
    formats: Formats = field(default_factory=Formats)
    causal: bool = True
    capacity: int | None = None  # of a dense cache, whose lengths are then passed as a tensor
    packed: bool = False
    page_size: int | None = None
    mask: Literal["documents", "bias"] | None = None
    options: Options = field(default_factory=dict)
    variants: tuple[Options, ...] = ()  # further options, each timed as a contender of its own
    host_time: bool = False  # time the Python call, and not the work
    target_us: float | None = None  # on an H100
    cpu_target: CpuTarget | None = None
    cpu_target_with_bf16_dot: CpuTarget | None = None

    @property
    def batch(self) -> int:
        return len(self.q_lens)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def quantized(self) -> bool:
        return bool(self.formats.q or self.formats.kv)

    @property
    def uniform(self) -> bool:
        """Whether it is dense with equal lengths, as most peers need."""
        equal = len(set(self.q_lens)) == len(set(self.kv_lens)) == 1
        return equal and not self.packed and not self.page_size


def geometric(count: int, first: int, last: int) -> list[int]:
    """Lengths in equal ratios, shuffled."""
    lens = [round(first * (last / first) ** (index / (count - 1))) for index in range(count)]
    random.Random(0).shuffle(lens)
    return lens


def prefill(name: str, batch: int, tokens: int, **rest: Any) -> Row:
    return Row(name, [tokens] * batch, [tokens] * batch, **rest)


def decode(name: str, kv_lens: list[int], queries: int = 1, **rest: Any) -> Row:
    if "page_size" not in rest:
        rest.setdefault("capacity", max(kv_lens))
    return Row(name, [queries] * len(kv_lens), kv_lens, **rest)


INVARIANT: tuple[Options, ...] = ({"batch_invariant": True},)
UNSPLIT: tuple[Options, ...] = ({"num_splits": 1},)
FP8 = Formats("fp8", "fp8")
MXFP8 = Formats("mxfp8", "mxfp8", v_along_tokens=True)
LATENT: Options = {"kv_heads": 1, "dim": 576, "v_dim": 512, "v_inside_k": True, "page_size": 64}
WIDE: Options = {"dim": 512, "v_dim": 512}
RAGGED_PROMPTS = geometric(32, 32, 4096)
SHORT_DECODE = decode("D7", [256], capacity=32768, target_us=4.0)

GPU_ROWS = [
    prefill("P1", 2, 8192, target_us=1450),
    prefill("P2", 2, 8192, heads=16, kv_heads=16, causal=False, target_us=1450),
    prefill("P3", 16, 1024, variants=INVARIANT, target_us=235),
    prefill("P4", 1, 4096, heads=128, kv_heads=128, dim=192, target_us=950),
    prefill("P5", 1, 8192, heads=64, dim=64, v_dim=64, target_us=950),
    prefill("P6", 1, 8192, heads=16, dim=256, v_dim=256, target_us=690),
    Row("S1", [128], [32768], variants=UNSPLIT + INVARIANT, target_us=100),
    Row("T1", RAGGED_PROMPTS, RAGGED_PROMPTS, packed=True, target_us=810),
    Row(
        "T2", [512] + [1] * 64, [4096, *geometric(64, 256, 16384)], packed=True, page_size=16,
        variants=INVARIANT, target_us=355,
    ),
    prefill("M1", 1, 8192, kv_heads=32, causal=False, mask="documents", target_us=400),
    prefill("M2", 1, 8192, kv_heads=32, causal=False, mask="bias", target_us=2100),
    decode("D1", [2048], capacity=8192, target_us=6.5),
    decode("D2", [32768], variants=INVARIANT, target_us=47),
    decode("D3", [4096] * 32, variants=INVARIANT, target_us=172),
    decode("D4", geometric(32, 64, 32768), variants=INVARIANT, target_us=242),
    decode("D5", [8192] * 8, queries=4, heads=64, target_us=91),
    decode("D6", [4096] * 64, page_size=16, target_us=346),
    SHORT_DECODE,
    prefill("Q1", 2, 8192, formats=FP8, target_us=1080),
    prefill("Q2", 1, 4096, heads=128, kv_heads=128, dim=192, formats=FP8, target_us=690),
    decode("Q3", [4096] * 32, formats=FP8, target_us=91),
    prefill("X1", 1, 4096, heads=128, kv_heads=128, dim=192, formats=MXFP8, target_us=900),
    decode("X2", [4096] * 32, formats=Formats(kv="mxfp8"), target_us=96),
    decode("L1", [4096] * 128, heads=128, **LATENT, target_us=255),
    decode("L2", [4096] * 128, heads=16, **LATENT, target_us=208),
    decode("L3", geometric(64, 256, 32768), queries=2, heads=128, **LATENT, target_us=410),
    decode("L4", [32768], heads=128, **LATENT, target_us=32),
    prefill("W1", 1, 8192, heads=16, kv_heads=2, **WIDE, target_us=1900),
    decode("W2", [8192] * 16, heads=16, kv_heads=2, **WIDE, target_us=185),
    prefill("W3", 1, 16384, heads=1, kv_heads=1, causal=False, **WIDE, target_us=1000),
    replace(SHORT_DECODE, name="H1", host_time=True, target_us=12),
]  # fmt: skip

CPU_ROWS = [
    prefill("C1", 1, 1024, dtype=torch.float32, cpu_target=CpuTarget(1.6, 0.7)),
    prefill(
        "C2", 4, 512, heads=12, kv_heads=12, dim=64, v_dim=64, dtype=torch.float32, causal=False,
        cpu_target=CpuTarget(1.2, 0.7),
    ),
    prefill(
        "C3", 1, 1024, cpu_target=CpuTarget(1.6, 0.7), cpu_target_with_bf16_dot=CpuTarget(4, 0.55)
    ),
    prefill(
        "C4", 1, 1024, dtype=torch.float16, cpu_target=CpuTarget(2, 0.7),
        cpu_target_with_bf16_dot=CpuTarget(2.5, 0.7),
    ),
    prefill(
        "C5", 1, 1024, heads=16, kv_heads=16, dim=192, cpu_target=CpuTarget(4, 0.7),
        cpu_target_with_bf16_dot=CpuTarget(4, 0.55),
    ),
    decode(
        "C6", [4096], capacity=8192, dtype=torch.float32, variants=INVARIANT,
        cpu_target=CpuTarget(3, 0.75),
    ),
    decode("C7", [4096], capacity=8192, dtype=torch.float16, cpu_target=CpuTarget(6, 0.6)),
    decode("C8", [32768], heads=8, kv_heads=1, variants=INVARIANT, cpu_target=CpuTarget(10, 0.5)),
]  # fmt: skip

# Timed only when they are named. A speed cliff would set apart E1 and E2, or any of E3 to E6.
CLIFF_ROWS = [
    decode("E1", [2048], capacity=2560),
    decode("E2", [2048], capacity=131072),
    *(decode(f"E{3 + step}", [32768], queries=2**step) for step in range(4)),
]


MOST_SEQUENCES = 1 << 24
DTYPES = ("bfloat16", "float16", "float32", "float64")
DTYPE_ALIASES = {
    "bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32",
    "float": "float32", "fp64": "float64", "double": "float64",
}  # fmt: skip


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
        choice("kv", FORMATS),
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
    row = Row(
        title, [queries] * batch, [number("skv", queries)] * batch,
        heads=number("heads", 32), kv_heads=number("kv_heads", 8), dim=dim, v_dim=number("dv", dim),
        dtype=getattr(torch, dtype), formats=formats, causal=flag("causal", "1"),
        capacity=number("capacity", 0) or None, page_size=number("page_size", 0) or None,
    )  # fmt: skip
    options = {
        "num_splits": number("num_splits", 0),
        "batch_invariant": flag("batch_invariant", "0"),
        "kernel": words.pop("kernel", None),
    }
    if words:
        raise ValueError(f"unknown names in the shape: {', '.join(words)}")
    if min(batch, queries, *row.kv_lens[:1], row.heads, row.kv_heads, row.dim, row.v_dim) < 1:
        raise ValueError(f"every extent must be at least 1, got {text!r}")
    if row.heads % row.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, {row.kv_heads}, got {row.heads}")
    if row.capacity and row.capacity < row.kv_lens[0]:
        raise ValueError(f"capacity must be at least skv, got {row.capacity}")
    return replace(row, options={name: value for name, value in options.items() if value})
