"""The standard workloads and their targets."""

import random
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from rapt.bench.formats import RECORDS, Formats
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
    mask_as_ranges: bool = False  # rapt gets the documents as `key_ranges`
    listed: int = 0  # the entries of each list, for dense queries that are not causal
    index_block: tuple[int, int] = (1, 1)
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
MLA: Options = {"kv_heads": 1, "dim": 576, "v_dim": 512, "v_inside_k": True}
LATENT: Options = MLA | {"page_size": 64}
TOP_K: Options = MLA | {"heads": 128, "causal": False, "listed": 2048}
VIDEO: Options = {"heads": 16, "kv_heads": 16, "causal": False}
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
    prefill("M3", 1, 8192, kv_heads=32, causal=False, mask="documents", mask_as_ranges=True),
    prefill("B1", 1, 32768, **VIDEO),
    prefill("B2", 1, 32768, **VIDEO, listed=26, index_block=(128, 128)),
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
    Row("K1", [4096], [32768], **TOP_K, target_us=3700),
    Row("K2", [2] * 128, [16384] * 128, **TOP_K, formats=Formats(kv=RECORDS), target_us=385),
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
    decode("CL", [4096] * 4, heads=16, **LATENT),
    Row("CK", [16], [32768], **TOP_K),
]  # fmt: skip

# Timed only when they are named. A speed cliff would set apart E1 and E2, or any of E3 to E6.
CLIFF_ROWS = [
    decode("E1", [2048], capacity=2560),
    decode("E2", [2048], capacity=131072),
    *(decode(f"E{3 + step}", [32768], queries=2**step) for step in range(4)),
]
