"""A legal problem as plain numbers."""

import dataclasses
from dataclasses import dataclass

import torch

from harness.memory import ALIGNED_STYLES, CONTIGUOUS_STYLES

BUCKET_DIMS = [(64, 64), (96, 96), (128, 128), (128, 128), (192, 128), (192, 192), (256, 256)]
BY_HEAD = ("tensor", "head", "sequence_head")
PUNCTUATION = str.maketrans("", "", " '")


@dataclass
class Case:
    q_lens: list
    kv_lens: list
    dtype: torch.dtype = torch.float16
    kv_heads: int = 1
    group: int = 1
    dim: int = 64
    v_dim: int = 64
    v_inside_k: bool = False  # v is a view of k's first columns
    layout: str = "bhsd"
    # How lengths are given: "full" (by a dense shape), "lens", "cu" or "cu+lens".
    q_form: str = "lens"
    kv_form: str = "lens"
    q_spare: int = 0  # unused rows after the longest (dense, paged) or last (packed) sequence
    kv_spare: int = 0
    spare_value: float | None = None  # what the unused memory of q, k and v holds, if not NaN
    page_size: int | None = None
    shared_prefix: int | None = None
    prefix_form: str = "number"  # or the type of a tensor
    strangers: list | tuple = ()  # sequences that break its promise, with pages of their own
    kv_starts: list | None = None
    scale: float | None = None
    causal: bool = False
    window: tuple = (-1, -1)
    q_offset: int | list | None = None
    softcap: float = 0.0
    alibi: str | None = None  # "head" or "sequence"
    sinks: bool = False
    head_dtype: torch.dtype = torch.float32  # of the sinks and the slopes
    mask: str | None = None  # "bool", the name of a float type, or "same" (q's type)
    mask_axes: str = "bhqk"  # those that are not broadcast
    mask_pattern: str = "random"  # or "tiles", "sparse", "open"
    qv: bool = False
    list_length: int | None = None  # of each list of `indices`
    index_block: tuple = (1, 1)
    list_axes: str = "bhq"  # those that are not broadcast
    list_pattern: str = "shuffled"  # or "sorted", "holes", "ragged"
    list_dtype: torch.dtype = torch.int32  # of the lists and the ranges
    ranges: str | None = None  # "chunks", "prefix", "far_apart", "random" or "extremes"
    range_axes: str = "bq"
    trend: int = 0  # how much the scores rise from the first key to the last
    num_splits: int | None = None
    batch_invariant: bool = False
    out_dtype: torch.dtype | None = None
    q_style: str = "compact"
    k_style: str = "compact"
    v_style: str = "compact"
    mask_style: str = "compact"
    out_style: str = "compact"
    lse_style: str = "compact"
    # Of q, k and v: None for `dtype`, one of BY_HEAD for FP8, or "dims" or "tokens" for MXFP8.
    # A number is the block of FP8 with scales for each row.
    forms: tuple = (None, None, None)
    elements: tuple = ("e4m3", "e4m3", "e4m3")
    qv_form: str | int | None = None  # its element is q's
    out_form: str | int | None = None  # as `forms`, but never "tokens"
    out_element: str = "e4m3"
    shift: int = 0  # q's first block is 2^shift times as large as drawn, and k's 2^-shift
    threads: int = 0  # on the CPU, where the plan follows their number
    seed: int = 0

    @property
    def batch(self):
        return len(self.q_lens)

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def needs(self):
        """What a kernel must take to run this."""
        named = {"qv": self.qv, "indices": self.list_length is not None, "key_ranges": self.ranges}
        styles = {self.q_style, self.k_style, self.v_style}
        return {
            "dtype": self.dtype,
            "dims": (self.dim, self.v_dim),
            "aligned": styles <= set(ALIGNED_STYLES),
            "contiguous": styles <= set(CONTIGUOUS_STYLES),
            "batch_invariant": self.batch_invariant,
            "options": [name for name, given in named.items() if given],
        }

    def __str__(self):
        """Every field that is not at its default, on one line."""
        words = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if isinstance(value, list) and len(value) > 8:
                value = f"{value[:4]}..x{len(value)},max{max(value)}"
            value = f"{value:.3g}" if isinstance(value, float) else str(value)
            words.append(f"{field.name}={value.translate(PUNCTUATION).removeprefix('torch.')}")
        return " ".join(words)
