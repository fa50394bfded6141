"""Shows whether latency drifts as a process meets ever more shapes."""

import argparse
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import rapt

Shape = tuple[int, int, int]  # batch, queries, keys
BLOCKS = 10
MOST: Shape = (4, 5, 5000)


class Calls:
    def __init__(self, device: str) -> None:
        batch, queries, keys = MOST
        self.q = torch.randn(batch, 4, queries, 64, dtype=torch.bfloat16, device=device)
        self.k, self.v = torch.randn(2, batch, 1, keys, 64, dtype=torch.bfloat16, device=device)

    def run(self, shapes: list[Shape]) -> None:
        for batch, queries, keys in shapes:
            k, v = self.k[:batch, :, :keys], self.v[:batch, :, :keys]
            rapt.attention(self.q[:batch, :, :queries], k, v, causal=True)
        if self.q.is_cuda:
            torch.cuda.synchronize()

    def microseconds(self, shapes: list[Shape], threads: int = 1) -> float:
        """The mean time of a call, with the slicing of its tensors."""
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(self.run, [shapes[first::threads] for first in range(threads)]))
        return (time.perf_counter() - start) / len(shapes) * 1e6


def show(title: str, times: list[float]) -> None:
    print(f"{title}, us a call: {' '.join(f'{each:.1f}' for each in times)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cuda", "cpu"], default=usual)
    calls = Calls(parser.parse_args().device)
    calls.run([MOST, (1, 1, 1)])

    lengths = [(1, 1, keys) for keys in range(1, MOST[2] + 1)]
    passes = [calls.microseconds(lengths, threads=8) for _ in range(3)]
    show(f"Decode at each length to {MOST[2]} from 8 threads, three times over", passes)

    # No shape comes twice, and every block has about the same work.
    shapes = [(b + 1, q + 1, k + 1) for b, q, k in itertools.product(*map(range, MOST))]
    random.Random(0).shuffle(shapes)
    blocks = [calls.microseconds(shapes[first::BLOCKS]) for first in range(BLOCKS)]
    show(f"{len(shapes)} different shapes in {BLOCKS} blocks", blocks)


if __name__ == "__main__":
    main()
