"""The standard workloads and their targets."""

import random
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rapt.bench.formats import RECORDS, Formats
from rapt.bench.results import CpuTarget

Options = dict[str, Any]
NO_WINDOW = (-1, -1)
MASKS = {
    "documents": "document mask",
    "padding": "padding mask",
    "bias": "bias",
    "head_bias": "a bias for each head",
}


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
    spare_rows: int = 0  # of a packed q, which no sequence owns
    page_size: int | None = None
    shared_prefix: int = 0  # keys that all sequences hold in the same pages
    token_innermost: str = ""  # "k" or "kv": which are stored with their tokens adjacent
    window: tuple[int, int] = NO_WINDOW
    mask: str | None = None  # one of MASKS
    mask_as_ranges: bool = False  # rapt gets the documents as `key_ranges`
    listed: int = 0  # the entries of each list, for dense queries that are not causal
    index_block: tuple[int, int] = (1, 1)
    options: Options = field(default_factory=dict)
    variants: tuple[Options, ...] = ()  # further options, each timed as a contender of its own
    host_time: bool = False  # time the Python call, and not the work
    after_matmul: bool = False  # on a GPU, time what the call adds to a matmul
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
    def equal_lengths(self) -> bool:
        return len(set(self.q_lens)) == len(set(self.kv_lens)) == 1

    @property
    def windowed(self) -> bool:
        return self.window != NO_WINDOW

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees before and after its own position."""
        most = max(self.q_lens) + max(self.kv_lens)
        left, right = (most if side < 0 else side for side in self.window)
        return left, 0 if self.causal else right


def geometric(count: int, first: int, last: int) -> list[int]:
    """Lengths in equal ratios, shuffled."""
    if count < 2 or first == last:
        return [last] * count
    lens = [round(first * (last / first) ** (index / (count - 1))) for index in range(count)]
    random.Random(0).shuffle(lens)
    return lens


def prefill(name: str, batch: int, tokens: int, **rest: Any) -> Row:
    return Row(name, [tokens] * batch, [tokens] * batch, **rest)


def decode(name: str, kv_lens: list[int], queries: int = 1, **rest: Any) -> Row:
    if "page_size" not in rest:
        rest.setdefault("capacity", max(kv_lens))
    return Row(name, [queries] * len(kv_lens), kv_lens, **rest)


def step(name: str, chunk: tuple[int, int] | None, decodes: list[int], **rest: Any) -> Row:
    """A server's step: a chunk of (queries, keys), and decodes over their keys."""
    q_lens, kv_lens = zip(
        *([chunk] if chunk else []), *((1, keys) for keys in decodes), strict=True
    )
    return Row(name, list(q_lens), list(kv_lens), **{"packed": True, "page_size": 16, **rest})


def encoder(heads: int, dim: int) -> Options:
    return {"heads": heads, "kv_heads": heads, "dim": dim, "v_dim": dim, "causal": False}


INVARIANT: tuple[Options, ...] = ({"batch_invariant": True},)
UNSPLIT: tuple[Options, ...] = ({"num_splits": 1},)
FP8 = Formats("fp8", "fp8")
MXFP8 = Formats("mxfp8", "mxfp8", v_along_tokens=True)
MLA: Options = {"kv_heads": 1, "dim": 576, "v_dim": 512, "v_inside_k": True}
LATENT: Options = MLA | {"page_size": 64}
TOP_K: Options = MLA | {"heads": 128, "causal": False, "listed": 2048}
VIDEO = encoder(16, 128)
WIDE: Options = {"dim": 512, "v_dim": 512}
RAGGED_PROMPTS = geometric(32, 32, 4096)
SHORT_TEXTS = geometric(512, 8, 128)
SHORT_DECODE = decode("D7", [256], capacity=32768, after_matmul=True, target_us=5.5)
MIXED_STEP = step("T2", (512, 4096), geometric(64, 256, 16384), target_us=370)

