"""Whole engines: greedy tokens and log-probabilities against Transformers."""

import random

import cpu_stand_ins
import pytest
import torch
import transformers
from engines import SMOLLM, assert_greedy, engine, generate, reference_model
from harness.tiny_models import MIXED, SIZES

import rapt

STORY = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, wound the clockwork "
    "and wrote the weather in his log. He had done so for thirty years, through storms and fog, "
    "and in all that time no ship had been lost on the rocks below. One morning a letter came from "
    "the harbour master, and he read it twice before he put it down. "
)
WINDOW = MIXED | {"sliding_window": 20}
LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 256, "qk_rope_head_dim": 64,
    "head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "first_k_dense_replace": 2,
    "initializer_range": 0.1,
}  # fmt: skip
SPARSE = LATENT | {"index_topk": 24, "index_n_heads": 32, "index_head_dim": 128}


def test_smollm2_with_chunked_prefill_and_prefix_hits():
    tokenize = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode
    with engine(SMOLLM) as llm:
        first, calls = generate(llm, [tokenize(STORY + "It said"), tokenize("Paris is the")])
        later, _ = generate(llm, [tokenize(STORY + end) for end in ("Then he", "The ship")])
    assert_greedy(reference_model(SMOLLM), first + later)
    assert len(first[0].prompt_token_ids) > max(call.queries for call in calls) == 48
    assert all("page_table" in call.features for call in calls)
    assert [each.num_cached_tokens for each in later] == [64, 64]


def save_tiny(folder, family, auto=transformers.AutoModelForCausalLM, **settings):
    # A padding token's embedding is zero, which would tie all of an indexer's scores.
    config = transformers.AutoConfig.for_model(family, **SIZES | settings | {"pad_token_id": None})
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        if "sinks" in name:
            torch.nn.init.normal_(parameter, mean=2)
    model.save_pretrained(folder)
    return reference_model(folder, auto)


def prompts(*lengths, start=()):
    rng = random.Random(sum(lengths))
    return [[*start, *rng.choices(range(2, SIZES["vocab_size"]), k=each)] for each in lengths]


def features_of(calls):
    return {feature for call in calls for feature in call.features}


@pytest.mark.parametrize(
    ("family", "settings", "features"),
    [
        ("granite_swa", WINDOW, {"sinks", "a window's left side"}),
        ("gemma2", WINDOW | {"attn_logit_softcapping": 0.5}, {"softcap", "a window's left side"}),
        ("bloom", {}, {"alibi_slopes"}),
    ],
)
def test_score_options(family, settings, features, tmp_path):
    reference = save_tiny(tmp_path, family, **settings)
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        results, calls = generate(llm, prompts(130, 3, 61))
    assert_greedy(reference, results)
    assert features <= features_of(calls)


def test_latent_attention_with_long_and_short_chunks(tmp_path):
    reference = save_tiny(tmp_path, "deepseek_v3", **LATENT)
    (long,) = prompts(350)
    with engine(tmp_path, skip_tokenizer_init=True, max_num_batched_tokens=160) as llm:
        first, calls = generate(llm, [*prompts(5), long])
        later, _ = generate(llm, prompts(9, 140, start=long[:200]))
    assert_greedy(reference, first + later)
    assert min(each.num_cached_tokens for each in later) == 192
    expanded = [call for call in calls if (call.head_size, call.v_head_size) == (96, 32)]
    latent = [call for call in calls if "qv" in call.features and call.v_head_size == 256]
    assert "return_lse" in features_of(expanded) and max(call.queries for call in latent) > 2
    assert len(expanded) + len(latent) == len(calls)


def test_sparse_latent_attention(tmp_path):
    cpu_stand_ins.stand_in_for_the_indexer()
    reference = save_tiny(tmp_path, "deepseek_v32", **SPARSE)
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        results, calls = generate(llm, prompts(100, 3, 40))
    assert_greedy(reference, results)
    assert calls and all({"indices", "qv"} <= set(call.features) for call in calls)


def test_sequences_that_share_a_prefix(tmp_path, monkeypatch):
    reference = save_tiny(tmp_path, "llama")
    (start,) = prompts(300)
    attention, promised = rapt.attention, set()
    room = {"max_num_batched_tokens": 512, "max_num_seqs": 40}

    def note_prefix(*operands, **options):
        promised.add(int(options.get("shared_prefix", 0)))
        return attention(*operands, **options)

    with engine(tmp_path, skip_tokenizer_init=True, **room) as llm:
        generate(llm, [start])
        monkeypatch.setattr(rapt, "attention", note_prefix)
        results, _ = generate(llm, prompts(*range(1, 35), start=start) + prompts(70))
    assert_greedy(reference, results)
    assert 288 in promised and promised <= {0, 288}


def test_an_encoder(tmp_path):
    reference = save_tiny(tmp_path, "bert", transformers.AutoModel)
    texts = prompts(30, 1, 12)
    settings = {"runner": "pooling", "max_num_batched_tokens": 512, "tokenizer": SMOLLM}
    with engine(tmp_path, **settings) as llm, rapt.record() as calls:
        results = llm.embed([{"prompt_token_ids": each} for each in texts], use_tqdm=False)
    for text, result in zip(texts, results, strict=True):
        want = reference(torch.tensor([text])).last_hidden_state[0, 0].detach()
        got = torch.tensor(result.outputs.embedding)
        torch.testing.assert_close(got, want / want.norm(), atol=1e-4, rtol=0)
    assert calls and all("packed keys" in call.features for call in calls)


def test_what_is_not_served_is_declined_at_start_up(tmp_path):
    save_tiny(tmp_path, "llama")
    settings = {"skip_tokenizer_init": True, "kv_cache_dtype": "int8_per_token_head"}
    with pytest.raises(ValueError, match=r"RAPT.*kv_cache_dtype"), engine(tmp_path, **settings):
        pass
