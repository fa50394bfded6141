"""Looks through the nodes that only rearrange or scale an attention's q, k or v."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from rapt.ort._graph.extents import product
from rapt.ort._graph.facts import Facts

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """Stands for `factor` * Transpose(value, axes), with each head `repeats` times in a row."""

    value: ir.Value
    axes: Axes
    factor: float = 1.0
    repeats: int = 1

    @property
    def has_whole_rows(self) -> bool:
        return self.axes[-1] == len(self.axes) - 1

    def behind(self, value: ir.Value, perm: Axes) -> "Operand":
        return replace(self, value=value, axes=tuple(perm[axis] for axis in self.axes))


def made_by(value: ir.Value, *operators: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and not node.domain and node.op_type in operators else None


def last_two_swapped(rank: int) -> Axes:
    return (*range(rank - 2), rank - 1, rank - 2)


def permutation(transpose: ir.Node, rank: int) -> Axes:
    return tuple(transpose.attributes.get_ints("perm", range(rank)[::-1]))


def unchanged_input(value: ir.Value, facts: Facts) -> ir.Value | None:
    """The input of a node that is sure to change nothing."""
    node = made_by(value, "Identity", "Cast", "CastLike", "Reshape", "Expand", "Concat", "Dropout")
    if node is None or value is not node.outputs[0]:
        return None
    before, after = facts[node.inputs[0]], facts[value]
    match node.op_type:
        case "Cast" | "CastLike":
            same = after.dtype is not None and before.dtype == after.dtype
        case "Reshape" | "Expand":
            same = after.shape is not None and before.shape == after.shape
        case "Concat":
            same = len(node.inputs) == 1
        case "Dropout":
            same = all(x is None or facts.scalar(x) == 0 for x in node.inputs[2:])
        case _:
            same = True
    return node.inputs[0] if same else None


def scaled_input(value: ir.Value, facts: Facts) -> tuple[ir.Value, float] | None:
    """The input and the factor of a multiplication or a division by a constant."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    a, b = node.inputs
    for tensor, constant in [(a, b)] if node.op_type == "Div" else [(a, b), (b, a)]:
        if number := facts.scalar(constant):
            return tensor, 1 / number if node.op_type == "Div" else number
    return None


def _before_flat_transpose(value: ir.Value, facts: Facts) -> ir.Value | None:
    """PyTorch's SDPA transposes k with its batch and heads joined into one axis."""
    unflatten = made_by(value, "Reshape")
    transpose = unflatten and made_by(unflatten.inputs[0], "Transpose")
    flatten = transpose and made_by(transpose.inputs[0], "Reshape")
    if not (transpose and flatten) or permutation(transpose, 3) != (0, 2, 1):
        return None
    source = flatten.inputs[0]
    if len(shape := facts[source].shape or ()) < 3:
        return None
    *outer, keys, dim = shape
    shapes = facts[flatten.outputs[0]].shape, facts[value].shape
    return source if shapes == ((product(*outer), keys, dim), (*outer, dim, keys)) else None


def _before_repeats(value: ir.Value, axis: int, facts: Facts) -> tuple[ir.Value, int] | None:
    """The source and the count of a repeat_interleave along `axis`."""
    join = made_by(value, "Reshape")
    spread = join and made_by(join.inputs[0], "Expand", "Tile")
    split = spread and made_by(spread.inputs[0], "Unsqueeze", "Reshape")
    if not (spread and split):
        return None
    source = split.inputs[0]
    shape, wide = facts[source].shape or (), facts[spread.outputs[0]].shape or ()
    if len(shape) != 4 or len(wide) != 5 or not isinstance(count := wide[axis + 1], int):
        return None
    before, heads, after = shape[:axis], shape[axis], shape[axis + 1 :]
    proven = (
        facts[split.outputs[0]].shape == (*before, heads, 1, *after)
        and wide == (*before, heads, count, *after)
        and facts[value].shape == (*before, product(heads, count), *after)
    )
    return (source, count) if proven and count > 0 else None


def _one_step_back(operand: Operand, facts: Facts) -> Operand | None:
    value, rank = operand.value, len(operand.axes)
    if source := unchanged_input(value, facts):
        return replace(operand, value=source)
    if transpose := made_by(value, "Transpose"):
        return operand.behind(transpose.inputs[0], permutation(transpose, rank))
    if scaled := scaled_input(value, facts):
        return replace(operand, value=scaled[0], factor=operand.factor * scaled[1])
    if source := _before_flat_transpose(value, facts):
        return operand.behind(source, last_two_swapped(rank))
    if rank == 4 and (repeated := _before_repeats(value, operand.axes[1], facts)):
        return replace(operand, value=repeated[0], repeats=operand.repeats * repeated[1])
    return None


def sources(operand: Operand, facts: Facts) -> Iterator[Operand]:
    """The operand, and then the same in terms of ever earlier tensors."""
    found: Operand | None = operand
    while found and len(facts[found.value].shape or ()) == len(operand.axes):
        yield found
        found = _one_step_back(found, facts)