GPU_ROWS = [
    prefill("P1", 2, 8192, target_us=1420),
    prefill("P2", 2, 8192, heads=16, kv_heads=16, causal=False, target_us=1400),
    prefill("P3", 16, 1024, variants=INVARIANT, target_us=235),
    prefill("P4", 1, 4096, heads=128, kv_heads=128, dim=192, target_us=940),
    prefill("P5", 1, 8192, heads=64, dim=64, v_dim=64, target_us=875),
    prefill("P6", 1, 8192, heads=16, dim=256, v_dim=256, target_us=685),
    Row("S1", [128], [32768], variants=UNSPLIT + INVARIANT, target_us=101),
    Row("T1", RAGGED_PROMPTS, RAGGED_PROMPTS, packed=True, target_us=790),
    replace(MIXED_STEP, variants=INVARIANT),
    step("R1", None, [4096] * 64, page_size=1, target_us=357),
    step("R2", (2048, 16384), [], page_size=1, target_us=750),
    step("R3", (2048, 16384), [], target_us=720),
    step("R4", (2048, 16384), [], formats=Formats(kv="fp8"), target_us=780),
    step("R5", None, [8192 + 256] * 64, shared_prefix=8192, target_us=85),
    replace(MIXED_STEP, name="R6"),
    step("R7", (40, 600), geometric(8, 100, 1500), after_matmul=True, target_us=16),
    Row(
        "R8", [200] + [0] * 255, [8192] + [0] * 255, packed=True, page_size=16, spare_rows=56,
        target_us=65,
    ),
    step(
        "R9", None, geometric(4, 500, 4000), options=INVARIANT[0], after_matmul=True, target_us=21
    ),
    prefill("V1", 1, 4608, **encoder(24, 128), target_us=346),
    Row("V2", [4096] * 8, [77] * 8, **encoder(10, 64), dtype=torch.float16, target_us=38),
    prefill("V3", 8, 4096, **encoder(8, 40), dtype=torch.float16, target_us=443),
    prefill("V4", 256, 197, **encoder(12, 64), target_us=140),
    prefill("V5", 32, 729, **encoder(16, 72), target_us=200),
    prefill("V6", 256, 64, **encoder(16, 80), packed=True, target_us=72),
    prefill("V7", 2048, 49, **encoder(4, 32), mask="head_bias", target_us=65),
    prefill("V8", 64, 512, **encoder(12, 64), mask="padding", target_us=120),
    Row("V9", SHORT_TEXTS, SHORT_TEXTS, **encoder(12, 32), packed=True, target_us=50),
    prefill("F1", 32, 512, **encoder(12, 64), dtype=torch.float32, target_us=320),
    prefill("F2", 2, 2048, dtype=torch.float32, target_us=650),
    decode("F3", [4096] * 16, dtype=torch.float32, target_us=190),
    prefill("M1", 1, 8192, kv_heads=32, causal=False, mask="documents", target_us=256),
    prefill("M2", 1, 8192, kv_heads=32, causal=False, mask="bias", target_us=2100),
    prefill("M3", 1, 8192, kv_heads=32, causal=False, mask="documents", mask_as_ranges=True),
    prefill("B1", 1, 32768, **VIDEO),
    prefill("B2", 1, 32768, **VIDEO, listed=26, index_block=(128, 128)),
    decode("D1", [2048], capacity=8192, after_matmul=True, target_us=9.4),
    decode("D2", [32768], variants=INVARIANT, target_us=47),
    decode("D3", [4096] * 32, variants=INVARIANT, target_us=175),
    decode("D4", geometric(32, 64, 32768), variants=INVARIANT, target_us=247),
    decode("D5", [8192] * 8, queries=4, heads=64, target_us=94),
    decode("D6", [4096] * 64, page_size=16, target_us=352),
    SHORT_DECODE,
    decode("D8", [32768], after_matmul=True, target_us=51.5),
    prefill("Q1", 2, 8192, formats=FP8, target_us=1120),
    prefill("Q2", 1, 4096, heads=128, kv_heads=128, dim=192, formats=FP8, target_us=690),
    decode("Q3", [4096] * 32, formats=FP8, target_us=93),
    prefill("X1", 1, 4096, heads=128, kv_heads=128, dim=192, formats=MXFP8, target_us=820),
    decode("X2", [4096] * 32, formats=Formats(kv="mxfp8"), target_us=98),
    decode("L1", [4096] * 128, heads=128, **LATENT, target_us=255),
    decode("L2", [4096] * 128, heads=16, **LATENT, target_us=208),
    decode("L3", geometric(64, 256, 32768), queries=2, heads=128, **LATENT, target_us=410),
    decode("L4", [32768], heads=128, **LATENT, target_us=32),
    Row("K1", [4096], [32768], **TOP_K, target_us=3700),
    Row("K2", [2] * 128, [16384] * 128, **TOP_K, formats=Formats(kv=RECORDS), target_us=385),
    prefill("W1", 1, 8192, heads=16, kv_heads=2, **WIDE, target_us=1900),
    decode("W2", [8192] * 16, heads=16, kv_heads=2, **WIDE, target_us=185),
    prefill("W3", 1, 16384, heads=1, kv_heads=1, causal=False, **WIDE, target_us=1000),
    replace(SHORT_DECODE, name="H1", host_time=True, after_matmul=False, target_us=12),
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
    decode("CL", [4096] * 4, heads=16, **LATENT),
    Row("CK", [16], [32768], **TOP_K),
]  # fmt: skip

# Timed only when they are named. A speed cliff would set apart E1 and E2, or any of E3 to E6.
CLIFF_ROWS = [
    decode("E1", [2048], capacity=2560),
    decode("E2", [2048], capacity=131072),
    *(decode(f"E{3 + power}", [32768], queries=2**power) for power in range(4)),
]
