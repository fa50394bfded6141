"""Extents that only a run will know. Two that compare equal are equal in every run."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Unknown:
    """A whole number times a product of symbols. It is never negative."""

    factor: int
    powers: frozenset[tuple[Hashable, int]]


Extent = int | Unknown
Shape = tuple[Extent, ...]


def symbol(name: Hashable = None) -> Unknown:
    """Without a name, one that equals no other."""
    return Unknown(1, frozenset({(object() if name is None else name, 1)}))


def _parts(extents: Iterable[Extent]) -> tuple[int, Counter[Hashable]]:
    factors, powers = [], Counter[Hashable]()
    for extent in extents:
        if isinstance(extent, Unknown):
            powers.update(dict(extent.powers))
        factors.append(extent.factor if isinstance(extent, Unknown) else extent)
    return math.prod(factors), powers


def _joined(factor: int, powers: Counter[Hashable]) -> Extent:
    return Unknown(factor, frozenset(powers.items())) if factor and powers else factor


def product(*extents: Extent) -> Extent:
    return _joined(*_parts(extents))


def quotient(whole: Extent, part: Extent) -> Extent | None:
    """None unless it is sure to be exact."""
    (factor, powers), (divisor, removed) = _parts([whole]), _parts([part])
    if divisor == 0 or factor % divisor or not removed <= powers:
        return None
    return _joined(factor // divisor, powers - removed)


def total(*extents: Extent) -> Extent:
    known = sum(each for each in extents if isinstance(each, int))
    others = [each for each in extents if isinstance(each, Unknown)]
    if not others:
        return known
    if known == 0 and len(others) == 1:
        return others[0]
    return symbol(("sum", known, frozenset(Counter(others).items())))


def _broadcast_extent(extents: Iterable[Extent]) -> Extent:
    different = frozenset(extents) - {1}
    if len(different) < 2:
        return next(iter(different), 1)
    known = (each for each in different if isinstance(each, int))
    return next(known, symbol(("broadcast", different)))


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(map(_broadcast_extent, zip(*padded, strict=True)))
