"""Small Transformers models with random weights, and their inputs."""

import copy

import torch

SIZES = {
    "vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
PADDINGS = {
    "none": [[1] * 9] * 3,
    "left": [[1] * 9, [0] * 4 + [1] * 5, [0] * 8 + [1]],
    "right": [[1] * 9, [1] * 5 + [0] * 4, [1] + [0] * 8],
    "holes": [[1] * 9, [1, 0, 1] * 3, [0, 1, 1] * 3],
}
WINDOW = {"sliding_window": 4}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DECODERS = {
    "llama": {},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5},
    "gemma3_text": MIXED,
    "gpt_oss": WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "deepseek_v3": EXPERTS | {
        "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
        "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "head_dim": 8,
        "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
}  # fmt: skip


def models(
    device, family="llama", auto="AutoModelForCausalLM", sizes=SIZES, against="eager", **settings
):
    """The same weights under rapt and under another attention. None is the model's default."""
    # Imported here, so that each pytest-xdist worker need not pay for it.
    import transformers

    import rapt.transformers  # noqa: F401

    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    pair = []
    for name in ("rapt", against):
        torch.manual_seed(0)
        make = getattr(transformers, auto).from_config
        pair.append(make(copy.deepcopy(config), attn_implementation=name).to(device).eval())
    return pair


def batch(device, padding):
    tokens = torch.randint(2, 97, (3, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor(PADDINGS[padding])
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


@torch.no_grad()
def assert_same_outputs(pair, inputs, valid=...):
    got, want = (model(**inputs)[0][valid] for model in pair)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def attend_directly(q, k, v, mask=None, **settings):
    from transformers import AttentionInterface

    import rapt.transformers  # noqa: F401

    out, _ = AttentionInterface()["rapt"](torch.nn.Module(), q, k, v, mask, **settings)
    return out.transpose(1, 2), None
