"""Results as lines of text, and as a table."""

from rapt.bench.results import Ceilings, Record, Result

# Roughly the FLOPs a byte at which arithmetic takes longer than reading.
BALANCE = {"cuda": 250, "cpu": 5}


def rate(per_second: float, unit: str, device: str) -> str:
    prefix, scale = ("T", 1e12) if device == "cuda" else ("G", 1e9)
    return f"{per_second / scale:.4g} {prefix}{unit}/s"


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.{2 if seconds < 1e-5 else 1 if seconds < 1e-3 else 0}f} us"


def describe_ceilings(ceilings: Ceilings, device: str) -> str:
    arithmetic, reads = ("cuBLAS bf16", "torch.sum") if device == "cuda" else ("FMA", "reads")
    words = [f"{arithmetic} {rate(ceilings.flops, 'FLOP', device)}"]
    if ceilings.fp8_flops:
        words.append(f"FP8 {rate(ceilings.fp8_flops, 'FLOP', device)}")
    if ceilings.bf16_dot_flops:
        words.append(f"bf16 dot {rate(ceilings.bf16_dot_flops, 'FLOP', device)}")
    return f"Ceilings: {', '.join(words)}, {reads} {rate(ceilings.read_bytes, 'B', device)}"


def speed(result: Result, seconds: float, device: str) -> str:
    if result.host_time:
        return "on the host"
    if result.flops > BALANCE[device] * result.bytes:
        return rate(result.flops / seconds, "FLOP", device)
    return rate(result.bytes / seconds, "B", device)


def headline(result: Result, seconds: float, device: str) -> list[str]:
    target = result.cpu_target
    words = [f"{result.entries['rapt'].kernel:<20} {microseconds(seconds):>10}"]
    words.append(speed(result, seconds, device))
    if result.after_matmul:
        words.append("after a matmul")
    if result.target_us:
        words.append(f"{seconds * 1e6 / result.target_us:.2f}x target {result.target_us:g}")
    if result.ceiling_seconds:
        wanted = f" (target {target.share:.0%})" if target else ""
        words.append(f"{result.ceiling_seconds / seconds:.0%} of ceiling{wanted}")
    if result.lead is not None:
        wanted = f" (target {target.lead:g}x)" if target else ""
        words.append(f"lead {result.lead:.2f}x{wanted}")
    return words


def describe_plugin(result: Result, seconds: float) -> str:
    words = [f"as an ONNX model, with the plugin: {microseconds(seconds)}"]
    times = {name: entry.seconds for name, entry in result.entries.items() if entry.seconds}
    if "rapt" in times:
        words.append(f"{times['rapt'] / seconds:.0%} of the direct call's speed (target 90%)")
    without = result.entries.get("ort-cache")
    has_no_cache = without is not None and without.declined is not None
    if plain := times.get("ort" if has_no_cache else "ort-cache"):
        words.append(f"{plain / seconds:.2f}x the speed without it")
    return ", ".join(words)


def describe(result: Result, device: str) -> str:
    own = result.entries["rapt"].seconds
    words = headline(result, own, device) if own else []
    notes = []
    for name, entry in result.entries.items():
        if entry.failure:
            notes.append(f"{name} FAILED: {entry.failure}")
        elif entry.seconds and entry.peer:
            words.append(f"{name} {microseconds(entry.seconds)}")
        elif entry.seconds and name == "plugin":
            notes.append(describe_plugin(result, entry.seconds))
        elif entry.seconds and name != "rapt":
            cost = f", {entry.seconds / own:.2f}x the default" if own else ""
            notes.append(f"{name}: {entry.kernel} {microseconds(entry.seconds)}{cost}")
    return "\n     ".join([f"{result.row:<4} {' | '.join(words)}", *notes])


def cell(result: Result, name: str) -> str:
    entry = result.entries.get(name)
    if entry and entry.seconds:
        return microseconds(entry.seconds).removesuffix(" us")
    return "FAILED" if entry and entry.failure else "-"


def tabulate(record: Record) -> tuple[list[str], list[list[str]]]:
    """Headings and rows. The lead is over the fastest peer."""
    timed = ["rapt", *record.peers]
    rows = []
    for result in record.rows:
        own, ceiling = result.entries["rapt"], result.ceiling_seconds
        rows.append([
            result.row,
            own.kernel or "-",
            *(cell(result, name) for name in timed),
            speed(result, own.seconds, record.device) if own.seconds else "-",
            f"{ceiling / own.seconds:.0%}" if own.seconds and ceiling else "-",
            f"{result.lead:.2f}x" if result.lead else "-",
        ])  # fmt: skip
    headings = ["Row", "Kernel", *(f"{name} us" for name in timed), "Rate", "Of ceiling", "Lead"]
    return headings, rows
