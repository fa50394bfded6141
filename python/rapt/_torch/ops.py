"""The binding as PyTorch operators, which is how `torch.compile` and `torch.export` see it.

An operator costs host time, so eager calls go straight to the binding.
"""

from typing import Any

import torch

from rapt import _native
from rapt._core.scaled import Scaled
from rapt._torch.aliased_writes import set_apart
from rapt._torch.inference_only import refuse_gradients
from rapt._torch.library import define, library
from rapt._torch.options import operator_options
from rapt._torch.private import tree_map
from rapt._torch.tensors import accumulator_type, as_tensor, require_tensor, result_type

_PARAMETERS = (
    f"Tensor[] operands, Tensor?[] scales, str formats, int[] block_axes, {operator_options.schema}"
)
_QUANTIZED_OUT = (
    "Tensor(a!) out, Tensor(b!)? written_scale, Tensor? read_scale, str out_format, int out_axis"
)
_UNSCALED = "unscaled"
_CHOSEN_FP8 = "fp8-chosen"  # with scales that rapt chose, which an append must not clip to
_FP8_BLOCKS = "fp8-blocks"  # whose entry in `block_axes` is the block, since its axis is the last
_BLOCKED = ("mxfp8", _FP8_BLOCKS)

Pair = tuple[torch.Tensor, torch.Tensor]


