"""ONNX Runtime's attention on the CPU, and rapt's plugin, with all tensors bound in place."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import rapt
from rapt.bench.contenders import Contender, DeclinedError
from rapt.bench.dense_form import DenseForm, dense_form
from rapt.bench.workload import Workload

Tensors = dict[str, torch.Tensor]
ONNX_TYPES = {
    torch.float32: 1, torch.int32: 6, torch.int64: 7, torch.float16: 10, torch.float64: 11,
    torch.bfloat16: 16,
}  # fmt: skip


@dataclass
class Node:
    operator: str
    domain: str
    attributes: dict[str, int] = field(default_factory=dict)
    inputs: list[str] | None = None  # where some are left out
    provider_options: dict[str, str] | None = None  # of rapt's plugin; None runs without it


def open_session(node: Node, inputs: Tensors, outputs: Tensors) -> Any:
    try:
        helper = importlib.import_module("onnx.helper")
        runtime = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise DeclinedError(f"{error.name} is not installed") from None

    def describe(tensors: Tensors) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, ONNX_TYPES[tensor.dtype], list(tensor.shape))
            for name, tensor in tensors.items()
        ]

    names = node.inputs or list(inputs)
    operator = helper.make_node(
        node.operator, names, list(outputs), domain=node.domain, **node.attributes
    )
    model = helper.make_model(
        helper.make_graph([operator], "attention", describe(inputs), describe(outputs)),
        opset_imports=[helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    if node.provider_options is not None:
        return rapt.ort.session(
            model.SerializeToString(), options=options, provider_options=node.provider_options
        )
    try:
        return runtime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except runtime.capi.onnxruntime_pybind11_state.NotImplemented:
        raise DeclinedError("has no kernel for this type") from None


def bind(session: Any, inputs: Tensors, outputs: Tensors) -> Callable[[], torch.Tensor]:
    binding = session.io_binding()
    for attach, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            attach(name, "cpu", 0, ONNX_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())

    # The binding holds bare pointers, so the call must keep the tensors alive.
    def run(tensors: Tensors) -> torch.Tensor:
        session.run_with_iobinding(binding)
        return tensors["out"]

    return partial(run, inputs | outputs)


def make_contender(
    work: Workload, node: Node, sets: list[tuple[Tensors, Tensors]], causal: bool
) -> Contender:
    if work.row.token_innermost:
        raise DeclinedError("takes only contiguous tensors")
    if node.domain and work.row.dtype == torch.float64:
        raise DeclinedError("takes no float64")
    session = open_session(node, *sets[0])

    def as_out(out: torch.Tensor) -> torch.Tensor:
        return out if out.dim() == 4 else out.unflatten(2, (work.row.heads, -1)).transpose(1, 2)

    return Contender([bind(session, *tensors) for tensors in sets], causal, as_out)


def merge_heads(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2).flatten(2).contiguous()


def blank_out(q: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])


def maskless_form(work: Workload) -> DenseForm:
    if (form := dense_form(work)).bias is not None:
        raise DeclinedError("is not raced with a mask")
    return form


def attention_contender(work: Workload) -> Contender:
    form, sets = dense_form(work), []
    bias = {}
    if form.bias is not None:
        bias["bias"] = form.bias.expand(-1, -1, work.row.q_lens[0], -1).contiguous()
    for q, k, v in form.sets:
        inputs = {"q": q, "k": k.contiguous(), "v": v.contiguous()}
        sets.append((inputs | bias, {"out": blank_out(q, v)}))
    node = Node("Attention", "", {"is_causal": int(form.is_causal)})
    return make_contender(work, node, sets, form.causal)


def model_contender(work: Workload, with_plugin: bool) -> Contender:
    """The row as an Attention node. A cache is passed whole, with `nonpad_kv_seqlen`."""
    row = work.row
    if row.packed or row.page_size or row.quantized or set(row.options) - {"kernel"}:
        raise DeclinedError("has no such option")
    if row.listed or row.v_inside_k or row.mask or row.windowed:
        raise DeclinedError("is not raced with lists, a mask, a window or v inside k")
    node = Node("Attention", "", provider_options=row.options if with_plugin else None)
    lengths = {}
    if row.capacity or row.q_lens != row.kv_lens:
        lengths = {"lengths": torch.tensor(row.kv_lens)}
        node.inputs = ["q", "k", "v", "", "", "", "lengths"]
    elif not with_plugin:
        raise DeclinedError("is the same as ort where there is no cache")
    # A lone query sees every key, and older releases would anchor it at the top left.
    node.attributes["is_causal"] = int(row.causal and max(row.q_lens) > 1)
    sets = [
        ({"q": each.q, "k": each.k, "v": each.v} | lengths, {"out": blank_out(each.q, each.v)})
        for each in work.sets
    ]
    return make_contender(work, node, sets, row.causal)


def multi_head_contender(work: Workload) -> Contender:
    row, form = work.row, maskless_form(work)
    if row.heads != row.kv_heads or row.dim != row.v_dim:
        raise DeclinedError("has no grouped heads, and one head size")
    sets = [
        (
            {"q": merge_heads(q), "k": k.contiguous(), "v": v.contiguous()},
            {"out": merge_heads(blank_out(q, v))},
        )
        for q, k, v in form.sets
    ]
    attributes = {"num_heads": row.heads, "unidirectional": int(form.is_causal)}
    return make_contender(
        work, Node("MultiHeadAttention", "com.microsoft", attributes), sets, form.causal
    )


def group_query_contender(work: Workload) -> Contender:
    """Shares one cache between past and present; the newest keys are appended where they lie."""
    row = work.row
    if not row.causal or row.dim != row.v_dim or row.dim % 8:
        raise DeclinedError("is causal, with one head size that is a multiple of 8")
    if row.mask or row.windowed or not row.equal_lengths:
        raise DeclinedError("is not raced with a mask, a window or ragged lengths")
    queries, keys = row.q_lens[0], row.kv_lens[0]
    if row.batch > 1 and 1 < queries != keys:
        raise DeclinedError("takes a chunk over a cache only for one sequence")
    sets = []
    for (q, k, v), whole in zip(dense_form(work).sets, work.sets, strict=True):
        k_cache, v_cache = whole.k.clone(), whole.v.clone()
        inputs = {
            "q": merge_heads(q),
            "k": merge_heads(k[:, :, -queries:]),
            "v": merge_heads(v[:, :, -queries:]),
            "past_k": k_cache,
            "past_v": v_cache,
            "last_key": work.integers([keys - 1] * row.batch),
            "total_keys": work.integers([keys]),
        }
        out = merge_heads(blank_out(q, v))
        sets.append((inputs, {"out": out, "present_k": k_cache, "present_v": v_cache}))
    attributes = {"num_heads": row.heads, "kv_num_heads": row.kv_heads}
    return make_contender(
        work, Node("GroupQueryAttention", "com.microsoft", attributes), sets, True
    )
