"""How vLLM finds the backend, and what the backend declines."""

import pickle
import sys

import pytest
import torch
import vllm
from harness.processes import run_python
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

import rapt.vllm

load_general_plugins()


def choose(**settings):
    """As vLLM's CUDA platform does: the reasons to decline, and the class to load."""
    usual = {"head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"}
    configuration = AttentionSelectorConfig(**usual | {"block_size": None} | settings)._asdict()
    backend = AttentionBackendEnum["RAPT"].get_class()
    reasons = backend.validate_configuration(device_capability=None, **configuration)
    return reasons, backend.full_cls_name()[1]


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"use_mla": True, "use_sparse": True, "kv_cache_dtype": "fp8_ds_mla"}, "SparseLatent"),
        ({"use_mla": True, "use_batch_invariant": True}, "Latent"),
        ({"use_mm_prefix": True, "has_sink": True, "has_sliding_window": True}, "Standard"),
        ({"use_non_causal": True, "use_adaptive_verification": True}, "Standard"),
    ],
)
def test_one_name_gives_each_backend(settings, name):
    assert choose(**settings) == ([], name)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "a float16 cache needs a model of that type"),
        ({"head_size": 2048}, "head_size"),
        ({"block_size": 8}, "block_size"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_sparse": True}, "sparse"),
        ({"use_dcp": True}, "DCP"),
        ({"use_mla": True, "use_dcp": True}, "DCP"),
        ({"use_mla": True, "use_pcp": True}, "PCP"),
        ({"use_mla": True, "has_sliding_window": True}, "sliding window"),
        ({"use_mla": True, "kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"use_mla": True, "use_sparse": True, "use_pcp": True}, "PCP"),
        ({"use_mla": True, "use_sparse": True, "use_hisparse": True}, "HiSparse"),
    ],
    ids=str,
)
def test_what_is_declined(settings, words):
    (reason,), _ = choose(**settings)
    assert words in reason


def test_registering_twice_changes_nothing():
    member = AttentionBackendEnum["RAPT"]
    rapt.vllm.register()
    assert pickle.loads(pickle.dumps(member)) is member is AttentionBackendEnum["RAPT"]


@pytest.mark.parametrize("entry_point", [rapt.vllm.register, rapt.vllm.choose_platform])
def test_another_release_gets_a_warning_and_nothing_else(entry_point, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.360.1")
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends", None)
    with pytest.warns(UserWarning, match=r"vLLM is version 0\.360\.1; rapt needs 0\.36\.x"):
        assert entry_point() is None


def test_the_cpu_platform_is_only_for_those_who_ask(monkeypatch):
    monkeypatch.delenv("RAPT_VLLM_CPU")
    assert rapt.vllm.choose_platform() is None


def test_importing_rapt_does_not_import_vllm():
    assert run_python("import rapt.vllm; print('vllm' in sys.modules)") == "False"
