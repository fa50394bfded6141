"""A small continuous-batching server: a paged cache, chunked prefill, one attention call a step.

The model is one attention layer with random weights, whose output for the last token is the next
token's input. Each finished request is checked against plain attention in float64.
"""

import argparse
import itertools
import math
import random
from collections import deque
from dataclasses import dataclass, field

import torch

import rapt

HEADS, KV_HEADS, DIM = 8, 2, 64
PAGE_SIZE, POOL_PAGES = 16, 64
STEP_TOKENS = 96  # the most tokens in one step, so that a long prompt cannot stall the decodes
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3}


@dataclass
class Request:
    inputs: torch.Tensor  # (tokens, HEADS * DIM): the prompt, then what has been generated
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    history: list[tuple[torch.Tensor, ...]] = field(default_factory=list)  # q, k, v, out; to check

    @property
    def pending(self) -> int:
        return len(self.inputs) - self.cached


class Server:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device = device
        weights = torch.randn(HEADS * DIM, (HEADS + 2 * KV_HEADS) * DIM) / math.sqrt(HEADS * DIM)
        self.weights = weights.to(device, dtype)
        # Slots that hold no token are never read, so the pools need no clearing.
        shape = (2, POOL_PAGES, PAGE_SIZE, KV_HEADS, DIM)
        self.k_pool, self.v_pool = torch.full(shape, math.nan, device=device, dtype=dtype)
        self.free_pages = list(range(POOL_PAGES))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def integers(self, values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def admit(self) -> None:
        """Starts waiting requests while the pool has all the pages that they will need."""
        while self.waiting:
            needed = math.ceil(self.waiting[0].final_length / PAGE_SIZE)
            if needed > len(self.free_pages):
                return
            request = self.waiting.popleft()
            request.pages = [self.free_pages.pop() for _ in range(needed)]
            self.running.append(request)

    def schedule(self) -> list[tuple[Request, int]]:
        """Decodes go first, and prompts get the step's remaining tokens."""
        chunks, room = [], STEP_TOKENS
        for request in sorted(self.running, key=lambda request: request.pending):
            if tokens := min(request.pending, room):
                chunks.append((request, tokens))
                room -= tokens
        return chunks

    def attend(self, chunks: list[tuple[Request, int]]) -> tuple[torch.Tensor, ...]:
        x = torch.cat([each.inputs[each.cached : each.cached + tokens] for each, tokens in chunks])
        q, k, v = (x @ self.weights).unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
        cu_seqlens = self.integers([0, *itertools.accumulate(tokens for _, tokens in chunks)])
        cached = self.integers([each.cached for each, _ in chunks])
        table = self.integers([(each.pages + [-1] * POOL_PAGES)[:POOL_PAGES] for each, _ in chunks])

        rapt.append(
            self.k_pool, self.v_pool, k, v,
            layout="thd", kv_lens=cached, cu_seqlens=cu_seqlens, page_table=table,
        )  # fmt: skip
        out = rapt.attention(
            q, self.k_pool, self.v_pool, layout="thd", causal=True,
            cu_seqlens_q=cu_seqlens, kv_lens=cached + cu_seqlens.diff(), page_table=table,
        )  # fmt: skip
        return q, k, v, out

    def step(self) -> list[Request]:
        """Advances the running requests together, and returns those that have finished."""
        self.admit()
        chunks = self.schedule()
        counts = [tokens for _, tokens in chunks]
        results = zip(*(tensor.split(counts) for tensor in self.attend(chunks)), strict=True)
        finished = []
        for (request, tokens), result in zip(chunks, results, strict=True):
            request.cached += tokens
            request.history.append(result)
            if request.cached == request.final_length:
                self.free_pages += request.pages
                finished.append(request)
            elif request.pending == 0:
                last = result[-1][-1:].flatten(1)
                request.inputs = torch.cat([request.inputs, last / last.std()])
        self.running = [each for each in self.running if each.cached < each.final_length]
        return finished


def error_of(request: Request) -> float:
    """Against causal attention over the whole sequence at once, with no cache."""
    q, k, v, out = (
        torch.cat(steps).double().transpose(0, 1) for steps in zip(*request.history, strict=True)
    )
    k, v = (tensor.repeat_interleave(HEADS // KV_HEADS, dim=0) for tensor in (k, v))
    scores = q @ k.mT / math.sqrt(DIM)
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    exact = scores.masked_fill(future, -math.inf).softmax(-1) @ v
    return float((out - exact).norm() / exact.norm())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--requests", type=int, default=12)
    arguments = parser.parse_args(argv)
    dtype = torch.float32 if arguments.device == "cpu" else torch.float16

    torch.manual_seed(0)
    rng = random.Random(0)
    server = Server(arguments.device, dtype)
    for _ in range(arguments.requests):
        prompt = torch.randn(rng.randint(1, 400), HEADS * DIM).to(arguments.device, dtype)
        server.waiting.append(Request(prompt, final_length=len(prompt) + rng.randint(1, 30)))

    step = 0
    while server.waiting or server.running:
        step += 1
        for request in server.step():
            error = error_of(request)
            print(
                f"step {step:3}: finished a request of {request.cached} tokens, error {error:.1e}"
            )
            if not error <= TOLERANCE[dtype]:
                raise SystemExit(f"the error is over {TOLERANCE[dtype]}")


if __name__ == "__main__":
    main()
