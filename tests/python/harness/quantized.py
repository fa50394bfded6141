"""8-bit tensors made and read by PyTorch and ml_dtypes alone, and a check of attention on them."""

import dataclasses
import math

import ml_dtypes
import numpy as np
import torch

import rapt
from harness.cases import BY_HEAD
from harness.checks import assert_right, attend, default_out_dtype
from harness.kernels import KERNELS
from harness.memory import restrided
from harness.reference import heads_first, locate

ELEMENTS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
NUMPY_ELEMENTS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0}
TOKEN_AXES = {"bhsd": -2, "bshd": -3, "thd": -3}
QUANTIZED_KERNELS = [each for each in KERNELS if each.eight_bits]


def fp8_bits_of(quantized):
    return quantized.data.view(torch.uint8)


def block_tops(x, axis, block=32):
    """The largest finite magnitude of each block; -1 where it has no finite value."""
    magnitudes = torch.where(x.isfinite(), x.abs(), -1).movedim(axis, -1).double()
    count = math.ceil(x.shape[axis] / block)
    padded = torch.nn.functional.pad(magnitudes, (0, block * count - x.shape[axis]), value=-1)
    return padded.unflatten(-1, (count, block)).amax(-1).movedim(-1, axis)


def block_factors(scale, axis, length, block=32):
    """The float32 factor of each element, from E8M0 bytes or from floats."""
    factors = scale.float()
    if scale.dtype == torch.uint8:
        table = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        factors = torch.from_numpy(table).to(scale.device)[scale.long()]
    return factors.repeat_interleave(block, axis).narrow(axis, 0, length)


def values_of(operand):
    """The values of blocks, or of FP8 with one scale, in float32. A float tensor is its own."""
    if not isinstance(operand, rapt.Quantized):
        return operand
    data, axis = operand.data.float(), operand.block_axis
    if operand.format == "fp8" and not operand.block:
        return data * operand.scale
    return data * block_factors(operand.scale, axis, data.shape[axis], operand.block or 32)


def block_scales(x, element, axis, rounding="up", block=32):
    top = block_tops(x, axis, block).cpu().clamp(min=2.0**-200)
    if rounding == "up":
        fraction, exponent = torch.frexp(top / LARGEST[element])
        power = exponent - (fraction == 0.5).int()
    else:
        power = torch.frexp(top).exponent - math.frexp(LARGEST[element])[1]
    return (power + 127).clamp(min=0).to(x.device, torch.uint8)


def to_fp8_bits(x, factors, element):
    """Finite values saturate."""
    x, largest = x.float().cpu(), LARGEST[element]
    scaled = torch.where(x.isfinite(), (x / factors.cpu()).clamp(-largest, largest), x)
    with np.errstate(invalid="ignore"):
        bits = scaled.contiguous().numpy().astype(NUMPY_ELEMENTS[element]).view(np.uint8)
    return torch.from_numpy(bits).to(factors.device)


def stored(bits, element, style):
    return restrided(bits, style).view(ELEMENTS[element])


def owners_of_rows(name, arguments):
    """(outer, 1, tokens, 1): the sequence of each stored row of q, k or v; and their count."""
    view = heads_first(arguments[name], arguments["layout"])
    owners = torch.zeros(view.shape[0], 1, view.shape[2], 1, dtype=torch.long)
    if name in ("k", "v") and arguments["page_table"] is not None:
        table = arguments["page_table"].cpu().long()
        for index, pages in enumerate(table):
            owners[pages[pages >= 0]] = index
        return owners.to(view.device), len(table)
    side = "kv" if name in ("k", "v") else "q"
    lengths = arguments[f"{side}_lens"], arguments[f"cu_seqlens_{side}"]
    places = locate(view, arguments["layout"] == "thd", *lengths)
    for index, (outer, first, length) in enumerate(places):
        owners[outer, :, first : first + length] = index
    return owners.to(view.device), len(places)


def by_head(name, arguments, element, rank, style, generator):
    """One of q, k and v as "fp8" with a scale of `rank` axes, and its values."""
    x, layout = arguments[name], arguments["layout"]
    owners, batch = owners_of_rows(name, arguments)
    heads = heads_first(x, layout).shape[1]
    scale = 2 ** (-3 - 3 * torch.rand((batch, heads)[2 - rank :], generator=generator)).to(x.device)
    factors = torch.empty(x.shape, device=x.device)
    head_numbers = torch.arange(heads, device=x.device)[:, None, None]
    heads_first(factors, layout)[:] = scale.expand(batch, heads)[owners, head_numbers]
    if rank == 2 and "indices" not in arguments:  # lists may leave a sequence no finite key
        used = heads_first(x, layout).isfinite().any(-1, keepdim=True).any(1, keepdim=True)
        scale[~torch.isin(torch.arange(batch, device=x.device), owners[used])] = math.nan
    data = stored(to_fp8_bits(x, factors, element), element, style)
    scale = restrided(scale, style) if rank else restrided(scale[None], "compact")[0]
    return rapt.Quantized(data, scale, "fp8"), data.float() * factors


