"""Times a decoder and an encoder with random weights, under "rapt" and under "sdpa"."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

import rapt.transformers  # noqa: F401 (registers attn_implementation="rapt")

ATTENTIONS = ("rapt", "sdpa")
LATER_TOKENS = 32

Timer = Callable[[], float]


def seconds_of(call: Callable[[], Any]) -> float:
    """Reading the last value of a result waits for its device."""
    start = time.perf_counter()
    call()[0].flatten()[-1].item()
    return time.perf_counter() - start


def padded_batch(sequences: int, tokens: int, side: str, device: str) -> dict[str, torch.Tensor]:
    """The lengths rise evenly, from half of `tokens` to all."""
    lengths = torch.linspace(tokens // 2, tokens, sequences).long()
    mask = (torch.arange(tokens) < lengths[:, None]).long()
    ids = torch.randint(1, 1000, (sequences, tokens))
    return {
        "input_ids": ids.to(device),
        "attention_mask": (mask.flip(1) if side == "left" else mask).to(device),
    }


def seconds_per_token(model: Any, batch: dict[str, torch.Tensor], cache: str) -> float:
    """With a static cache, `generate` compiles each step on a GPU."""
    times = []

    def note_time(ids: torch.Tensor, _scores: Any, **_rest: Any) -> torch.Tensor:
        ids[0, -1].item()
        times.append(time.perf_counter())
        return ids.new_zeros(len(ids), dtype=torch.bool)

    model.generate(
        **batch, max_new_tokens=1 + LATER_TOKENS, do_sample=False, cache_implementation=cache,
        stopping_criteria=[note_time],
    )  # fmt: skip
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))


def build(auto: Any, config: Any, attention: str, dtype: str, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return auto.from_config(config, attn_implementation=attention, dtype=dtype).eval()


def loads(attention: str, device: str, divisor: int) -> Iterator[tuple[str, Timer]]:
    prompt, padded, sentence = 32768 // divisor, 4096 // divisor, 512 // divisor
    config = transformers.LlamaConfig(
        hidden_size=4096 // divisor, intermediate_size=14336 // divisor, num_hidden_layers=8,
        num_key_value_heads=8, vocab_size=128256 // divisor, max_position_embeddings=prompt,
        pad_token_id=0, eos_token_id=None,
    )  # fmt: skip
    llama = build(transformers.AutoModelForCausalLM, config, attention, "bfloat16", device)
    ids = padded_batch(1, prompt, "left", device)["input_ids"]
    batch = padded_batch(8, padded, "left", device)
    yield f"A prompt of {prompt}", partial(seconds_of, partial(llama, ids, logits_to_keep=1))
    forward = partial(llama, **batch, logits_to_keep=1)
    yield f"8 padded prompts of {padded}", partial(seconds_of, forward)
    yield "A token after them", partial(seconds_per_token, llama, batch, "dynamic")
    yield "The same, with a static cache", partial(seconds_per_token, llama, batch, "static")
    sentences = padded_batch(64, sentence, "right", device)
    for dtype in ("float32", "bfloat16"):
        sizes = transformers.BertConfig(hidden_size=768 // divisor)
        bert = partial(build(transformers.AutoModel, sizes, attention, dtype, device), **sentences)
        yield f"BERT, 64 x {sentence}, {dtype}", partial(seconds_of, bert)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    parser.add_argument(
        "--divisor", type=int, default=1, choices=[1, 4, 16, 64], help="of all lengths and widths"
    )
    arguments = parser.parse_args()

    for pair in zip(
        *(loads(n, arguments.device, arguments.divisor) for n in ATTENTIONS), strict=True
    ):
        # The first round compiles, and is left out.
        rounds = [[timer() for _, timer in pair] for _ in range(1 + arguments.rounds)][1:]
        own, peer = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
        print(f"{pair[0][0]}: rapt {own:.1f} ms | sdpa {peer:.1f} ms | lead {peer / own:.2f}x")


if __name__ == "__main__":
    main()
