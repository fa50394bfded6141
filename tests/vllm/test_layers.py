"""What no engine on a CPU asks of the backends, against float64 under an explicit mask."""

import math
from types import SimpleNamespace

import pytest
import torch
from harness.checks import assert_right
from harness.memory import same_bits
from harness.quantized_out import GuardedQuantized
from harness.reference import reference
from harness.simple import normal
from layers import PAGE, PAGES, Runner, each_sequence, visible
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.kv_cache_layout import KVCacheLayout

import rapt
from rapt.vllm._backends import SparseLatent, Standard
from rapt.vllm._latent import Prefill

BF16 = torch.bfloat16
HEADS, KV_HEADS = 4, 2
MIXED_STEP = [(1, 70), (4, 33), (4, 100), (50, 50), (30, 90)]  # with two drafts to verify
ELEMENTS = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def stored(x, scale, kv_cache_dtype):
    """What a cache gives back, in float32."""
    if kv_cache_dtype not in ELEMENTS:
        return x
    scale = scale.reshape(-1, 1)
    return (x.float() / scale).to(ELEMENTS[kv_cache_dtype]).float() * scale


class Layer(Runner):
    def __init__(
        self, dims=(64, 64), order=KVCacheLayout.LBNHC, cache="auto", kind="decoder", **rest
    ):
        super().__init__(Standard, **rest)
        self.dims, self.kv_cache_dtype = dims, cache
        self.impl = Standard.get_impl_cls()(
            HEADS, dims[0], 0.1, KV_HEADS, None, self.layer.sliding_window, cache, None, kind
        )
        shape, axes = (3, PAGES, KV_HEADS, PAGE, sum(dims)), order.stride_order
        layers = torch.empty_permuted(shape, axes, dtype=BF16 if cache == "auto" else torch.uint8)
        self.cache = layers.fill_(math.nan if cache == "auto" else 0xFF)[1]

    def run(self, step, sequences, shared_keys=0):
        """Fills the cache and attends. Gives each sequence's out, q, k and v."""
        keys = [count for _, count in sequences]
        q = normal("cpu", step.num_actual_tokens + 3, HEADS, self.dims[0], dtype=BF16)
        k, v = (
            normal("cpu", sum(keys), KV_HEADS, d, dtype=BF16, seed=d + n)
            for n, d in enumerate(self.dims)
        )
        for each in (k, v):
            for own in each.split(keys)[1:]:
                own[:shared_keys] = each[:shared_keys]
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, step.slot_mapping)
        out = q.new_full((len(q), HEADS, self.dims[1]), math.nan)
        with rapt.record() as self.calls:
            self.impl.forward(self.layer, q, None, None, self.cache, step, out)
        assert out[step.num_actual_tokens :].isnan().all()
        k = stored(k, self.layer._k_scale, self.kv_cache_dtype)
        v = stored(v, self.layer._v_scale, self.kv_cache_dtype)
        return each_sequence(sequences, of_queries=(out, q), of_keys=(k, v))

    def check(self, step, sequences, rule=lambda _index: {}, **more):
        for index, (out, q, k, v) in enumerate(self.run(step, sequences, **more)):
            mask = visible(*sequences[index], window=self.layer.sliding_window, **rule(index))
            assert_right(out, None, q, k, v, layout="bshd", scale=0.1, mask=mask)

    def build(self, sequences, **more):
        return self.builder.build(0, self.lay_out(sequences, **more))


@pytest.mark.parametrize("order", KVCacheLayout, ids=lambda order: order.name)
@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_e5m2"])
def test_each_order_and_type_of_cache(order, cache):
    layer = Layer(order=order, cache=cache)
    layer.check(layer.build(MIXED_STEP, padded=(8, 96)), MIXED_STEP)
    assert ("FP8" in layer.calls[0].features) == (cache != "auto")


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("padded", "is_dense"), [(None, True), ((8, 8), True), ((3, 8), False)])
def test_a_step_of_decodes_has_dense_queries(padded, is_dense, window):
    layer, decodes = Layer(window=window), [(1, 70), (1, 1), (1, 33)]
    layer.check(layer.build(decodes, padded=padded), decodes)
    assert ("packed queries" not in layer.calls[0].features) == is_dense


def assert_rounded(out, call):
    results = reference(**call)
    assert_right(
        out.unrounded(results),
        torch.cat([each.lse for each in results], 1).float(),
        **call,
        results=results,
    )


