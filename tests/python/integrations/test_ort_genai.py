"""onnxruntime-genai gives PyTorch's tokens on rapt, with a model from its own builder."""

import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from harness.exported_models import HEADS, KV_HEADS, WIDTH
from tokenizers import Tokenizer, models

EXAMPLE = Path(__file__).parents[3] / "examples/onnx_genai.py"
PROMPT = [5, 17, 40, 3, 22] * 8


def python(*words):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_generation(tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=WIDTH, intermediate_size=WIDTH, num_hidden_layers=2,
        num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, initializer_range=0.3,
        eos_token_id=49, pad_token_id=49,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).eval()
    model.lm_head.weight.data[config.eos_token_id] = 0  # so that it goes on
    model.save_pretrained(tmp_path / "source")
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(
        tmp_path / "source"
    )
    python(
        "-m", "onnxruntime_genai.models.builder", "-i", tmp_path / "source", "-p", "fp32",
        "-o", tmp_path / "built", "-e", "cpu", "-c", tmp_path / "cache",
        "--extra_options", "hf_token=false",
    )  # fmt: skip

    done = python(EXAMPLE, tmp_path / "built", *PROMPT)
    [want] = model.double().generate(torch.tensor([PROMPT]), max_new_tokens=20, do_sample=False)
    assert list(map(int, done.stdout.split())) == want.tolist()
    assert len(set(want[len(PROMPT) :].tolist())) > 5
    kernels = re.findall(r"runs on rapt kernel cpu_\w+_(\w+)", done.stderr)
    assert kernels == ["prefill", "prefill", "decode", "decode"]
