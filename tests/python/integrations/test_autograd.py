"""A backward pass through any result raises, and autograd learns of every write."""

import pytest
import torch
from harness.sdpa import TRACERS, assert_as_math, qkv
from torch.autograd import forward_ad

import rapt
import rapt.flash_attn2


def written_by_attention(x):
    out = torch.empty(x.shape, device=x.device)
    rapt.attention(x, x, x, out=out)
    return out


def written_by_merge(x):
    out = torch.empty(x.shape, device=x.device)
    rapt.merge([x], [x[..., 0].detach()], out=out)
    return out


def written_by_append(x):
    caches = torch.zeros(2, *x.shape, device=x.device)
    rapt.append(caches[0], caches[1], x.detach(), x, kv_lens=[0, 0])
    return caches


def attend(x, **options):
    return rapt.attention(*[x.detach()] * 3, **options)


RESULTS = {
    "attention": lambda x: rapt.attention(x, x, x),
    "lse": lambda x: rapt.attention(x, x, x, return_lse=True)[1],
    "mask": lambda x: attend(x, mask=x[..., :5]),
    "sinks": lambda x: attend(x, sinks=x[0, :, 0, 0]),
    "alibi_slopes": lambda x: attend(x, alibi_slopes=x[0, :, 0, 0]),
    "merge": lambda x: rapt.merge([x.detach()], [x[..., 0]])[0],
    "onnx_attention": lambda x: rapt.onnx_attention(x, x, x)[0],
    "quantize": lambda x: rapt.quantize(x, "fp8").scale,
    "dequantize": lambda x: rapt.quantize(x, "mxfp8").dequantize(),
    "quantized_keys": lambda x: rapt.attention(x.detach(), rapt.quantize(x, "fp8"), x.detach()),
    "attention_out": written_by_attention,
    "merge_out": written_by_merge,
    "append": written_by_append,
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_backward_pass_raises(device, name):
    x = qkv(device, dtype=torch.float32)[0].requires_grad_()
    result = RESULTS[name](x * 2)
    with torch.no_grad():
        plain = RESULTS[name](x * 2)
    assert torch.equal(result, plain) and not plain.requires_grad
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (x.sum() + result.sum()).backward()


@pytest.mark.parametrize("name", ["attention", "merge", "attention_out", "append"])
@pytest.mark.parametrize("tracer", ["compile", "export", "make_fx"])
def test_a_graph_traced_without_gradients_raises_too(tracer, name):
    x = qkv("cpu", dtype=torch.float32)[0]
    graph = TRACERS[tracer](RESULTS[name], (x,))
    result = graph(x.clone().requires_grad_())
    assert torch.equal(result, RESULTS[name](x))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.sum().backward()


def test_a_forward_mode_gradient_raises():
    q, k, v = qkv("cpu")
    with forward_ad.dual_level():
        assert_as_math(rapt.attention(q, k, v), q, k, v)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            rapt.attention(q, k, torch._make_dual(v, k, 0))


def test_a_leaf_that_needs_a_gradient_is_not_written():
    q, k, v = qkv("cpu")
    out = torch.zeros_like(q).requires_grad_()
    with pytest.raises(RuntimeError, match="does not allow out to be written"):
        rapt.attention(q, k, v, out=out)
    assert not out.any()


WRITES = {
    "attention": lambda x, target: rapt.attention(x, x, x, out=target),
    "merge": lambda x, target: rapt.merge([x], [x[..., 0].float()], out=target),
    "k_cache": lambda x, target: rapt.append(target, x.clone(), x, x, kv_lens=[0, 0]),
    "v_cache": lambda x, target: rapt.append(x.clone(), target[:], x, x, kv_lens=[0, 0]),
    "flash": lambda x, target: rapt.flash_attn2.flash_attn_with_kvcache(
        x, target, x.clone(), x, x, cache_seqlens=0
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_saved_tensor_is_noticed(device, name):
    x = qkv(device)[0]
    weight, target = torch.ones_like(x).requires_grad_(), torch.ones_like(x)
    loss = (weight * target).sum()
    WRITES[name](x, target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_what_is_written_gets_a_new_version(device):
    x = qkv(device)[0]
    blocks, scaled = rapt.quantize(x, "mxfp8"), rapt.quantize(x, "fp8")
    tensors = (blocks.data, blocks.scale, scaled.data, scaled.scale, x)
    before = [each._version for each in tensors]
    rapt.append(blocks, scaled, x, x, kv_lens=[0, 0])
    risen = [each._version > old for each, old in zip(tensors, before, strict=True)]
    assert risen == [True, True, True, False, False]


def test_a_cache_made_in_inference_mode_can_be_written_outside_it():
    x = qkv("cpu")[0]
    with torch.inference_mode():
        caches = torch.zeros_like(x), torch.zeros_like(x)
    rapt.append(*caches, x, x, kv_lens=[0, 0])
    assert torch.equal(caches[1], x)
