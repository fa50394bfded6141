"""A case's key lists and key ranges, and the masks that say the same."""

from typing import Any

import numpy as np

from rapt._selftest.cases import Case


class KeyChoices:
    """Drawn for every stored query, as (B, Sq, ...) or (T, ...). `places` has each sequence's."""

    def __init__(
        self,
        case: Case,
        shape: tuple[int, ...],
        places: list[Any],
        kv_lens: list[int],
        rng: np.random.Generator,
    ) -> None:
        self.case, self.places, self.kv_lens = case, places, kv_lens
        self.ranges = np.zeros((*shape, 2), np.int32)
        self.lists = np.full((*shape, case.kv_heads, case.listed or 0), -1, np.int32)
        for place, keys in zip(places, kv_lens, strict=True):
            if case.key_ranges:
                bounds = rng.integers(-5, keys + 5, self.ranges[place].shape)
                self.ranges[place] = np.sort(bounds)
            if case.listed:
                self.lists[place] = self.draw_lists(len(self.lists[place]), keys, rng)

    def draw_lists(self, queries: int, keys: int, rng: np.random.Generator) -> np.ndarray:
        """With no entry twice. Some are -1, and some lie past the keys."""
        (rows, width), length = self.case.index_block, self.lists.shape[-1]
        entries = max(-(-keys // width) + 1, length)
        order = rng.random((queries, self.case.kv_heads, entries)).argsort()
        return order[np.arange(queries) // rows * rows, :, :length] - 1

    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"key_ranges": self.ranges} if self.case.key_ranges else {}
        if self.case.listed:
            lists = self.lists.swapaxes(-3, -2)[..., :: self.case.index_block[0], :]
            options |= {"indices": lists.copy(), "index_block": self.case.index_block}
        return options

    def narrow(self, mask: np.ndarray | None, index: int, queries: int) -> np.ndarray | None:
        """A mask of sequence `index` that also hides the keys that its queries did not choose."""
        case, place = self.case, self.places[index]
        if not case.key_ranges and not case.listed:
            return mask
        keys = np.arange(self.kv_lens[index])
        chosen = np.ones((case.kv_heads, queries, len(keys)), bool)
        if case.key_ranges:
            chosen &= (self.ranges[place][:, :1] <= keys) & (keys < self.ranges[place][:, 1:])
        if case.listed:
            lists = self.lists[place].swapaxes(0, 1)
            chosen &= (lists[..., None] == keys // case.index_block[1]).any(-2)
        chosen = chosen.repeat(case.heads // case.kv_heads, 0)
        if mask is None or mask.dtype == bool:
            return chosen if mask is None else chosen & mask
        return np.where(chosen, mask.astype(np.float64), -np.inf)