def define_function(schema: str, run: Any, fake: Any) -> Any:
    """An operator that writes nothing in place. Under `vmap` it runs once for each member."""
    operator = define(schema, run, fake)
    refuse_gradients(operator, ())

    def run_each(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
        def member(index: int, given: Any, axis: Any) -> Any:
            if isinstance(axis, (list, tuple)):
                return [member(index, *pair) for pair in zip(given, axis, strict=True)]
            return given if axis is None else given.select(axis, index)

        results = [operator(*member(index, arguments, axes)) for index in range(info.batch_size)]
        stacked = tree_map(lambda *parts: torch.stack(parts), *results)
        return stacked, tree_map(lambda _: 0, stacked)

    torch.library.register_vmap(operator, run_each, lib=library)
    return operator


def _define_write(schema: str, run: Any, fake: Any, *written: str) -> Any:
    """An operator that writes its first arguments in place, which `written` names for users."""
    operator = define(schema, run, fake)
    refuse_gradients(operator, written)
    return operator


def _parts(operand: Any) -> tuple[Any, ...]:
    if not isinstance(operand, Scaled):
        return operand, None, _UNSCALED, -1
    if operand.block is not None:
        return operand.data, as_tensor(operand.scale, operand.data), _FP8_BLOCKS, operand.block
    scale = as_tensor(
        operand.scale, operand.data, torch.float32 if operand.format == "fp8" else None
    )
    format = _CHOSEN_FP8 if operand.format == "fp8" and operand.per else operand.format
    return operand.data, scale, format, operand.block_axis


def _whole(data: torch.Tensor, scale: Any, format: str, block_axis: int) -> Any:
    if format == _FP8_BLOCKS:
        return Scaled(data, scale, "fp8", block=block_axis)
    if format == _CHOSEN_FP8:
        return Scaled(data, scale, "fp8", per="tensor")
    return data if format == _UNSCALED else Scaled(data, scale, format, block_axis=block_axis)


def _check_axes(layout: str, paged: bool, **named: Any) -> None:
    """Done while tracing, since an operator is not told the layout of its operands' scales."""
    for name, operand in named.items():
        if isinstance(operand, Scaled):
            operand.check_axes(name, layout, paged)


def _take_apart(operands: tuple[Any, ...]) -> tuple[list[Any], list[Any], str, list[int]]:
    """Their data, scales, formats and block axes, since an operator takes no `Quantized`."""
    parts = [_parts(operand) for operand in operands]
    data, scales, formats, block_axes = ([part[index] for part in parts] for index in range(4))
    return data, scales, " ".join(formats), block_axes


def _require_writable(**named: Any) -> None:
    """A graph would write to its own copy of another library's array."""
    for name, given in named.items():
        require_tensor(name, given.data if isinstance(given, Scaled) else given)
        if isinstance(given, Scaled) and (given.format == "mxfp8" or given.block is not None):
            require_tensor(f"{name}.scale", given.scale)


def _out_parts(out: Scaled, layout: str) -> tuple[Any, ...]:
    """An operator's first arguments for such an `out`. It writes the scales of blocks alone."""
    out.check_axes("out", layout, False)
    _require_writable(out=out)
    data, scale, format, block_axis = _parts(out)
    tensors = (*set_apart([data, scale]), None) if format in _BLOCKED else (data, None, scale)
    return *tensors, format, block_axis


def _whole_out(data: torch.Tensor, written: Any, read: Any, format: str, block_axis: int) -> Any:
    return _whole(data, read if written is None else written, format, block_axis)


def _put_together(
    operands: list[torch.Tensor], scales: list[Any], formats: str, block_axes: list[int]
) -> list[Any]:
    parts = zip(operands, scales, formats.split(), block_axes, strict=True)
    return [_whole(*each) for each in parts]


def _beside(like: torch.Tensor, **named: Any) -> list[torch.Tensor]:
    """Arrays of other libraries as tensors, which a graph holds as constants."""
    for name, given in named.items():
        if not isinstance(given, torch.Tensor) and not hasattr(given, "__dlpack__"):
            require_tensor(name, given)
    return [as_tensor(given, like) for given in named.values()]


def _no_lse(q: torch.Tensor, quantized: bool, options: dict[str, Any]) -> torch.Tensor:
    return q.new_empty(0, dtype=result_type(q, quantized, options["out_dtype"]))


def _attend(
    out: Any,
    operands: list[torch.Tensor],
    scales: list[torch.Tensor | None],
    formats: str,
    block_axes: list[int],
    *values: Any,
) -> Pair:
    q, k, v, *qv = _put_together(operands, scales, formats, block_axes)
    options = operator_options.from_arguments(values)
    result = _native.attention(q, k, v, options | {"out": out, "qv": qv[0] if qv else None})
    if options["return_lse"]:
        return result
    return result, _no_lse(operands[0], scales[0] is not None, options)


def _fake_attention(
    operands: list[torch.Tensor], scales: list[Any], _formats: str, _axes: list[int], *values: Any
) -> Pair:
    q, _, v = operands[:3]
    options = operator_options.from_arguments(values)
    dtype = result_type(q, scales[0] is not None, options["out_dtype"])
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    if not options["return_lse"]:
        return out, _no_lse(q, scales[0] is not None, options)
    rows = (q if options["layout"] == "bhsd" else q.transpose(-3, -2)).shape[:-1]
    return out, q.new_empty(rows, dtype=accumulator_type(q))


_attention = define_function(
    f"attention({_PARAMETERS}) -> (Tensor, Tensor)",
    lambda *arguments: _attend(None, *arguments),
    _fake_attention,
)
_attention_into = _define_write(
    f"attention_into(Tensor(a!) out, {_PARAMETERS}) -> Tensor",
    lambda out, *arguments: _attend(out, *arguments)[1],
    lambda _out, *arguments: _fake_attention(*arguments)[1],
    "out",
)
_attention_into_quantized = _define_write(
    f"attention_into_quantized({_QUANTIZED_OUT}, {_PARAMETERS}) -> Tensor",
    lambda *arguments: _attend(_whole_out(*arguments[:5]), *arguments[5:])[1],
    lambda *arguments: _fake_attention(*arguments[5:])[1],
    "out",
)


def trace_attention(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """What `rapt.attention` is while PyTorch traces it."""
    layout = options.get("layout", "bhsd")
    qv = options.get("qv")
    _check_axes(layout, False, q=q, qv=qv)
    _check_axes(layout, options.get("page_table") is not None, k=k, v=v)
    operands, scales, formats, block_axes = _take_apart((q, k, v) if qv is None else (q, k, v, qv))
    q = operands[0]
    operands = [q, *_beside(q, **dict(zip(("k", "v", "qv"), operands[1:], strict=False)))]

    values = (operands, scales, formats, block_axes, *operator_options.to_arguments(options, q))
    if (out := options.get("out")) is None:
        out, lse = _attention(*values)
    elif isinstance(out, Scaled):
        lse = _attention_into_quantized(*_out_parts(out, layout), *values)
    else:
        require_tensor("out", out)
        lse = _attention_into(out, *values)
    return (out, lse) if options.get("return_lse") else out


_merge = define_function(
    "merge(Tensor[] outs, Tensor[] lses, str layout) -> (Tensor, Tensor)",
    lambda outs, lses, layout: _native.merge(outs, lses, layout, None),
    lambda outs, lses, _layout: (
        outs[0].new_empty(outs[0].shape),
        lses[0].new_empty(lses[0].shape),
    ),
)
_merge_into = _define_write(
    "merge_into(Tensor(a!) out, Tensor[] outs, Tensor[] lses, str layout) -> Tensor",
    lambda out, outs, lses, layout: _native.merge(outs, lses, layout, out)[1],
    lambda _out, _outs, lses, _layout: lses[0].new_empty(lses[0].shape),
    "out",
)


def _merge_into_parts(*arguments: Any) -> torch.Tensor:
    *out, outs, lses, layout = arguments
    return _native.merge(outs, lses, layout, _whole_out(*out))[1]


_merge_into_quantized = _define_write(
    f"merge_into_quantized({_QUANTIZED_OUT}, Tensor[] outs, Tensor[] lses, str layout) -> Tensor",
    _merge_into_parts,
    lambda *arguments: arguments[6][0].new_empty(arguments[6][0].shape),
    "out",
)


def trace_merge(outs: list[Any], lses: list[Any], layout: str, out: Any) -> tuple[Any, Any]:
    """What `rapt.merge` is while PyTorch traces it."""
    outs = [as_tensor(part, outs[0]) for part in outs]
    lses = [as_tensor(part, outs[0]) for part in lses]
    if out is None:
        return _merge(outs, lses, layout)
    if isinstance(out, Scaled):
        return out, _merge_into_quantized(*_out_parts(out, layout), outs, lses, layout)
    require_tensor("out", out)
    return out, _merge_into(out, outs, lses, layout)


def _append_to_parts(
    caches: list[torch.Tensor],
    written_scales: list[torch.Tensor],
    read_scales: list[torch.Tensor | None],
    formats: str,
    block_axes: list[int],
    k: torch.Tensor,
    v: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
    layout: str,
    cu_seqlens: torch.Tensor | None,
    page_table: torch.Tensor | None,
    slots: torch.Tensor | None = None,
) -> None:
    written = iter(written_scales)
    scales = [
        next(written) if format in _BLOCKED else scale
        for format, scale in zip(formats.split(), read_scales, strict=True)
    ]
    k_cache, v_cache = [*_put_together(caches, scales, formats, block_axes), None][:2]
    _native.append((k_cache, v_cache, k, v, kv_lens, layout, cu_seqlens, page_table, slots))


_append = _define_write(
    "append(Tensor(a!)[] caches, Tensor(b!)[] written_scales, Tensor?[] read_scales, str formats, "
    "int[] block_axes, Tensor k, Tensor? v, Tensor? kv_lens, str layout, Tensor? cu_seqlens, "
    "Tensor? page_table, Tensor? slots=None) -> ()",
    _append_to_parts,
    lambda *_arguments: None,
    "k_cache or v_cache",
)


def trace_append(arguments: tuple[Any, ...]) -> None:
    """What `rapt.append` is while PyTorch traces it. It writes the scales of blocks alone."""
    k_cache, v_cache, k, v, kv_lens, layout, cu_seqlens, page_table, slots = arguments
    paged = page_table is not None or slots is not None
    _check_axes(layout, paged, k_cache=k_cache, v_cache=v_cache)
    named = {"k_cache": k_cache} if v_cache is None else {"k_cache": k_cache, "v_cache": v_cache}
    _require_writable(**named)
    caches, scales, formats, block_axes = _take_apart(tuple(named.values()))
    k, v = (*_beside(caches[0], k=k), None) if v is None else _beside(caches[0], k=k, v=v)
    by_format = list(zip(formats.split(), scales, strict=True))
    written = set_apart(caches + [scale for format, scale in by_format if format in _BLOCKED])
    read = [None if format in _BLOCKED else scale for format, scale in by_format]
    _append(
        written[: len(caches)], written[len(caches) :], read, formats, block_axes, k, v,
        as_tensor(kv_lens, k), layout, as_tensor(cu_seqlens, k), as_tensor(page_table, k),
        as_tensor(slots, k),
    )  # fmt: skip


def _step_cache(*arguments: Any) -> Pair:
    lens, rotated = _native.step_cache(arguments)
    return lens, lens.new_empty(0) if rotated is None else rotated


def _fake_step(*arguments: Any) -> Pair:
    kv_lens, q = arguments[4], arguments[11]
    lens = kv_lens.new_empty(kv_lens.shape, dtype=torch.int32)
    return lens, lens.new_empty(0) if q is None else q.new_empty(q.shape)


_step = _define_write(
    "step_cache(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor kv_lens, "
    "str layout, Tensor? cu_seqlens, Tensor? page_table, Tensor? cos, Tensor? sin, "
    "Tensor? positions, Tensor? q, Tensor? cu_seqlens_q, bool interleaved, "
    "bool q_at_first_position) -> (Tensor, Tensor)",
    _step_cache,
    _fake_step,
    "k_cache",
    "v_cache",
)


def trace_step_cache(arguments: tuple[Any, ...]) -> Pair:
    return _step(*arguments)
