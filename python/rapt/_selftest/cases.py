"""The calls that each kernel is given: each head size, type, storage, option and format."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import cycle, product
from typing import Any, Literal

Lengths = tuple[tuple[int, int], ...]  # each sequence's queries and keys

# No length is a whole number of any kernel's tiles.
PREFILL: Lengths = ((141, 301), (37, 37))
DECODE: Lengths = ((1, 700), (1, 70))
FEW_QUERIES: Lengths = ((3, 500), (1, 1), (4, 2))
AFTER_A_PREFIX: Lengths = ((1, 500), (3, 170), (1, 20), (2, 290))
MANY_SEQUENCES: Lengths = tuple((1 + index % 9, 1 + 37 * index % 150) for index in range(160))


@dataclass(frozen=True)
class Case:
    lengths: Lengths = PREFILL
    dtype: str = "bfloat16"
    dim: int = 128
    v_dim: int = 128
    v_inside_k: bool = False  # v is a view of k's first columns
    heads: int = 4
    kv_heads: int = 2
    # "dense" has no length tensors: its sequences all have the first one's lengths.
    storage: Literal["dense", "padded", "packed", "paged"] = "dense"
    page_size: int = 16
    shared_prefix: int = 0  # the pages that hold so many keys are the first sequence's
    head_major: bool = False
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    mask: Literal["boolean", "bias"] | None = None
    alibi: bool = False
    sinks: bool = False
    option_dtype: str | None = None  # of a bias, slopes and sinks, in place of their default types
    num_splits: int | None = None
    batch_invariant: bool = False
    format: Literal["fp8", "mxfp8"] | None = None  # of k and v
    block: int | None = None  # of "fp8", in place of a scale for each head
    element: str = "e4m3"
    quantized_q: bool = False
    q_deviation: float = 1.0
    v_blocked_along_tokens: bool = False
    unquantized_k: bool = False
    qv: bool = False
    listed: int | None = None  # the entries of each list of `indices`
    index_block: tuple[int, int] = (1, 1)
    key_ranges: bool = False
    out_format: Literal["fp8", "mxfp8"] | None = None

    @property
    def precision(self) -> str:
        """The type whose bound holds."""
        return "8-bit" if self.quantized_q or self.out_format else self.dtype

    def __str__(self) -> str:
        queries, keys = self.lengths[0]
        changed = [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)
            if field.name not in ("lengths", "dtype") and getattr(self, field.name) != field.default
        ]
        return " ".join([f"{queries} queries over {keys} keys in {self.dtype}", *changed])


HEAD_SIZES = ((64, 64), (96, 96), (128, 128), (192, 128), (256, 256))
WIDE_HEAD_SIZES = ((320, 256), (384, 384), (512, 512), (576, 576))
LATENT = Case(
    DECODE, dim=576, v_dim=512, v_inside_k=True, kv_heads=1, storage="paged", page_size=64
)
LATENT_WITH_QV = replace(LATENT, dim=64, v_inside_k=False, qv=True)
RECORDS: dict[str, Any] = {"format": "fp8", "block": 128, "unquantized_k": True}  # DeepSeek's
# Tensor-core kernels have separate code for calls with any of these.
SCORE_MODIFIERS: tuple[dict[str, Any], ...] = (
    {"softcap": 3.0},
    {"mask": "boolean", "causal": False},
    {"alibi": True},
)
OPTIONS: tuple[dict[str, Any], ...] = (
    {"storage": "padded", "head_major": True},
    {"storage": "packed"},
    {"storage": "paged"},
    {"storage": "paged", "page_size": 3},
    {"causal": False, "heads": 2},
    {"window": (100, 0), "sinks": True, "storage": "packed"},
    {"mask": "bias", "storage": "padded"},
    {"mask": "bias", "sinks": True, "option_dtype": "float16"},
    {"mask": "bias", "alibi": True, "option_dtype": "float64", "storage": "padded"},
    {"num_splits": 3, "sinks": True},
    {"num_splits": 3, "sinks": True, "alibi": True, "option_dtype": "bfloat16"},
    {"batch_invariant": True, "storage": "padded"},
    {"dim": 40, "v_dim": 72},
    {"dim": 37, "v_dim": 100},
    {"dim": 100, "v_dim": 19, "storage": "paged"},
)


def variants(base: Case) -> Iterator[Case]:
    modifiers = cycle(SCORE_MODIFIERS)
    for dim, v_dim in HEAD_SIZES:
        for scores in ({}, next(modifiers)):
            yield replace(base, dim=dim, v_dim=v_dim, **scores)


def eight_bit_cases(lengths: Lengths) -> Iterator[Case]:
    for base in (Case(lengths, format="fp8"), Case(lengths, format="mxfp8")):
        for quantized_q in (False, True):
            form = replace(base, quantized_q=quantized_q)
            yield from variants(form)
            yield replace(form, element="e5m2", storage="packed")
            yield replace(form, dtype="float16", storage="paged")
            if form.format == "mxfp8":
                form = replace(form, v_blocked_along_tokens=True)
                yield from (replace(form, dim=dim, v_dim=dim) for dim in (64, 128, 256))
                yield replace(form, dim=192, storage="padded")
    yield Case(lengths, dim=100, v_dim=19, storage="paged", format="fp8")
    blocks = Case(lengths, format="fp8", block=128)
    yield replace(blocks, dim=512, v_dim=512, heads=2, kv_heads=1, storage="paged")
    yield replace(blocks, storage="paged")
    yield replace(blocks, block=48, quantized_q=True, storage="packed")


def quantized_out_cases(lengths: Lengths) -> Iterator[Case]:
    for base in (Case(lengths, out_format="fp8"), Case(lengths, out_format="mxfp8")):
        yield base
        yield replace(base, dim=64, v_dim=64, storage="padded", num_splits=3, sinks=True)
        yield replace(base, dim=256, v_dim=256, storage="paged", format="fp8")
        yield replace(base, v_dim=72, storage="packed")


def wide_cases(lengths: Lengths) -> Iterator[Case]:
    for dim, v_dim in WIDE_HEAD_SIZES:
        yield Case(lengths, dim=dim, v_dim=v_dim, heads=2, kv_heads=1)
    yield Case(lengths, "float16", dim=512, v_dim=512, heads=1, kv_heads=1, softcap=3.0)


def sparse_cases(lengths: Lengths) -> Iterator[Case]:
    base = Case(lengths)
    for dim, v_dim in HEAD_SIZES:
        yield replace(base, dim=dim, v_dim=v_dim, key_ranges=True, causal=dim > 96)
    yield replace(base, key_ranges=True, storage="packed", softcap=3.0, num_splits=2)
    yield replace(base, listed=150, storage="packed", dtype="float16")
    yield replace(base, listed=40, index_block=(3, 5), storage="paged", alibi=True)
    yield replace(base, listed=150, storage="padded", mask="bias")
    for dim, v_dim in ((64, 64), (128, 128), (192, 128)):
        yield replace(base, dim=dim, v_dim=v_dim, listed=2, index_block=(128, 128))
    yield replace(base, listed=2, index_block=(128, 128), key_ranges=True, storage="padded")


def float32_cases(lengths: Lengths) -> Iterator[Case]:
    base = Case(lengths, "float32")
    yield replace(base, dim=32, v_dim=32, storage="packed", softcap=3.0)
    yield replace(base, dim=64, v_dim=64, storage="paged", sinks=True)
    yield replace(base, softcap=3.0)
    yield replace(base, dim=192, storage="padded", key_ranges=True, num_splits=2)
    yield replace(base, dim=320, v_dim=288, heads=2, kv_heads=1)


def latent_cases() -> Iterator[Case]:
    for heads in (16, 128):
        yield replace(LATENT, heads=heads)
        yield replace(LATENT, heads=heads, listed=200)
        yield replace(LATENT_WITH_QV, heads=heads)
        yield replace(LATENT_WITH_QV, heads=heads, listed=200, **RECORDS)
    yield replace(LATENT_WITH_QV, lengths=PREFILL, v_dim=256, dtype="float16", storage="packed")
    yield replace(LATENT, v_inside_k=False, format="fp8", block=576, quantized_q=True)


def prefix_cases() -> Iterator[Case]:
    base = Case(AFTER_A_PREFIX, storage="paged", shared_prefix=150)
    yield replace(base, sinks=True)
    yield replace(base, dtype="float16", page_size=3, softcap=3.0, head_major=True)
    yield replace(base, format="fp8")
    yield replace(LATENT_WITH_QV, lengths=AFTER_A_PREFIX, heads=16, shared_prefix=128)


def all_cases() -> Iterator[Case]:
    for lengths in (PREFILL, DECODE):
        for dtype in ("bfloat16", "float16"):
            yield from variants(Case(lengths, dtype))
        yield from (Case(lengths, **options) for options in OPTIONS)
        yield Case(lengths, "float16", mask="bias", sinks=True, option_dtype="bfloat16")
        for dtype, scores in product(("float32", "float64"), ({}, SCORE_MODIFIERS[0])):
            yield Case(lengths, dtype, dim=37, v_dim=64, storage="padded", **scores)
        yield from float32_cases(lengths)
        yield from wide_cases(lengths)
        yield from eight_bit_cases(lengths)
        yield Case(lengths, format="fp8", block=64, storage="paged")
        yield from quantized_out_cases(lengths)
        yield from sparse_cases(lengths)
    yield from latent_cases()
    yield from prefix_cases()
    yield Case(FEW_QUERIES, storage="padded", heads=16)
    for dtype, dim, heads in product(("bfloat16", "float16"), (64, 128), (4, 24)):
        yield Case(((1, 250),), dtype, dim, dim, heads=heads, storage="padded")
    yield from (Case((*DECODE, *PREFILL), storage=storage) for storage in ("packed", "paged"))
    for dtype in ("bfloat16", "float16"):
        yield Case(MANY_SEQUENCES, dtype, storage="padded", dim=32, v_dim=32, mask="bias")
    for dtype in ("bfloat16", "float16"):  # one step of keys
        yield Case(((100, 100),) * 2, dtype)
    yield Case(PREFILL, dim=251, v_dim=131)
    # Chunks whose keys are worth splitting, in whole pages and so with no NaN beside them.
    yield Case(((70, 2560), (40, 1024)), dim=64, v_dim=64, storage="paged", sinks=True)
    yield Case(((530, 2700), (40, 900)), dim=64, v_dim=64, heads=2, kv_heads=1, storage="packed")
    # More tiles than a GPU has multiprocessors.
    yield Case(MANY_SEQUENCES, storage="packed", dim=64, v_dim=64)


def trial_cases(on_gpu: bool) -> dict[str, Case]:
    """Calls of many waves, which also take long enough to be timed, by their names."""
    scale = 16 if on_gpu else 1

    def scaled(*lengths: tuple[int, int]) -> Lengths:
        return tuple((queries * scale + 3, keys * scale + 3) for queries, keys in lengths)

    prompt = Case(scaled((500, 500)), heads=2 * scale, kv_heads=max(scale // 2, 1))
    packed = replace(prompt, lengths=scaled((300, 300), (9, 9), (190, 190)), storage="packed")
    paged = replace(prompt, storage="paged", page_size=64)
    mxfp8 = replace(prompt, format="mxfp8", quantized_q=True, v_blocked_along_tokens=True)
    return {
        "a prompt": prompt,
        "float16, head size 64, no mask": replace(
            prompt, dtype="float16", dim=64, v_dim=64, causal=False
        ),
        "packed prompts, 192/128": replace(packed, dim=192),
        "packed prompts, a window, sinks": replace(packed, window=(128 * scale, 0), sinks=True),
        "a chunk over pages": replace(paged, lengths=scaled((30, 2000))),
        "decodes over pages": replace(paged, lengths=((1, 250 * scale),) * scale),
        "FP8": replace(prompt, format="fp8", quantized_q=True),
        "MXFP8": mxfp8,
        "MXFP8, 192/128": replace(mxfp8, dim=192),
    }
