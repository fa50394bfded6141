"""Chunks, documents, image blocks, lists of keys, and batches without padding."""

import random

import pytest
import torch
from harness.simple import normal
from harness.tiny_models import DECODERS, assert_same_outputs, attend_directly, batch, models

sdpa = torch.nn.functional.scaled_dot_product_attention
LENGTHS = [4, 1, 7, 6]


def run_numbers(rng, tokens, with_text):
    numbers, count = [], 0
    while len(numbers) < tokens:
        is_text = with_text and rng.random() < 0.5
        numbers += [-1 if is_text else count] * rng.randint(1, 6)
        count += 1
    return numbers[:tokens]


def draw_pattern(rng, tokens):
    """As Transformers puts one together, for two sequences."""
    from transformers import masking_utils as masks

    pattern = rng.choice([
        masks.causal_mask_function, masks.sliding_window_causal_mask_function(rng.randint(1, 6)),
        masks.chunked_causal_mask_function(rng.randint(1, 6), torch.tensor([0, rng.randint(0, 4)])),
        masks.sliding_window_bidirectional_mask_function(rng.randint(0, 4)),
    ])  # fmt: skip
    documents = torch.tensor([run_numbers(rng, tokens, False) for _ in "ab"])
    if is_packed := rng.random() < 0.5:
        positions = torch.arange(tokens) - torch.searchsorted(documents, documents) + 3 * documents
        pattern = masks.remap_positions_for_packed_sequence(pattern, positions)
    if rng.random() < 0.5:
        blocks = torch.tensor([run_numbers(rng, tokens, True) for _ in "ab"])
        pattern = masks.or_masks(pattern, masks.blockwise_overlay(blocks))
    if is_packed:
        pattern = masks.and_masks(pattern, masks.packed_sequence_mask_function(documents))
    return pattern


def assert_attends_as_its_dense_mask(device, request):
    from transformers.masking_utils import sdpa_mask

    from rapt._integrations.transformers_masks import make_mask

    q = normal(device, 2, 2, request["q_length"], 8, dtype=torch.float32)
    k, v = normal(device, 2, 2, 2, request["kv_length"], 8, dtype=torch.float32, seed=1)
    dense = sdpa_mask(2, **request, allow_is_causal_skip=False)
    got, _ = attend_directly(q, k, v, make_mask(2, **request))
    torch.testing.assert_close(got, sdpa(q, k, v, dense))


def test_patterns_become_ranges(rapt_calls):
    for seed in range(200):
        rng, tokens = random.Random(seed), 20
        queries, first_key = rng.choice([(20, 0), (20, 0), (5, 0), (5, 7), (1, 0), (1, 9)])
        padding = torch.arange(tokens) >= torch.tensor([[0], [rng.randint(0, 9)]])
        request = {
            "q_length": queries, "q_offset": tokens - queries, "kv_length": tokens - first_key,
            "kv_offset": first_key, "mask_function": draw_pattern(rng, tokens),
            "attention_mask": rng.choice([None, padding]),
        }  # fmt: skip
        assert_attends_as_its_dense_mask("cpu", request)
        assert "mask" not in rapt_calls[-1] and (queries > 1 or "key_ranges" not in rapt_calls[-1])
    assert sum("key_ranges" in call for call in rapt_calls) > 80


def test_a_block_in_two_pieces_stays_a_mask(rapt_calls):
    from transformers import masking_utils as masks

    blocks = masks.blockwise_overlay(torch.tensor([[0, 0, -1, 0, 1, 1]] * 2))
    for pattern in (masks.or_masks(masks.causal_mask_function, blocks), blocks):
        assert_attends_as_its_dense_mask(
            "cpu", {"q_length": 6, "kv_length": 6, "mask_function": pattern}
        )
        assert "mask" in rapt_calls[-1]


def test_llama_4_gets_its_chunks_as_ranges(device, rapt_calls):
    settings = {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 32}
    pair, inputs = models(device, "llama4_text", **settings), batch(device, "left")
    assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())
    assert all("key_ranges" in call and "mask" not in call for call in rapt_calls)
    got, want = (model.generate(**inputs, max_new_tokens=6) for model in pair)
    assert torch.equal(got, want)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("queries", "form"), [(1, "indices"), (40, "mask")])
def test_indices_name_the_keys(device, queries, form, masked, rapt_calls):
    q = normal(device, 2, 4, queries, 8, dtype=torch.float32)
    k, v = normal(device, 2, 2, 4, 50, 8, dtype=torch.float32, seed=1)
    indices = normal(device, 2, queries, 50, seed=2).argsort()[..., :6].int()
    chosen = torch.zeros(2, queries, 50, dtype=torch.bool, device=device)
    chosen = chosen.scatter(2, indices[..., :5].long(), True)[:, None]
    indices[..., 5] = -1
    bias = normal(device, 2, 1, queries, 50, dtype=torch.float32, seed=3)
    got, _ = attend_directly(q, k, v, bias if masked else None, indices=indices)
    torch.testing.assert_close(got, sdpa(q, k, v, (bias * masked).masked_fill(~chosen, -torch.inf)))
    assert ("indices" in rapt_calls[0]) == (form == "indices")


@torch.no_grad()
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_batch_without_padding(device, family, use_cache, rapt_calls):
    import transformers

    fast, eager = models(device, family, **DECODERS[family])
    texts = batch("cpu", "none")["input_ids"].flatten()[: sum(LENGTHS)].split(LENGTHS)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": text.tolist()} for text in texts])
    inputs = {
        name: each.to(device) if torch.is_tensor(each) else each for name, each in inputs.items()
    }
    want = torch.cat([eager(text[None].to(device)).logits for text in texts], 1)
    got = fast(**inputs, use_cache=use_cache).logits
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert rapt_calls and not any("mask" in call for call in rapt_calls)


@pytest.mark.parametrize("masked", [False, True])
def test_prefix_sums_count_through_the_batch(masked):
    q, k, v = normal("cpu", 3, 2, 2, 9, 8, dtype=torch.float32)
    sums = torch.tensor([0, 4, 9, 11, 16], dtype=torch.int32)
    documents = torch.tensor([[0] * 4 + [1] * 5, [2] * 2 + [3] * 5 + [-1] * 2])[:, None, :, None]
    visible = (documents == documents.mT) & (documents >= 0)
    mask = torch.ones(9, 9, dtype=torch.bool).tril() if masked else None
    got, _ = attend_directly(q, k, v, mask, cu_seq_lens_q=sums, cu_seq_lens_k=sums)
    torch.testing.assert_close(got, sdpa(q, k, v, visible.tril()))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_continuous_batching(device, family, rapt_calls):
    """Prompts come in chunks beside decodes. Only full attention has a table of pages."""
    transformers = pytest.importorskip("transformers", minversion="5.27")

    fast, eager = models(device, family, **DECODERS[family])
    tokens = batch("cpu", "none")["input_ids"].flatten().tolist()
    prompts = [tokens[:21], tokens[3:5], tokens[:13], tokens[20:]]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=16)
    results = fast.generate_batch(prompts, settings, sizes, progress_bar=False)
    assert len(results) == len(prompts) and fast.config._attn_implementation == "rapt"
    assert any("page_table" in call for call in rapt_calls) == (family == "llama")
    assert not any("mask" in call for call in rapt_calls)
    for result in results.values():
        prompt = torch.tensor([result.prompt_ids], device=device)
        want = eager.generate(prompt, max_new_tokens=6, do_sample=False)
        assert result.generated_tokens == want[0, prompt.shape[1] :].tolist()
