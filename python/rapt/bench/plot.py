"""Results as a picture: on each row, the speed of rapt and of each peer against the ceiling."""

import itertools
import math
import textwrap
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from rapt.bench.report import describe_ceilings, microseconds
from rapt.bench.results import Record, Result

OWN_COLOUR = "#d9480f"
PEER_COLOURS = ("#3d6a9e", "#7b838c", "#2f8577", "#8565ad", "#94761a", "#b0527f")
PEER_TITLES = {
    "cudnn": "cuDNN",
    "flash": "PyTorch's FlashAttention",
    "fa3": "FlashAttention-3",
    "efficient": "PyTorch's memory-efficient",
    "vllm-fa3": "vLLM's FlashAttention-3",
    "flashmla": "FlashMLA",
    "math": "PyTorch's plain operators",
    "torch": "PyTorch",
    "torch-loop": "PyTorch, for each sequence",
    "ort": "ONNX Runtime",
}
CEILING_STYLE: dict[str, Any] = {"color": "black", "linewidth": 1.2}
MOST_ROWS = (10, 40)  # of one panel, and of two
BAR_INCHES = 0.125
PANEL_INCHES = 6


def times_of(result: Result) -> dict[str, float]:
    own = result.entries["rapt"].seconds
    return ({"rapt": own} if own else {}) | result.peer_seconds


def draw_row(axes: Any, result: Result, middle: float, colours: dict[str, str]) -> None:
    times = times_of(result)
    full_speed = result.ceiling_seconds or min(times.values(), default=0)
    top = middle - (len(times) - 1) / 2
    for index, (name, seconds) in enumerate(times.items()):
        share, place = full_speed / seconds, top + index
        axes.barh(place, share, height=0.92, color=colours[name])
        inside = share > 0.25
        axes.annotate(
            microseconds(seconds), (share, place), (-4 if inside else 3, -0.5),
            textcoords="offset points", ha="right" if inside else "left", va="center", size=7,
            color="white" if inside else "black", weight="bold" if name == "rapt" else "normal",
        )  # fmt: skip
    if result.ceiling_seconds:
        axes.plot([1, 1], [top - 0.9, top + len(times) - 0.1], **CEILING_STYLE)


def label_of(result: Result, record: Record) -> str:
    words = result.row.replace(",", ", ") if "=" in result.row else f"{result.row}  {result.work}"
    if result.entries["rapt"].failure:
        words += " (rapt FAILED)"
    elif record.ceilings and not result.ceiling_seconds:
        words += " (no ceiling: the fastest is 100%)"
    return "\n".join(textwrap.wrap(words, 36))


def draw(record: Record) -> Figure:
    colours = {"rapt": OWN_COLOUR} | dict(zip(record.peers, itertools.cycle(PEER_COLOURS)))
    panels = 1 + sum(len(record.rows) > most for most in MOST_ROWS)
    count = math.ceil(len(record.rows) / panels)
    pitch = max(3, *(len(times_of(result)) for result in record.rows)) + 1
    size = (max(PANEL_INCHES * panels, 8), 1.3 + count * pitch * BAR_INCHES)
    figure = Figure(size, dpi=130, layout="constrained")
    for panel, axes in enumerate(figure.subplots(1, panels, sharex=True, squeeze=False)[0]):
        results = record.rows[panel * count :][:count]
        middles = [pitch * (index + 0.5) for index in range(len(results))]
        for result, middle in zip(results, middles, strict=True):
            draw_row(axes, result, middle, colours)
        axes.set_yticks(middles, [label_of(result, record) for result in results], size=8)
        axes.set_ylim(pitch * count, 0)
        axes.margins(x=0.03)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1])
        axes.set_xlabel(f"Speed, as a share of the {'ceiling' if record.ceilings else 'fastest'}")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)

    keys: list[Any] = [
        Patch(color=colour, label=PEER_TITLES.get(name, name)) for name, colour in colours.items()
    ]
    title = record.machine
    if record.ceilings:
        keys.append(Line2D([], [], label="Ceiling", **CEILING_STYLE))
        title += "\n" + describe_ceilings(record.ceilings, record.device)
    figure.suptitle(title, size=10)
    look = {"frameon": False, "fontsize": 9, "handlelength": 1.2, "columnspacing": 1.2}
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), **look)
    return figure