def by_block(x, element, axis, style, generator, first_block_shift=0):
    """x as "mxfp8", and its values. Neighbouring scales differ, and unused ones are NaN."""
    scale = block_scales(x, element, axis)
    scale += torch.randint(3, scale.shape, generator=generator, dtype=torch.uint8).to(x.device)
    data = stored(
        to_fp8_bits(x, block_factors(scale, axis, x.shape[axis]), element), element, style
    )
    scale[..., :1] = (scale[..., :1].int() + first_block_shift).clamp(min=0)
    scale[block_tops(x, axis) < 0] = 255
    quantized = rapt.Quantized(data, restrided(scale, style), "mxfp8", block_axis=axis)
    return quantized, data.float() * block_factors(scale, axis, x.shape[axis])


def by_fp8_block(x, element, block, style, generator, scale_dtype=torch.float32):
    """x as "fp8" with `block`, and its values. Neighbouring scales differ; unused ones are NaN."""
    tops = block_tops(x, -1, block)
    room = 1 + 3 * torch.rand(tops.shape, generator=generator).to(x.device)
    if scale_dtype == torch.uint8:
        scale = block_scales(x, element, -1, block=block) + room.to(torch.uint8)
    else:
        scale = (tops / LARGEST[element] * room).clamp(min=2**-14).to(scale_dtype)
    bits = to_fp8_bits(x, block_factors(scale, -1, x.shape[-1], block), element)
    scale[tops < 0] = 255 if scale_dtype == torch.uint8 else math.nan
    data = stored(bits, element, style)
    quantized = rapt.Quantized(data, restrided(scale, style), "fp8", block=block)
    return quantized, values_of(quantized)


def in_form(case, arguments, name, form, element, generator, shift=0):
    """One operand in a format, and its values."""
    x, style = arguments[name], getattr(case, "k_style" if name == "qv" else f"{name}_style")
    if form is None:
        return x, x
    if isinstance(form, int):
        return by_fp8_block(x, element, form, style, generator)
    if form in BY_HEAD:
        return by_head(name, arguments, element, BY_HEAD.index(form), style, generator)
    axis = -1 if form == "dims" else TOKEN_AXES[case.layout]
    return by_block(x, element, axis, style, generator, shift)


def first_columns(k, count):
    """A view of a `Quantized` whose blocks, if it has any, run along its rows."""
    block = k.block or (32 if k.format == "mxfp8" else None)
    scale = k.scale[..., : math.ceil(count / block)] if block else k.scale
    return dataclasses.replace(k, data=k.data[..., :count], scale=scale)


def quantized_operands(case, arguments):
    """q, k and v in the case's formats; and their values."""
    generator, pairs = torch.Generator().manual_seed(case.seed), []
    shifts = (case.shift, -case.shift, 0)
    for name, form, element, shift in zip("qkv", case.forms, case.elements, shifts, strict=True):
        if name == "v" and form and case.v_inside_k:
            k, values = pairs[1]
            pairs.append((first_columns(k, case.v_dim), values[..., : case.v_dim]))
        else:
            pairs.append(in_form(case, arguments, name, form, element, generator, shift))
    return zip(*pairs, strict=True)


def quantized_qv(case, arguments):
    """As `quantized_operands`, but each of the two is a dict of options, which may be empty."""
    if not case.qv:
        return {}, {}
    generator = torch.Generator().manual_seed(case.seed + 1)
    pair = in_form(case, arguments, "qv", case.qv_form, case.elements[0], generator)
    return ({"qv": each} for each in pair)


def precision_of(kernel, q):
    """Where weights keep 16 bits or more, an 8-bit q is held to far less than the promised 4e-2."""
    return default_out_dtype(q) if kernel.tensor_cores else None


def check_quantized(kernel, inputs, values, *, out_style="compact", precision=None, **options):
    """Runs attention on `inputs`, and holds it to the reference on their `values`."""
    out, lse = attend(kernel, *inputs, out_style=out_style, **options)
    precision = precision or precision_of(kernel, inputs[0])
    assert_right(out, lse, *values, precision=precision, **options)
