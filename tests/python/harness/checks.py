"""Runs a call with guards and poison in place, and holds it to the contract's bounds."""

import contextlib
import math

import pytest
import torch

import rapt
from harness.memory import Guarded, is_poison, poison_next_allocations
from harness.reference import heads_first, reference

BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
PRECISIONS = BOUNDS | {torch.float8_e4m3fn: 4e-2}

# The bounds are on a norm over many values. The worst of a million rows, some a single value wide,
# lies several deviations out; a wrong key or weight is off by far more.
ROW_ALLOWANCE = 3
# A dominant sink can push outputs into float16's subnormals, where no relative bound can hold.
SMALLEST_OUTPUT = 1e-4
UNDERFLOW = 1e-150  # below this, the reference takes a row for empty, as its squares vanish
LSE_ROUNDING = {torch.float32: 1e-6, torch.float64: 2e-15}


def data_of(operand):
    return operand.data if isinstance(operand, rapt.Quantized) else operand


def default_out_dtype(q):
    return torch.bfloat16 if isinstance(q, rapt.Quantized) else q.dtype


def guarded_out(q, v, dtype=None, style="compact"):
    shape = (*data_of(q).shape[:-1], data_of(v).shape[-1])
    return Guarded(shape, dtype or default_out_dtype(q), data_of(q).device, style)


def assert_guards_whole(**buffers):
    for name, guarded in buffers.items():
        broken = guarded.broken_guards()
        assert not broken, f"wrote {len(broken)} elements outside {name}, at offsets {broken[:4]}"


def attend(kernel, q, k, v, *, out_style="compact", guarded=None, **options):
    """(out, lse) from `kernel`, or from the default dispatch if that is None."""
    guarded = guarded or guarded_out(q, v, options.get("out_dtype"), out_style)
    name = kernel.name if kernel else None
    options = dict(options, kernel=name, return_lse=True, out=guarded.tensor)
    plan = rapt.explain(q, k, v, **options)
    assert name in (None, plan.kernel), f"{plan.kernel} ran in place of {name}"
    lse_bytes = math.prod(data_of(q).shape[:-1]) * max(data_of(q).element_size(), 4)
    poison_next_allocations(data_of(q).device, lse_bytes, plan.workspace_bytes)
    _, lse = rapt.attention(q, k, v, **options)
    assert_guards_whole(out=guarded)
    return guarded.tensor, lse


def spans(indices):
    """[0, 1, 2, 7] as '0-2,7'."""
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    words = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    return ",".join(words[:5]) + (f",..{runs[-1][1]}" if len(words) > 5 else "")


def where(bad):
    """Names the places at which a (head, row[, dim]) tensor is true."""
    places = bad.nonzero()
    axes = zip(("heads", "rows", "dims"), places.T, strict=False)
    return " ".join(f"{axis}={spans(indices.unique().tolist())}" for axis, indices in axes)


class Comparison:
    """One sequence against its reference. Nothing leaves the device until `figures` is read."""

    def __init__(self, expected, out, lse, bound):
        self.expected, self.out, self.lse, self.bound = expected, out, lse, bound
        self.error = out.double() - expected.out
        norm = expected.out.norm(dim=-1)
        empty = expected.typical == 0
        floor = SMALLEST_OUTPUT * math.sqrt(out.shape[-1])
        self.size = torch.maximum(norm, expected.typical).clamp(min=floor)
        self.row_errors = self.error.norm(dim=-1)
        allowed = (ROW_ALLOWANCE * bound * self.size).masked_fill(empty, UNDERFLOW)
        self.bad_rows = ~(self.row_errors <= allowed)
        lse_allowed = ROW_ALLOWANCE * bound + LSE_ROUNDING[lse.dtype] * expected.lse.abs()
        close = ((lse - expected.lse).abs() <= lse_allowed) & expected.lse.isfinite()
        self.bad_lse = ~(close | (lse == expected.lse))
        self.figures = torch.stack([
            self.bad_rows.sum().double(), self.bad_lse.sum().double(),
            self.row_errors.norm(), self.size.norm(), norm.clamp(min=floor).norm(),
        ])  # fmt: skip

    def describe_rows(self):
        per_value = ROW_ALLOWANCE * self.bound * self.size / math.sqrt(self.out.shape[-1])
        bad = self.bad_rows[..., None] & ~(self.error.abs() <= per_value[..., None])
        bad = bad if bad.any() else self.bad_rows[..., None] & (self.error != 0)
        first = tuple(bad.nonzero()[0].tolist())
        worst = (self.row_errors / self.size).nan_to_num(0).max().item()
        unwritten = int(is_poison(self.out).sum())
        return (
            f"out wrong in {int(self.bad_rows.sum())}/{self.bad_rows.numel()} rows, {where(bad)} "
            f"worst={worst:.1e} unwritten={unwritten} nan={int(self.out.isnan().sum()) - unwritten}"
            f" at{first} got {self.out[first]:.5g} want {self.expected.out[first]:.5g}"
        )

    def describe_lse(self):
        first = tuple(self.bad_lse.nonzero()[0].tolist())
        return (
            f"lse wrong in {int(self.bad_lse.sum())} rows, {where(self.bad_lse)} "
            f"at{first} got {self.lse[first]:.7g} want {self.expected.lse[first]:.7g}"
        )


