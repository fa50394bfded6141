"""Each model type of Transformers matches its default attention, or is refused as it is loaded."""

import pytest
import torch
from harness.model_sweep import MATCHES, NOT_BUILT, REFUSED, outcome_of
from harness.tiny_models import SIZES, assert_same_outputs, batch, models

pytestmark = pytest.mark.filterwarnings("ignore")

SHARDS = 8
SAMPLE = {
    MATCHES: "bart clip cohere2 deepseek_v32 git gpt2 llama4_text llava modernbert moonshine",
    REFUSED: "bloom data2vec-vision mamba mpnet sam_vision_model",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some default configs name a backbone on the hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("model_type", "outcome"),
    [(name, outcome) for outcome, names in SAMPLE.items() for name in names.split()],
)
def test_a_sample(model_type, outcome):
    assert outcome_of(model_type) == outcome


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_type(shard):
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    outcomes = {name: outcome_of(name) for name in sorted(MODEL_MAPPING_NAMES)[shard::SHARDS]}
    wrong = {name: each for name, each in outcomes.items() if each not in (*SAMPLE, NOT_BUILT)}
    assert not wrong
    assert list(outcomes.values()).count(MATCHES) > len(outcomes) / 4


def test_a_stored_model_is_refused_too(tmp_path):
    import transformers

    import rapt.transformers  # noqa: F401

    config = transformers.BloomConfig(vocab_size=9, hidden_size=8, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"BloomForCausalLM cannot use .* AttentionInterface"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="rapt")


def test_a_part_with_attention_of_its_own_keeps_that(rapt_calls):
    sizes = {
        "vocab_size": 97, "vision_config": {"model_type": "clip_vision_model", **SIZES},
        "text_config": {"model_type": "mpnet", **SIZES},
    }  # fmt: skip
    pair = models("cpu", "vision-text-dual-encoder", "AutoModel", sizes)
    pixels = torch.randn(3, 3, 224, 224)
    assert_same_outputs(pair, batch("cpu", "right") | {"pixel_values": pixels})
    assert len(rapt_calls) == 2
