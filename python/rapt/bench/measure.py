"""Checks and times one row. A contender that fails is recorded, and the others go on."""

from collections.abc import Callable
from functools import partial

from rapt.bench import onnx_runtime, timing, torch_peers
from rapt.bench.contenders import (
    Contender,
    DeclinedError,
    fa3_contender,
    rapt_contender,
    unquantized_contender,
)
from rapt.bench.footprint import nominal_seconds
from rapt.bench.latent_peers import flash_mla_contender, vllm_fa3_contender
from rapt.bench.results import Ceilings, Entry, Result
from rapt.bench.rows import Row
from rapt.bench.titles import title_of
from rapt.bench.verify import bound_of, relative_error
from rapt.bench.workload import Workload

Maker = Callable[[Workload], Contender]

PEERS: dict[str, dict[str, Maker]] = {
    "cuda": {
        "cudnn": torch_peers.cudnn_contender,
        "flash": torch_peers.flash_contender,
        "efficient": torch_peers.efficient_contender,
        "math": torch_peers.math_contender,
        "fa3": fa3_contender,
        "vllm-fa3": vllm_fa3_contender,
        "flashmla": flash_mla_contender,
    },
    "cpu": {
        "torch": torch_peers.cpu_contender,
        "torch-loop": torch_peers.loop_contender,
        "ort": onnx_runtime.attention_contender,
        "ort-cache": partial(onnx_runtime.model_contender, with_plugin=False),
        "ort-gqa": onnx_runtime.group_query_contender,
        "ort-mha": onnx_runtime.multi_head_contender,
    },
}

# A peer on both devices. It is no other library, so it runs only when it is asked for.
UNQUANTIZED = "unquantized"

# Peers do not promise rapt's bounds; they need only show that they compute the same thing.
PEER_ALLOWANCE = 10


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def ceiling_seconds(work: Workload, ceilings: Ceilings) -> float:
    """Whichever of arithmetic and reading takes longer."""
    row = work.row
    fp8 = ceilings.fp8_flops if row.formats.q and row.formats.kv else 0
    dots = ceilings.bf16_dot_flops if row.dtype_name == "bfloat16" else 0
    return max(work.flops / (fp8 or dots or ceilings.flops), work.bytes / ceilings.read_bytes)


def checked_timer(
    work: Workload, contender: Contender, entry: Entry, rounds: int = 1
) -> timing.Timer:
    entry.kernel = contender.kernel
    with contender.context():
        out = contender.as_out(contender.calls[0]())
        entry.error = relative_error(work, out, contender.causal)
        bound = bound_of(work.row) * (PEER_ALLOWANCE if entry.peer else 1)
        if not entry.error <= bound:
            raise ArithmeticError(f"relative error {entry.error:.2e} is over {bound:.0e}")
        if work.device == "cpu":
            return timing.cpu_timer(contender.calls, rounds)
        if not work.row.host_time:
            make = timing.after_matmul_timer if work.row.after_matmul else timing.graph_timer
            return make(contender.calls, nominal_seconds(work.row))
    submit = timing.host_timer(contender.calls)

    def timer() -> float:
        with contender.context():
            return submit()

    return timer


def measure(
    row: Row,
    device: str,
    peers: list[str],
    rounds: int,
    ceilings: Ceilings | None,
    sweeping: bool = False,
) -> Result:
    work = Workload(row, device)
    makers: dict[str, Maker] = {}
    for variant in ({}, *row.variants):
        label = ",".join(f"{name}={value}" for name, value in variant.items())
        makers[label or "rapt"] = partial(rapt_contender, variant=variant)
    if not sweeping and "ort" in peers:
        makers["plugin"] = partial(onnx_runtime.model_contender, with_plugin=True)
    known = PEERS[device] | {UNQUANTIZED: unquantized_contender}
    makers |= {name: known[name] for name in peers}

    entries = {name: Entry(peer=name in peers) for name in makers}
    timers = {}
    for name, make in makers.items():
        try:
            timers[name] = checked_timer(work, make(work), entries[name], rounds)
        except DeclinedError as reason:
            entries[name].declined = str(reason)
        except Exception as error:
            entries[name].failure = first_line(error)
    for name, seconds in timing.race(timers, device, rounds, brief=sweeping).items():
        entries[name].seconds = seconds

    has_dots = ceilings is not None and ceilings.bf16_dot_flops > 0
    return Result(
        row.name,
        entries,
        work.flops,
        work.bytes,
        row.host_time,
        ceiling_seconds=ceiling_seconds(work, ceilings) if ceilings and not row.host_time else None,
        target_us=row.target_us,
        cpu_target=(row.cpu_target_with_bf16_dot if has_dots else None) or row.cpu_target,
        work=title_of(row),
        after_matmul=row.after_matmul and device == "cuda",
    )