def find_faults(out, lse, q, k, v, *, precision=None, results=None, **options):
    """What is wrong with a result whose `out` was poisoned beforehand, in words.

    `precision` is the type whose bound holds, if that is not q's. `lse` may be None.
    `results` spares working out the reference again.
    """
    layout = options.get("layout", "bhsd")
    bound = max(PRECISIONS[precision or q.dtype], BOUNDS[out.dtype])
    out = heads_first(out, layout)
    lse = lse[None] if layout == "thd" else lse  # only dense front ends give none
    lse_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    if lse is not None and (lse.shape != out.shape[:3] or lse.dtype != lse_dtype):
        return [f"lse is {lse.dtype} {tuple(lse.shape)}"]

    strays = ~is_poison(out)
    comparisons = []
    for expected in results or reference(q, k, v, **options):
        place = (expected.outer, slice(None), expected.rows)
        own_lse = expected.lse if lse is None else lse[place]
        comparisons.append(Comparison(expected, out[place], own_lse, bound))
        strays[place] = False
    faults = [f"wrote rows of no sequence, {where(strays[0])}"] if strays.any() else []
    if not comparisons:
        return faults

    figures = torch.stack([each.figures for each in comparisons]).cpu()
    bad_rows, bad_lse, errors, sizes, norms = figures.T
    v_dim = out.shape[-1]
    for name, bad, describe in (
        ("out", bad_rows, Comparison.describe_rows),
        ("lse", bad_lse, Comparison.describe_lse),
    ):
        if indices := bad.nonzero()[:, 0].tolist():
            detail = describe(comparisons[indices[0]])
            faults.append(f"{name} of seqs {spans(indices)}; seq {indices[0]}: {detail}")
    # A norm over a handful of values is luck; those sequences are held by their rows alone.
    if not faults and v_dim >= 8 and (over := (errors > bound * sizes).nonzero()[:, 0].tolist()):
        faults.append(f"seqs {spans(over)}: error {(errors / sizes)[over].max():.2e} > {bound}")
    if not faults and v_dim >= 32 and errors.norm() > bound * norms.norm():
        faults.append(f"error {errors.norm() / norms.norm():.2e} > {bound}")
    return faults


def assert_right(out, lse, q, k, v, **options):
    if faults := find_faults(out, lse, q, k, v, **options):
        pytest.fail(" | ".join(faults), pytrace=False)


def check(kernel, q, k, v, *, out_style="compact", **options):
    """Runs the call, holds it to the reference, and returns (out, lse)."""
    out, lse = attend(kernel, q, k, v, out_style=out_style, **options)
    assert_right(out, lse, q, k, v, **options)
    return out, lse


@contextlib.contextmanager
def reported_in_one_line(case):
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        kind = "" if isinstance(error, pytest.fail.Exception) else f"{type(error).__name__}: "
        message = f"{kind}{str(error).partition(chr(10))[0]} || {case}"
    else:
        return
    pytest.fail(message, pytrace=False)
