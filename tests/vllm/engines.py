"""Real vLLM engines on the backend RAPT, and Transformers as their reference."""

import contextlib
import gc

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import rapt

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 8
SETTINGS = {
    "attention_backend": "RAPT",
    "dtype": "float32",
    "max_model_len": 512,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 48,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**27,
    "enforce_eager": True,
    # The CUDA wheel has none of vLLM's own operators for a CPU.
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {
        "enable_jit_warmup": False,
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    },
}


@contextlib.contextmanager
def engine(model, **settings):
    try:
        llm = LLM(str(model), **SETTINGS | settings)
        yield llm
        llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()
        gc.collect()


def generate(llm, prompts):
    """vLLM's results, and rapt's calls."""
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    with rapt.record() as calls:
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False)
    return results, calls


def reference_model(model, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(model, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def assert_greedy(reference, results):
    """Each token is Transformers' best after those before it, with the same log-probability."""
    for result in results:
        (answer,) = result.outputs
        tokens = torch.tensor([[*result.prompt_token_ids, *answer.token_ids[:-1]]])
        want = reference(tokens).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert list(answer.token_ids) == want.indices.tolist()
        got = [
            each[token].logprob
            for each, token in zip(answer.logprobs, answer.token_ids, strict=True)
        ]
        torch.testing.assert_close(torch.tensor(got), want.values, atol=1e-3, rtol=0)
