"""Times a language model's first token, and each later one, under "rapt" and under "sdpa"."""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import rapt.transformers  # noqa: F401 (registers attn_implementation="rapt")

ATTENTIONS = ("rapt", "sdpa")


@torch.inference_mode()
def time_tokens(model: Any, prompt: torch.Tensor, later: int) -> tuple[list[float], list[int]]:
    """The seconds that each greedy token takes, and the tokens."""
    seconds, tokens, cache, inputs = [], [], None, prompt
    for _ in range(1 + later):
        start = time.perf_counter()
        output = model(inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        inputs, cache = output.logits.argmax(-1), output.past_key_values
        tokens.append(int(inputs))
        seconds.append(time.perf_counter() - start)
    return seconds, tokens


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--prompt", type=positive, default=2048, help="random tokens")
    parser.add_argument("--later", type=positive, default=16, help="tokens after the first")
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    model.to(arguments.device)
    torch.manual_seed(0)
    prompt = torch.randint(model.config.vocab_size, (1, arguments.prompt), device=arguments.device)
    time_tokens(model, prompt, 1)  # brings the weights into memory
    runs: dict[str, list[list[float]]] = {name: [] for name in ATTENTIONS}
    tokens = {}
    for _ in range(arguments.rounds):
        for name in ATTENTIONS:
            model.set_attn_implementation(name)
            seconds, tokens[name] = time_tokens(model, prompt, arguments.later)
            runs[name].append(seconds)

    for title, part in (("First token", slice(1)), ("Each later token", slice(1, None))):
        own, peer = (
            statistics.median(each for run in runs[name] for each in run[part]) * 1e3
            for name in ATTENTIONS
        )
        print(f"{title}: rapt {own:.1f} ms | sdpa {peer:.1f} ms | lead {peer / own:.2f}x")
    print("The tokens are", "the same" if tokens["rapt"] == tokens["sdpa"] else "different")


if __name__ == "__main__":
    main()
