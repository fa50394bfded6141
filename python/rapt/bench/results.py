"""What a run of the benchmark finds, and its JSON file."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from rapt._core.parsing import parse_list

Item = TypeVar("Item")


def select(by_name: dict[str, Item], words: str, place: str) -> list[Item]:
    """The rows whose names start with one of the words, such as "P1,D"."""
    starts = parse_list(words)
    # A shape's name has commas of its own.
    if any("=" in start for start in starts) and ",".join(starts) in by_name:
        return [by_name[",".join(starts)]]
    chosen = []
    for start in starts or [""]:
        matches = [row for name, row in by_name.items() if name.lower().startswith(start)]
        if not (start and matches):
            raise ValueError(f"no row {start!r} {place}; there are {', '.join(by_name)}")
        chosen += matches
    return chosen


@dataclass(frozen=True)
class Ceilings:
    flops: float  # cuBLAS in bfloat16 on a GPU; float32 FMA on a CPU
    read_bytes: float
    bf16_dot_flops: float = 0  # on a CPU that has the instruction
    fp8_flops: float = 0  # cuBLAS, on a GPU that has FP8 tensor cores


@dataclass(frozen=True)
class CpuTarget:
    lead: float  # over the fastest peer
    share: float  # of the ceiling


@dataclass
class Entry:
    peer: bool
    kernel: str | None = None
    error: float | None = None
    seconds: float | None = None
    declined: str | None = None
    failure: str | None = None


@dataclass
class Result:
    row: str
    entries: dict[str, Entry]
    flops: int = 0
    bytes: int = 0
    host_time: bool = False
    ceiling_seconds: float | None = None
    target_us: float | None = None
    cpu_target: CpuTarget | None = None
    work: str = ""  # in words
    after_matmul: bool = False

    @property
    def failed(self) -> bool:
        return any(entry.failure and not entry.peer for entry in self.entries.values())

    @property
    def peer_seconds(self) -> dict[str, float]:
        entries = self.entries.items()
        return {name: each.seconds for name, each in entries if each.peer and each.seconds}

    @property
    def lead(self) -> float | None:
        """rapt's speed over the fastest peer's, if both were timed."""
        own, peers = self.entries["rapt"].seconds, self.peer_seconds.values()
        return min(peers) / own if own and peers else None


def _result_from(fields: dict[str, Any]) -> Result:
    result = Result(**fields)
    result.entries = {name: Entry(**entry) for name, entry in fields["entries"].items()}
    if "rapt" not in result.entries:
        raise ValueError(f"row {result.row} has no entry for rapt")
    if target := fields.get("cpu_target"):
        result.cpu_target = CpuTarget(**target)
    return result


@dataclass
class Record:
    machine: str
    ceilings: Ceilings | None
    rows: list[Result]

    @property
    def device(self) -> str:
        kernels = (result.entries["rapt"].kernel for result in self.rows)
        return "cuda" if any(name and not name.startswith("cpu_") for name in kernels) else "cpu"

    @property
    def peers(self) -> list[str]:
        """Those that were timed on some row."""
        return list(dict.fromkeys(name for result in self.rows for name in result.peer_seconds))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            saved = json.loads(path.read_text())
            ceilings = saved["ceilings"] and Ceilings(**saved["ceilings"])
            if not saved["rows"]:
                raise ValueError("it has no rows")
            return cls(saved["machine"], ceilings, [_result_from(row) for row in saved["rows"]])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} is not a file that --json wrote: {error!r}") from None
