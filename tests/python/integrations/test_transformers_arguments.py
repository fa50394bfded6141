"""What models pass to `attn_implementation="rapt"`: types, shapes, and arguments of any name."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness.simple import normal
from harness.tiny_models import DECODERS, assert_same_outputs, attend_directly, batch, models

import rapt

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
sdpa = torch.nn.functional.scaled_dot_product_attention


def floats(*shapes):
    return [normal("cpu", *each, dtype=torch.float32, seed=at) for at, each in enumerate(shapes)]


def with_sinks(q, k, v, sinks, bias=0):
    scores = q.double() @ k.double().mT / q.shape[-1] ** 0.5 + bias
    logits = torch.cat([scores, sinks.double().expand(*scores.shape[:-1], 1)], -1)
    return logits.softmax(-1)[..., :-1] @ v.double()


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt_oss"])
def test_autocast(device, family, dtype, rapt_calls):
    """rapt is as near to float32 as the default attention is. All experts run, so none flips."""
    settings = DECODERS[family] | {"num_experts_per_tok": 2, "experts_implementation": "eager"}
    # In some versions Gemma 2 defaults to "sdpa", which drops its softcap.
    against = "eager" if family == "gemma2" else None
    fast, default = models(device, family, against=against, **settings)
    inputs = batch(device, "left")
    valid = inputs["attention_mask"].bool()
    exact = default(**inputs).logits[valid]
    with torch.autocast(device, dtype):
        got, want = (model(**inputs).logits[valid] for model in (fast, default))
    assert got.dtype == want.dtype and len(rapt_calls) == 2
    assert (got - exact).norm() < 1.5 * (want - exact).norm()


@pytest.mark.parametrize("other", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_autocast_takes_masks_and_sinks_of_any_type(other):
    q, k, v, mask, bias, sinks = floats(*[(2, 2, 5, 8)] * 3, (5, 5), (1, 2, 5, 5), (2,))
    mask, bias, sinks = mask.to(other), bias.to(other), sinks.to(other)
    with torch.autocast("cpu", torch.bfloat16):
        settings = {"position_bias": bias, "s_aux": sinks}
        got, _ = attend_directly(q, k.half(), v.bfloat16(), mask, **settings)
    narrowed = (each.bfloat16() for each in (q, k.half(), v))
    want = with_sinks(*narrowed, sinks[:, None, None], mask + bias)
    assert got.dtype == torch.bfloat16 and (got - want).norm() < 5e-3 * want.norm()


@pytest.mark.parametrize("name", ["token_type_ids", "shift_labels", "seq_idx", "grid_thw", "new"])
def test_an_argument_that_is_only_passed_on_is_ignored(name, rapt_calls):
    inputs = batch("cpu", "none") | {name: torch.ones(3, 9, dtype=torch.long)}
    assert_same_outputs(models("cpu", against="sdpa"), inputs)
    assert len(rapt_calls) == 2


@pytest.mark.parametrize("name", ["block_indices", "head_mask", "cache", "block_table"])
def test_an_argument_that_changes_attention_is_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        attend_directly(*floats(*[(1, 2, 4, 8)] * 3), **{name: torch.zeros(1)})


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("text-classification", SENTIMENT),
        ("feature-extraction", SENTIMENT),
        ("fill-mask", "distilbert/distilbert-base-uncased"),
    ],
)
def test_stock_pipelines(task, name, rapt_calls):
    import transformers

    import rapt.transformers  # noqa: F401

    texts, results = ["What a [MASK] day.", "The film was long, and its plot was [MASK]."], []
    for attention in ("rapt", "sdpa"):
        settings = {"attn_implementation": attention}
        pipeline = transformers.pipeline(task, name, device="cpu", model_kwargs=settings)
        results.append(pipeline(texts, batch_size=2))
    assert len(rapt_calls) == 6
    if task == "feature-extraction":
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
        return
    for got, want in zip(*results, strict=True):
        got, want = (got, want) if task == "fill-mask" else ([got], [want])
        assert got == [each | {"score": pytest.approx(each["score"], rel=1e-4)} for each in want]


@pytest.mark.parametrize("name", ["s_aux", "sinks"])
@pytest.mark.parametrize("shape", [(2,), (1, 2, 1, 1), (3, 2, 5, 1)], ids=str)
def test_sinks_for_each_head_or_each_query(name, shape):
    q, k, v, sinks = floats((3, 2, 5, 8), (3, 2, 7, 8), (3, 2, 7, 8), shape)
    got, _ = attend_directly(q, k, v, is_causal=False, **{name: sinks})
    want = with_sinks(q, k, v, sinks if len(shape) == 4 else sinks[:, None, None])
    torch.testing.assert_close(got, want.float())


@pytest.mark.parametrize(
    "leading",
    [
        [(1, 2), (3, 2), (3, 2)], [(3, 2), (1, 2), (1, 2)], [(3, 2), (3, 2), (1, 2)],
        [(3, 1), (3, 2), (3, 2)], [(1, 2), (3, 1), (1, 2)], [(3, 2), (3, 2), (3, 1)],
    ],
    ids=str,
)  # fmt: skip
def test_batches_and_heads_broadcast(leading):
    q, k, v = floats(*[(*each, 5, 8) for each in leading])
    torch.testing.assert_close(attend_directly(q, k, v)[0], sdpa(q, k, v, is_causal=True))


@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 5, 7), (3, 1, 1, 7), (3, 1, 5, 12)], ids=str)
def test_masks_of_any_rank_and_longer_than_the_keys(shape):
    q, k, v, mask = floats((3, 2, 5, 8), (3, 2, 7, 8), (3, 2, 7, 8), shape)
    for each in (mask, mask > -1):
        want = sdpa(q, k, v, each[..., :7].expand(3, 2, 5, 7))
        torch.testing.assert_close(attend_directly(q, k, v, each)[0], want)


@pytest.mark.parametrize(("window", "left", "right"), [(2, 1, 1), ((2, 1), 2, 1)])
def test_a_window_on_both_sides_with_no_mask(window, left, right):
    q, k, v = floats(*[(1, 2, 6, 8)] * 3)
    got, _ = attend_directly(q, k, v, is_causal=False, sliding_window=window)
    band = torch.ones(6, 6, dtype=torch.bool).triu(-left).tril(right)
    torch.testing.assert_close(got, sdpa(q, k, v, band))


def test_one_module_imports_transformers():
    package, importers = Path(rapt.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            if any(name.split(".")[0] == "transformers" for name in names):
                importers.add(path.name)
    assert importers == {"transformers_private.py"}


def test_an_old_transformers_is_refused(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "5.3.0"')
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import rapt.transformers"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "ImportError: rapt.transformers needs Transformers 5.4 or later, and found 5.3" in errors
