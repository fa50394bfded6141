"""Generates text from a padded batch of prompts, with rapt as the model's attention."""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rapt.transformers  # noqa: F401 (registers attn_implementation="rapt")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper who finds a message in a bottle.",
    "Explain how a hash table works.",
]


def generate(
    prompts: list[str], attention: str = "rapt", device: str = "cpu", tokens: int = 64
) -> tuple[torch.Tensor, list[str]]:
    """Greedy continuations, as token numbers and as text."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model: Any = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation=attention, dtype=torch.float32
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(device)
    output = model.to(device).generate(**batch, max_new_tokens=tokens, do_sample=False)
    new = output[:, batch["input_ids"].shape[1] :]
    return new, tokenizer.batch_decode(new, skip_special_tokens=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--attention", default="rapt", help="or eager, sdpa")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    _, texts = generate(**vars(arguments))
    for prompt, text in zip(arguments.prompts, texts, strict=True):
        print(f"> {prompt}\n{text}\n")


if __name__ == "__main__":
    main()
