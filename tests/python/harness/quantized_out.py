"""An 8-bit output between guard bytes, and how it is held to the bounds of a float32 one."""

import math
import random

import torch

import rapt
from harness.cases import BY_HEAD
from harness.checks import data_of
from harness.memory import Guarded, is_poison, poison, same_bits
from harness.quantized import ELEMENTS, block_factors, block_tops, owners_of_rows
from harness.reference import heads_first

SLACK = 1 + 2**-20  # for the float32 arithmetic of dividing by a scale


def draw_out_format(case, share):
    """Gives `share` of all cases an 8-bit output. It leaves the rest of a seed's case as it is."""
    rng = random.Random(f"out/{case.seed}/{case.dim}/{case.q_lens}")
    if rng.random() < share:
        case.out_form = rng.choice([*BY_HEAD, "dims", "dims", "dims", rng.choice([3, 64, 128])])
        case.out_element = rng.choice(["e4m3"] * 5 + ["e5m2"])
        case.out_dtype = None


class GuardedQuantized:
    """As `Guarded`, with a `tensor` that is a `rapt.Quantized`. `call` has q, v and the lengths."""

    def __init__(self, call, form, element="e4m3", style="compact", seed=0):
        call = dict.fromkeys(["q_lens", "cu_seqlens_q"]) | {"layout": "bhsd"} | call
        q, self.layout, self.form = data_of(call["q"]), call["layout"], form
        shape = (*q.shape[:-1], data_of(call["v"]).shape[-1])
        self.data = Guarded(shape, ELEMENTS[element], q.device, style)
        if form in BY_HEAD:
            self.owners, batch = owners_of_rows("q", call | {"q": q})
            extents = (batch, heads_first(q, self.layout).shape[1])
            self.scale = Guarded(
                extents[2 - BY_HEAD.index(form) :] or (1,), torch.float32, q.device
            )
            # Some results saturate, and some are subnormal.
            powers = torch.rand(
                self.scale.tensor.shape, generator=torch.Generator().manual_seed(seed)
            )
            self.given = 2 ** (6 * powers) / torch.finfo(ELEMENTS[element]).max
            self.scale.tensor.copy_(self.given)
            self.extents = extents
        else:
            self.block, dtype = (32, torch.uint8) if form == "dims" else (form, torch.float32)
            blocks = math.ceil(shape[-1] / self.block)
            self.scale = Guarded((*shape[:-1], blocks), dtype, q.device, style)

    @property
    def tensor(self):
        format = "mxfp8" if self.form == "dims" else "fp8"
        block = self.form if isinstance(self.form, int) else None
        return rapt.Quantized(self.data.tensor, self.scale.tensor, format, block=block)

    def move_to(self, device):
        self.data.move_to(device)
        self.scale.move_to(device)

    def broken_guards(self):
        return self.data.broken_guards() + self.scale.broken_guards()

    def has_bits_of(self, other):
        pairs = (self.data.tensor, other.data.tensor), (self.scale.tensor, other.scale.tensor)
        return all(same_bits(mine, theirs.to(mine.device)) for mine, theirs in pairs)

    def factors(self):
        """Of each element, heads first."""
        data, scale = self.data.tensor, self.scale.tensor
        if self.form not in BY_HEAD:
            return heads_first(block_factors(scale, -1, data.shape[-1], self.block), self.layout)
        assert same_bits(scale.cpu(), self.given), "wrote to the scales of the heads"
        heads = torch.arange(self.extents[1], device=data.device)[:, None, None]
        factors = scale.expand(self.extents)[self.owners.to(data.device), heads]
        return factors.expand(heads_first(data, self.layout).shape)

    def assert_scales_are_least(self):
        """A block's largest element shows whether a smaller scale would have done."""
        data, scale = self.data.tensor, self.scale.tensor
        tops, largest = block_tops(data.float(), -1, self.block), torch.finfo(data.dtype).max
        if self.form == "dims":
            right = (tops >= largest / 2) | (scale == 0)
        else:
            right = (tops == largest) | (scale == 2.0**-126) | ((tops <= 0) & (scale == 1))
        unwritten = is_poison(data).all(-1, keepdim=True)
        right = torch.where(unwritten, is_poison(scale), right)
        assert right.all(), f"{int((~right).sum())} wrong scales, first at {(~right).nonzero()[0]}"

    def unrounded(self, results):
        """In float32, the values nearest to the reference among those that round to this output.

        They must be as right as a float32 output, so rounding gets no tolerance of its own.
        """
        data, factors = heads_first(self.data.tensor, self.layout), self.factors().double()
        want = torch.zeros(data.shape, dtype=torch.float64, device=data.device)
        for expected in results:
            want[expected.outer, :, expected.rows] = expected.out
        if self.form not in BY_HEAD:
            self.assert_scales_are_least()
        low, high = rounding_interval(data, saturates=self.form in BY_HEAD)
        out = torch.empty(self.data.tensor.shape, device=data.device)
        nearest = heads_first(out, self.layout)
        nearest[:] = torch.minimum(torch.maximum(want, low * factors), high * factors)
        nearest[is_poison(data)] = poison(out.new_empty(()))
        return out


def rounding_interval(data, saturates):
    """The least and the largest number that round to each element. NaN where that is not finite."""
    steps = torch.arange(128, dtype=torch.uint8).view(data.dtype).double()
    finite = steps[steps.isfinite()]
    between = (finite[:-1] + finite[1:]) / 2
    low, high = torch.full((2, 128), math.nan, dtype=torch.float64)
    low[: len(finite)] = torch.cat([-between[:1] * SLACK, between / SLACK])
    high[: len(finite)] = torch.cat([between, finite[-1:] * (math.inf if saturates else 1)]) * SLACK
    bits = data.view(torch.uint8).long()
    return (torch.cat(pair).to(data.device)[bits] for pair in ((low, -high), (high, -low)))
