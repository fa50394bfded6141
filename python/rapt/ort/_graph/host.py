"""The nodes that rapt could serve, but leaves to the provider that it runs inside."""

from dataclasses import dataclass

import onnx_ir as ir

from rapt.ort._graph.facts import Facts

_WITH_SCALED_CACHES = ("GroupQueryAttention", "PagedAttention")
_QUERY, _KEY_CACHE, _SINKS = 0, 3, 11  # among their inputs
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_BYTES = (ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)


@dataclass(frozen=True)
class Host:
    is_cuda: bool
    transposes_values: bool  # of each GroupQueryAttention that is still in its own domain

    def why_it_keeps(self, node: ir.Node, facts: Facts) -> str | None:
        if node.domain != "com.microsoft" or node.op_type not in _WITH_SCALED_CACHES:
            return None
        is_grouped = node.op_type == "GroupQueryAttention"
        if is_grouped and self.transposes_values:
            return "session.gqa_value_layout does not reach a custom operator"
        inputs = dict(enumerate(node.inputs))
        query, cache = (facts[inputs.get(index)].dtype for index in (_QUERY, _KEY_CACHE))
        # With sinks, the CUDA provider's kernel is sometimes percents from float64.
        strays = is_grouped and inputs.get(_SINKS) is not None
        if self.is_cuda and query in _HALVES and cache in _BYTES and not strays:
            return "the CUDA provider decodes over an 8-bit cache faster"
        return None
