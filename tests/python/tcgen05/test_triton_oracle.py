"""Triton's sm_100a PTX gives exact results through the model, and not through a misreading."""

import pytest
import torch
import triton
from harness import tcgen05
from triton_kernels import BUILDERS, product

# Each is a slip that a reader of the documents could make, with a kernel that must show it.
MISREADINGS = {
    "LBO and SBO change places": ("bfloat16", {"lbo_bit": 32, "sbo_bit": 16}),
    "SBO serves as LBO": ("bfloat16", {"lbo_bit": 32}),
    "the swizzles count as TMA's do": ("fp8", {"swizzle_32": 4, "swizzle_64": 6}),
    "the narrowest swizzle is taken for 64 bytes": (
        "narrow float16",
        {"swizzle_64": 6, "swizzle_32": 4},
    ),
    "the swizzle takes its bits one higher": ("bfloat16", {"swizzle_from_bit": 8}),
    "SBO steps over 16 rows": ("bfloat16", {"core_rows": 16}),
    "the types of A and B change places": ("fp8", {"a_type_bit": 10, "b_type_bit": 7}),
    "B is taken as K-major": ("bfloat16", {"b_major_bit": 15}),
    "A is taken as K-major": ("narrow float16", {"a_major_bit": 14}),
    "float16 and bfloat16 change places": ("bfloat16", {"bfloat16": 0}),
    "e4m3 and e5m2 change places": ("mxfp8", {"e5m2": 0}),
    "A in tensor memory is packed from the high bits": ("bfloat16", {"first_element_bit": 16}),
    "A's scale byte is ignored": ("mxfp8", {"a_scale_byte_bit": 0}),
    "B's scale byte lies one bit higher": ("pipelined", {"b_scale_byte_bit": 5}),
    "scales have a bias of 128": ("mxfp8", {"scale_bias": 128}),
    "four adjacent rows share a lane of scales": (
        "pipelined",
        {"scale_lane_bit": 2, "scale_column_bit": 0},
    ),
    "the predicate asks to clear": ("bfloat16", {"adds_if": 0}),
}


@pytest.fixture(autouse=True, scope="module")
def shared_cache(tmp_path_factory, worker_id):
    """One for all workers of this run, so that each kernel is compiled about once."""
    folder = tmp_path_factory.getbasetemp()
    with triton.knobs.cache.scope(), triton.knobs.language.scope():
        triton.knobs.cache.dir = str(
            (folder if worker_id == "master" else folder.parent) / "triton"
        )
        triton.knobs.language.default_fp_fusion = False
        yield


@pytest.mark.parametrize("name", BUILDERS)
def test_results_are_exact_in_each_mode(name):
    kernel = product(name)
    assert "tcgen05.mma" in kernel.ptx
    for seed in range(4):
        for mode in tcgen05.MODES:
            with tcgen05.completing(mode, seed):
                assert torch.equal(kernel.run(lenient=True), kernel.want), (mode, seed)


def test_the_kernels_hold_each_form_that_the_model_knows():
    ptx = "".join(product(name).ptx for name in BUILDERS)
    kinds = ("kind::f16", "kind::f8f6f4", "kind::mxf8f6f4")
    for kind in kinds:
        operands = [line.split(",")[1] for line in ptx.splitlines() if kind in line]
        assert {"[" in each for each in operands} == {False, True}, f"{kind} with A in each memory"
    assert "tcgen05.cp" in ptx and "cp.async.bulk.tensor" in ptx


@pytest.mark.parametrize("misreading", MISREADINGS)
def test_a_planted_misreading_is_caught(misreading):
    name, facts = MISREADINGS[misreading]
    kernel = product(name)
    assert torch.equal(kernel.run(lenient=True), kernel.want)
    try:
        result = kernel.run(lenient=True, misreading=facts)
    except tcgen05.Fault:
        return
    assert not torch.equal(result, kernel.want)


def test_only_the_lenient_rules_pass_it():
    with pytest.raises(tcgen05.Fault, match=r"Missing: a tcgen05\.(fence|wait::ld)"):
        product("bfloat16").run()