@pytest.mark.parametrize("sequences", [MIXED_STEP, [(1, 70), (1, 33)]])
def test_a_fused_fp8_output(sequences):
    layer = Layer()
    assert layer.impl.fused_output_quant_supported(quant_utils.kFp8StaticTensorSym)
    assert not layer.impl.fused_output_quant_supported(quant_utils.kNvfp4Dynamic)
    step = layer.build(sequences)
    _, q, k, v = (torch.cat(each, 1)[0] for each in zip(*layer.run(step, sequences), strict=True))
    q_lens, kv_lens = zip(*sequences, strict=True)
    call = {"q": q, "k": k, "v": v, "q_lens": q_lens, "kv_lens": kv_lens}
    call |= {"layout": "thd", "scale": 0.1, "causal": True}
    out = GuardedQuantized(call, "tensor")
    layer.impl.forward(layer.layer, q, k, v, layer.cache, step, out.tensor.data, out.tensor.scale)
    assert_rounded(out, call)


@pytest.mark.parametrize(("capability", "fuses"), [((9, 0), True), ((10, 3), False)])
def test_on_sm100_vllm_quantises_the_output(monkeypatch, capability, fuses):
    layer = Layer()
    found = classmethod(lambda *_, **__: DeviceCapability(*capability))
    monkeypatch.setattr(type(current_platform), "get_device_capability", found)
    assert layer.impl.fused_output_quant_supported(quant_utils.kFp8StaticTensorSym) == fuses


def test_a_fused_fp8_output_of_a_latent_prefill():
    prefill, sums = Prefill.__new__(Prefill), torch.tensor([0, 30, 70], dtype=torch.int32)
    prefill.scale, prefill._prefill_metadata = 0.1, SimpleNamespace(query_start_loc=sums)
    assert prefill.supports_quant_output(quant_utils.kFp8StaticTensorSym)
    q, k, v = (
        normal("cpu", 70, HEADS, d, dtype=BF16, seed=n) for n, d in enumerate([192, 192, 128])
    )
    call = {"q": q, "k": k, "v": v, "cu_seqlens_q": sums, "cu_seqlens_kv": sums}
    call |= {"layout": "thd", "scale": 0.1, "causal": True}
    out = GuardedQuantized(call, "tensor")
    data = out.tensor.data
    assert prefill.run_prefill_new_tokens(q, k, v, False, data, out.tensor.scale) is data
    assert_rounded(out, call)


def test_fp8_scales_for_each_head():
    layer = Layer(cache="fp8")
    layer.layer._k_scale, layer.layer._v_scale = torch.tensor([[0.02, 0.5], [1.0, 0.03]])
    layer.check(layer.build(MIXED_STEP), MIXED_STEP)


@pytest.mark.parametrize("dims", [(512, 512), (192, 128), (80, 80)])
def test_head_sizes(dims):
    layer = Layer(dims)
    layer.check(layer.build(MIXED_STEP), MIXED_STEP)


@pytest.mark.parametrize(("kind", "window"), [("encoder_decoder", None), ("decoder", 12)])
def test_a_step_that_is_not_causal(kind, window):
    layer = Layer(kind=kind, window=window)
    layer.check(layer.build(MIXED_STEP, causal=False), MIXED_STEP, lambda _: {"causal": False})


@pytest.mark.parametrize("causal", [True, [1, 0, 1, 0, 1]])
@pytest.mark.parametrize("use_mm_prefix", [True, False])
@pytest.mark.parametrize(("window", "clamps"), [(None, False), (24, False), (12, True)])
def test_images_and_causality_for_each_sequence(causal, use_mm_prefix, window, clamps):
    images = {0: [(3, 20)], 3: [(0, 9), (20, 43)], 4: [(55, 70), (80, 95)]}
    layer = Layer(window=window, use_mm_prefix=use_mm_prefix)
    flags = causal if causal is True else torch.tensor(causal, dtype=torch.int32)

    def rule(index):
        own = images.get(index, ()) if use_mm_prefix else ()
        return {"causal": causal is True or causal[index], "images": own, "clamps": clamps}

    layer.check(layer.build(MIXED_STEP, causal=flags, mm_req_doc_ranges=images), MIXED_STEP, rule)
    assert ("key_ranges" in layer.calls[0].features) == (use_mm_prefix or causal is not True)


def test_decodes_after_an_image_take_no_ranges():
    layer, decodes = Layer(), [(1, 70), (1, 30)]
    assert not layer.build(decodes, mm_req_doc_ranges={0: [(3, 20)], 1: []}).key_ranges


@pytest.mark.parametrize("per_sequence", [False, True])
def test_a_captured_step_follows_later_ones(per_sequence):
    """A replayed graph reads the tensors of the step that was captured, and no others."""
    layer, flags = Layer(), torch.ones(36, dtype=torch.int32)
    more = {"padded": (36, 96), "causal": flags if per_sequence else True}
    captured = layer.builder.build_for_cudagraph_capture(layer.lay_out([(1, 1)] * 36, **more))
    sharing = [(1 + index % 3, 200 + 2 * index) for index in range(33)]
    for sequences, shared_pages in [(sharing, 11), (MIXED_STEP, 0), (sharing[:2], 3)]:
        flags[1] = not flags[1]
        captured.slot_mapping = layer.build(
            sequences, shared_pages=shared_pages, **more
        ).slot_mapping
        rule = lambda index: {"causal": not per_sequence or bool(flags[index])}  # noqa: E731
        layer.check(captured, sequences, rule, shared_keys=shared_pages * PAGE)
        assert per_sequence or captured.shared_prefix == shared_pages * PAGE


