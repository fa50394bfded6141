"""A trial run of tools/time_vllm.py, with a tiny model. On a CPU, rapt is its only peer."""

import json

import time_vllm as tool
from engines import SETTINGS
from vllm.distributed import cleanup_dist_env_and_memory

import rapt

TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 1000, "num_hidden_layers": 2}
ENGINE = SETTINGS | {"max_model_len": 256, "max_num_seqs": 128, "max_num_batched_tokens": 512}


def test_it_tells_right_attention_from_wrong(monkeypatch, capsys):
    attention, results = rapt.attention, []

    def run(*arguments):
        """The second engine sees only the last 16 keys."""
        if results:
            narrow = {"window": (15, 0)}
            monkeypatch.setattr(rapt, "attention", lambda *x, **o: attention(*x, **o | narrow))
        results.append(tool.run_engine(*arguments))
        cleanup_dist_env_and_memory()
        return results[-1]

    monkeypatch.setattr(tool, "run_in_own_process", run)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    flags = ["--model-config", json.dumps(TINY | heads), "--engine-args", json.dumps(ENGINE)]
    flags += ["--models", "llama", "--peer", "RAPT", "--shrink", "256", "--rounds", "1"]
    assert tool.main(flags) == 1
    printed = capsys.readouterr().out
    assert "WRONG" in printed and "| One of 32768 |" in printed
    assert tool.report("llama", "RAPT", results[0], results[0])
