"""The call that a node will make, as far as the graph shows it."""

from dataclasses import dataclass

import onnx_ir as ir

from rapt.ort._graph.facts import Facts

_MASK_INPUTS = {
    "Attention": (3,),
    "GroupQueryAttention": (10,),
    "MultiHeadAttention": (4, 5),
    "ProjectedAttention": (2, 4),
    "ScaledDotProductAttention": (3,),
}


@dataclass(frozen=True)
class Sizes:
    """Each is None where only a run will know."""

    dtype: str | None
    batch: int | None
    heads: int | None
    kv_heads: int | None
    queries: int | None
    keys: int | None
    dim: int | None
    v_dim: int | None
    masked: bool
    softcap: float
    page_size: int | None  # 0 for keys that are not in pages


def _as_heads(shape: list[int | None], heads: int | None) -> list[int | None]:
    """(B, H, S, D), from any of the operators' forms."""
    match shape:
        case [batch, tokens, count, _, dim]:
            return [batch, count, tokens, dim]
        case [_, _, _, _]:
            return shape
        case [*outer, tokens, hidden] if heads:
            return [outer[0] if outer else 1, heads, tokens, hidden and hidden // heads]
    return [None, heads, None, None]


def sizes_of(node: ir.Node, facts: Facts) -> Sizes:
    def given(index: int) -> ir.Value | None:
        return node.inputs[index] if index < len(node.inputs) else None

    def shape(index: int, axes: str = "") -> list[int | None]:
        known = [x if isinstance(x, int) else None for x in facts[given(index)].shape or ()]
        if known and (order := node.attributes.get_ints(axes)):
            return [*[1] * (4 - len(order)), *(known[axis] for axis in order)]
        return known

    number = node.attributes.get_int
    heads = number("num_heads") or number("q_num_heads")
    kv_heads = number("kv_num_heads") or heads
    if node.op_type == "ProjectedAttention" or given(1) is None:
        packed = _as_heads(shape(0), heads and heads + 2 * kv_heads)
        q, v = ([packed[0], count, *packed[2:]] for count in (heads, kv_heads))
    else:
        q = _as_heads(shape(0, "q_axes"), heads)
        v = _as_heads(shape(2 if given(2) else 1, "v_axes"), kv_heads)
    has_past = len(list(filter(None, (each.name for each in node.outputs)))) > 1
    masks = filter(None, map(given, _MASK_INPUTS.get(node.op_type, ())))
    dtype = facts[given(0)].dtype
    return Sizes(
        dtype=dtype and dtype.numpy().name,
        batch=q[0],
        heads=q[1],
        kv_heads=v[1],
        queries=q[2],
        keys=None if has_past else v[2],
        dim=q[3],
        v_dim=number("v_head_size") or v[3],
        masked=any(len(facts[mask].shape or ()) != 1 for mask in masks),
        softcap=node.attributes.get_float("softcap", 0.0),
        page_size=[*shape(3), None, None][1] if node.op_type == "PagedAttention" else 0,
    )
