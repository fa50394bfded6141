"""Transformers' patterns as a band, or as one range of keys for each query."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rapt._integrations.transformers_private import BIDIRECTIONAL, CAUSAL, Pattern, take_apart

OPEN = 1 << 60

# The position of each query's first key, and of the one after its last.
Range = tuple[torch.Tensor, torch.Tensor]


def reach_of(pattern: Pattern) -> tuple[int, int] | None:
    """How far to the left and right a query sees, or None if the pattern is no band round it."""
    if pattern is CAUSAL:
        return OPEN, 0
    if pattern is BIDIRECTIONAL:
        return OPEN, OPEN
    kind, values = take_apart(pattern)
    if kind == "window behind" and values[0] >= 1:
        return values[0] - 1, OPEN
    if kind == "window around" and values[0] >= 0:
        return values[0], values[0]
    if kind != "all":
        return None
    left = right = OPEN
    for part in values[0]:
        if (reach := reach_of(part)) is None:
            return None
        left, right = min(left, reach[0]), min(right, reach[1])
    return left, right


def _starts_a_run(numbers: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(numbers.diff() != 0, (1, 0), value=True)


def has_one_run_each(numbers: torch.Tensor) -> bool:
    """Whether each run of a number from 0 up is above all that come before it in its row."""
    highest_before = numbers.cummax(1).values[:, :-1]
    later = numbers[:, 1:]
    return not ((later >= 0) & (numbers.diff() != 0) & (later <= highest_before)).any()


def _run_round(numbers: torch.Tensor, queries: torch.Tensor) -> Range:
    runs = _starts_a_run(numbers).cumsum(1)
    own = runs.gather(1, queries)
    return torch.searchsorted(runs, own), torch.searchsorted(runs, own, right=True)


@dataclass
class RangeFinder:
    """Every range that it finds holds the query's own position, so two of them join into one.

    `is_in_runs(kind, numbers)` says whether each document or block is one run of tokens.
    """

    is_in_runs: Callable[[str, torch.Tensor], bool]

    def find(
        self, pattern: Pattern, queries: torch.Tensor, in_a_document: bool = False
    ) -> Range | None:
        """`queries` are (B, S) positions. None says that the pattern may be no single range."""
        if (reach := reach_of(pattern)) is not None:
            return queries - reach[0], queries + reach[1] + 1
        kind, values = take_apart(pattern)
        if kind in ("all", "any"):
            return self._combine(kind, values[0], queries, in_a_document)
        if kind == "chunks":
            size, padding = values[0], values[1][:, None]
            begin = (queries - padding) // size * size + padding
            return begin, begin + size
        if kind == "documents" and self.is_in_runs(kind, values[0]):
            return _run_round(values[0], queries)
        # Inside one document, the positions that a pattern is given rise with the tokens.
        if kind == "by position" and in_a_document:
            positions = values[1].gather(1, queries)
            if (found := self.find(values[0], positions)) is not None:
                return found[0] + queries - positions, found[1] + queries - positions
        return None

    def _own_block(self, numbers: torch.Tensor, queries: torch.Tensor) -> Range | None:
        if not self.is_in_runs("blocks", numbers):
            return None
        begin, end = _run_round(numbers, queries)
        is_text = numbers.gather(1, queries) < 0
        return torch.where(is_text, queries, begin), torch.where(is_text, queries + 1, end)

    def _combine(
        self, kind: str, parts: Any, queries: torch.Tensor, in_a_document: bool
    ) -> Range | None:
        taken_apart = [take_apart(part) for part in parts]
        kinds = [each[0] for each in taken_apart]
        # Text is in no block, so only another part lets it see itself.
        if all(each == "blocks" for each in kinds):
            return None
        in_a_document = in_a_document or (kind == "all" and "documents" in kinds)
        begins, ends = [], []
        for part, (part_kind, values) in zip(parts, taken_apart, strict=True):
            if kind == "any" and part_kind == "blocks":
                found = self._own_block(values[0], queries)
            else:
                found = self.find(part, queries, in_a_document)
            if found is None:
                return None
            begins.append(found[0])
            ends.append(found[1])
        begin, end = torch.stack(begins), torch.stack(ends)
        return (begin.amax(0), end.amin(0)) if kind == "all" else (begin.amin(0), end.amax(0))