def test_the_prefix_is_that_of_most_sequences():
    layer = Layer()
    common = layer.lay_out([(1, 100)] * 30 + [(1, 20), (30, 30)], shared_pages=5)
    for others, pages in [(0, 5), (13, 5), (14, 2)]:
        common.block_table_tensor[1 : 1 + others, 2] = PAGES - 1
        assert layer.builder.build(0, common).shared_prefix == pages * PAGE


def test_the_prefix_is_counted_again_only_for_another_batch():
    layer = Layer()
    for keys, shared_pages, found in [(100, 5, 5), (101, 3, 5), (90, 3, 3)]:
        step = layer.build([(1, keys)] * 32, shared_pages=shared_pages)
        assert step.shared_prefix == found * PAGE


@pytest.mark.parametrize("reason", [{"window": 64}, {"is_draft_layer": True}])
def test_layers_that_share_no_prefix(reason):
    assert Layer().build([(1, 100)] * 32, shared_pages=5).shared_prefix == 5 * PAGE
    assert Layer(**reason).build([(1, 100)] * 32, shared_pages=5).shared_prefix is None


def test_under_batch_invariance_a_token_has_the_same_bits_in_any_step(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    layer = Layer()
    steps = [(200, 300)], [(1, 300), (40, 90)], [(37, 300), (1, 5)]
    q = normal("cpu", 200, HEADS, 64, dtype=BF16)
    k, v = normal("cpu", 2, 300, KV_HEADS, 64, dtype=BF16, seed=1)
    outs = []
    for sequences in steps:
        step, own = layer.build(sequences), sequences[0][0]
        layer.cache.zero_()
        layer.impl.do_kv_cache_update(layer.layer, k, v, layer.cache, step.slot_mapping)
        queries = torch.cat([q[-own:], q])[: step.num_actual_tokens]
        out = layer.impl.forward(layer.layer, queries, k, v, layer.cache, step, queries.clone())
        outs.append(out[:own])
    assert all(same_bits(out, outs[0][-len(out) :]) for out in outs[1:])


@pytest.mark.parametrize(
    ("cache", "rotary", "width"),
    [("auto", 64, 576), ("auto", 0, 512), ("fp8", 64, 576), ("fp8_ds_mla", 64, 656)],
)
def test_each_latent_cache_with_lists_and_sinks(cache, rotary, width):
    runner, sinks = Runner(SparseLatent), normal("cpu", HEADS, dtype=torch.float32)
    step = runner.builder.build(0, runner.lay_out(MIXED_STEP))
    lists = torch.rand(100, 120, generator=torch.Generator().manual_seed(0)).argsort()[:, :40] - 5
    impl = SparseLatent.get_impl_cls()(
        num_heads=HEADS, head_size=512 + rotary, scale=0.05, kv_cache_dtype=cache,
        kv_lora_rank=512, topk_indices_buffer=lists.int(), sinks=sinks,
    )  # fmt: skip
    pool = torch.zeros(PAGES, PAGE, width, dtype=BF16 if cache == "auto" else torch.uint8)
    q = normal("cpu", step.num_actual_tokens, HEADS, 512 + rotary, dtype=BF16)
    k = normal("cpu", len(step.slot_mapping), 1, 512 + rotary, dtype=BF16, seed=1)
    scale = runner.layer._k_scale
    impl.do_kv_cache_update(k[:, 0, :512], k[..., 512:], pool, step.slot_mapping, cache, scale)
    out, _ = impl.forward_mqa(q.split([512, rotary], -1), pool, step, runner.layer)
    assert same_bits(out, impl.forward_mqa(q, pool, step, runner.layer)[0])

    if cache == "fp8_ds_mla":
        data, scales, tail = pool.flatten(0, 1)[step.slot_mapping].split([512, 16, 128], -1)
        scales = scales.view(torch.float32).repeat_interleave(128, -1)
        held = torch.cat([data.view(ELEMENTS["fp8"]).float() * scales, tail.view(BF16)], -1)
        assert (held - k[:, 0]).norm() < 0.04 * k.float().norm()
        k = held[:, None]
    parts = each_sequence(MIXED_STEP, of_queries=(out, q, lists), of_keys=[stored(k, scale, cache)])
    for out, q, named, k in parts:
        mask = (named[..., None] == torch.arange(k.shape[1])).any(-2)
        options = {"layout": "bshd", "scale": 0.05, "sinks": sinks, "mask": mask}
        assert_right(out, None, q, k, k[..., :512], **options)
