"""Runs vLLM on the backend RAPT and on a peer, with full CUDA graphs and the same random weights.

It compares their log-probabilities, and times three loads. The status is 1 if they disagree.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

# With these, vLLM reports nothing, stays on loopback, and runs where `rapt.record()` sees it.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

Prompts: TypeAlias = list[list[int]]
Choices: TypeAlias = list[tuple[int, dict[int, float]]]
"""For each step of a sequence: its token, and the log-probabilities of the likeliest."""

LONGEST_PROMPT, NEW_TOKENS = 32768, 128
# bfloat16 rounds the largest of these logits to steps of 1/32.
MOST_MEAN_DIFFERENCE, MOST_DIFFERENCE = 0.05, 0.3
# Of the norms before q, k and v. At 1, a long row's weights are so even that its output is near 0.
ATTENTION_GAIN = 1.5

COMMON = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
MODELS: dict[str, dict[str, Any]] = {
    # Half of Llama 3 8B.
    "llama": COMMON | {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    },
    # DeepSeek V3's attention as one of eight ranks holds it, between dense layers.
    "mla": COMMON | {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
        "num_hidden_layers": 8, "first_k_dense_replace": 8, "num_attention_heads": 16,
        "num_key_value_heads": 16, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    },
}  # fmt: skip
PEERS = {"llama": "FLASH_ATTN", "mla": "FLASH_ATTN_MLA"}


class Result(NamedTuple):
    choices: list[Choices]
    seconds: dict[str, float]
    kernels: set[str]


def fill_with_random_weights(_loader: Any, model: Any, _config: Any) -> None:
    """vLLM's own dummy weights are so small that any attention would give the same logits."""
    import torch

    for name, weight in model.named_parameters():
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        if weight.dim() < 2:
            weight.data.fill_(ATTENTION_GAIN if "input_" in name or "attn" in name else 1)
        else:
            weight.data.normal_(std=weight.shape[1] ** -0.5, generator=generator)


class Loads:
    """Each call draws new prompts, so that none finds an earlier call's in the cache."""

    def __init__(self, llm: Any, shrink: int) -> None:
        self._llm, self._shrink, self._rng = llm, shrink, random.Random(0)

    def tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(1000), k=max(count // self._shrink, 1))

    def generate(self, prompts: Prompts, new_tokens: int, logprobs: int | None = None) -> Any:
        from vllm import SamplingParams

        count = max(new_tokens // self._shrink, min(new_tokens, 4))
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=logprobs)
        requests = [{"prompt_token_ids": each} for each in prompts]
        return self._llm.generate(requests, greedy, use_tqdm=False)

    def ragged(self) -> Prompts:
        """The lengths rise by equal factors."""
        return [self.tokens(round(200 * 40 ** (index / 127))) for index in range(128)]

    def long(self) -> Prompts:
        return [self.tokens(LONGEST_PROMPT)]

    def sharing(self) -> Prompts:
        prefix = self.tokens(8192)
        self.generate([prefix + self.tokens(1)], 1)
        return [prefix + self.tokens(32) for _ in range(64)]

    def choices(self) -> list[Choices]:
        """Of prompts from one token to several chunks, and then of some that share a prefix."""
        results = self.generate([self.tokens(count) for count in (1, 20, 300, 3000, 20000)], 32, 5)
        results += self.generate(self.sharing(), 32, 5)
        return [
            [
                (token, {other: each.logprob for other, each in likeliest.items()})
                for token, likeliest in zip(answer.token_ids, answer.logprobs, strict=True)
            ]
            for result in results
            for answer in result.outputs
        ]

    def seconds(self, rounds: int) -> dict[str, float]:
        def once(prompts: Prompts) -> float:
            start = time.perf_counter()
            self.generate(prompts, NEW_TOKENS)
            return time.perf_counter() - start

        draws = {
            "128 prompts of 200 to 8000 tokens": self.ragged,
            "One of 32768": self.long,
            "64 that share 8192 cached tokens": self.sharing,
        }
        return {
            name: statistics.median(once(draw()) for _ in range(rounds))
            for name, draw in draws.items()
        }


def start_engine(model: str, backend: str, options: argparse.Namespace) -> Any:
    os.environ.update(ENVIRONMENT, VLLM_USE_FLASHINFER_SAMPLER="0")
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    loader = type("RandomLoader", (DummyModelLoader,), {"load_weights": fill_with_random_weights})
    register_model_loader("random")(loader)
    longest = LONGEST_PROMPT // options.shrink + NEW_TOKENS
    config = MODELS[model] | {"max_position_embeddings": longest} | options.model_config
    settings = {
        "attention_backend": backend,
        "dtype": "bfloat16",
        "load_format": "random",
        "skip_tokenizer_init": True,
        "max_model_len": longest,
        "max_num_seqs": 128,
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL"},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return LLM(folder, **settings | options.engine_args)


def run_engine(model: str, backend: str, options: argparse.Namespace) -> Result:
    import rapt

    with rapt.record() as calls:
        loads = Loads(start_engine(model, backend, options), options.shrink)
        choices = loads.choices()
    return Result(choices, loads.seconds(options.rounds), {call.kernel for call in calls})


def run_in_own_process(model: str, backend: str, options: argparse.Namespace) -> Result:
    """Which gives the GPU's memory back when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run_engine, model, backend, options).result()


def differences(ours: list[Choices], theirs: list[Choices]) -> list[float]:
    """For the peer's token at each step, until the two choose different ones."""
    found = []
    for steps in zip(ours, theirs, strict=True):
        for (our_token, our_logprobs), (token, logprobs) in zip(*steps, strict=True):
            # If it is not among our likeliest, it is at most as likely as the last of them.
            found.append(abs(our_logprobs.get(token, min(our_logprobs.values())) - logprobs[token]))
            if our_token != token:
                break
    return found


def report(model: str, peer: str, ours: Result, theirs: Result) -> bool:
    gaps = differences(ours.choices, theirs.choices)
    mean, most = statistics.fmean(gaps), max(gaps)
    agree = bool(ours.kernels) and mean <= MOST_MEAN_DIFFERENCE and most <= MOST_DIFFERENCE
    print(f"\n{model}, on {', '.join(sorted(ours.kernels)) or 'no kernel of rapt'}")
    print(f"Log-probabilities of {len(gaps)} tokens differ by {mean:.4f} on average, ", end="")
    print(f"and by {most:.4f} at most: {'they agree' if agree else 'WRONG'}\n")
    print(
        f"| Load, {NEW_TOKENS} new tokens each | `{peer}` | `RAPT` | Speed-up |\n|---|---|---|---|"
    )
    for name, seconds in ours.seconds.items():
        other = theirs.seconds[name]
        print(f"| {name} | {other:.2f} s | {seconds:.2f} s | {other / seconds:.2f} |", flush=True)
    return agree


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--peer", help="a backend of vLLM's; by default FLASH_ATTN, or FLASH_ATTN_MLA")
    add("--rounds", type=int, default=3, help="a time is the median of so many")
    add("--shrink", type=int, default=1, help="divides every length, for a trial run")
    add("--model-config", type=json.loads, default={}, help="JSON that overrides the model's")
    add("--engine-args", type=json.loads, default={}, help="JSON that overrides vllm.LLM's")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or options.shrink < 1:
        parser.error("--rounds and --shrink must be at least 1")
    verdicts = []
    for model in options.models:
        peer = options.peer or PEERS[model]
        ours, theirs = (run_in_own_process(model, each, options) for each in ("RAPT", peer))
        verdicts.append(report(model, peer, ours, theirs))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
