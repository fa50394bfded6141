"""What the model holds against a kernel, and what it lets pass."""

import pytest
from harness import tcgen05
from scripts import BOX_BYTES, F16, TILE, run

SCHEDULES = [(mode, seed) for mode in tcgen05.MODES for seed in range(3)]

# Right kernels, and the fault for each word that is taken out. Warps 0 and 4 share their lanes.
RIGHT = {
    "st to ld": (
        {"w0": "st:3 wait_st before arrive:0", "w4": "wait:0:0 after ld:3 wait_ld"},
        {"wait_st": "Missing: a tcgen05.wait::st", "before": "Missing: a tcgen05.fence::before",
         "after": "Missing: a tcgen05.fence::after", "arrive:0": "deadlock",
         "wait:0:0": "(ld meets a tcgen05.st|st meets a tcgen05.ld)", "wait_ld": "dealloc meets"},
    ),
    "ld to mma": (
        {"w1": "ld:5 wait_ld before sync", "w2": "sync after mma:0 commit:0 wait:0:0"},
        {"wait_ld": "Missing: a tcgen05.wait::ld", "before": "Missing: a tcgen05.fence::before",
         "after": "Missing: a tcgen05.fence::after", "wait:0:0": "Missing: a wait for its commit"},
    ),
    "mma to ld in one warp": (
        {"w0": "mma:0 commit:0 wait:0:0 after ld:127 wait_ld keep"},
        {"commit:0": "deadlock", "wait:0:0": "Missing: a wait for its commit",
         "after": "Missing: a tcgen05.fence::after", "wait_ld": "uses a tcgen05.ld's register"},
    ),
    "st to ld in one warp": (
        {"w0": "st:0 wait_st ld:0 wait_ld"}, {"wait_st": "Missing: a tcgen05.wait::st"},
    ),
    "store to mma": (
        {"w0": "store:2048 proxy sync", "w1": "sync mma:0 commit:0 wait:0:0"},
        {"proxy": "Missing: a fence.proxy.async"},
    ),
    "TMA to mma, and back": (
        {"w0": f"expect:0:{BOX_BYTES} tma_load:0 wait:8:0 store:2048",
         "w1": "wait:0:0 mma:0 commit:8"},
        {"wait:0:0": "(read meets a TMA load|TMA load meets)", "wait:8:0": "a store meets"},
    ),
    "TMA store": (
        {"w0": "store:2048 proxy tma_store wait_stores"},
        {"proxy": "Missing: a fence.proxy.async", "wait_stores": "no cp.async.bulk.wait_group"},
    ),
    "store to load": (
        {"w0": "store:2052 arrive:0", "w1": "load:2048 wait:0:0 load:2052"},
        {"wait:0:0": "Missing: a barrier"},
    ),
    "two phases": (
        {"w0": "arrive:0 wait:8:0 arrive:0", "w1": "wait:0:0 arrive:8 wait:0:1"},
        {"wait:8:0": "no wait orders this after the last phase"},
    ),
    "ordered by issue": (
        {"w0": "cp:256 mma_scaled:0:256 mma_scaled:0:256 mma_from:128:384 mma:384"
               " commit:0 wait:0:0"},
        {},
    ),
}  # fmt: skip

WRONG = {
    "mma, then cp over its scales": (
        {"w0": "cp:256 commit:0 wait:0:0 after mma_scaled:0:256 cp:256"},
        "cp meets an mma's read of scales",
    ),
    "mma, then mma over its scales": (
        {"w0": "cp:256 mma_scaled:0:256 mma:256"},
        "result meets an mma's read of scales",
    ),
    "mma, then mma from its result": (
        {"w0": "mma:0 mma_from:128:0"},
        "A meets an mma's result.*tcgen05.commit",
    ),
    "overlapping accumulators": ({"w0": "mma:0 mma:64"}, "result meets an mma's result"),
    "one accumulator and two kinds": (
        {"w0": "mma:0 mma_scaled:0:256"},
        "result meets an mma's result",
    ),
    "one accumulator and two warps": (
        {"w0": "mma:0 before sync", "w1": "sync after mma:0"},
        "result meets an mma's result",
    ),
    "A under its result": ({"w0": "mma_from:0:64"}, "writes over its own operand"),
    "another lane commits": ({"w0": "mma:0 commit_by_another"}, "another lane"),
    "scales in one quarter": (
        {"w0": "st:256 wait_st mma_scaled:0:256 commit:0 wait:0:0"},
        "not the same in all four",
    ),
    "a waiter is lapped": (
        {"w0": "arrive:0 wait:0:0 arrive:0", "w1": "wait:0:0"},
        "can miss a phase|deadlock",
    ),
    "too few bytes": (
        {"w0": f"expect:0:{2 * BOX_BYTES} tma_load:0 wait:0:0"},
        "deadlock; warp 0 .* mbarrier at 1024",
    ),
    "a TMA load outlives the block": (
        {"w0": f"expect:0:{BOX_BYTES} tma_load:0"},
        "no wait for a TMA load",
    ),
    "no init": ({"w0": "arrive:16"}, "orders an init"),
    "no fence after init": ({"w0": "init:16 tma_load:16"}, "no fence.mbarrier_init"),
    "a store over an mbarrier": ({"w0": "store:1024"}, "Missing: an mbarrier.inval"),
    "a store past shared memory": ({"w0": "store:21504"}, "outside shared memory"),
    "a named barrier lacks a warp": ({"w0": "sync"}, "deadlock; warp 0 .* named barrier 1"),
    "another warp's lanes": ({"w1": "ld_lane_0"}, "must name lane 32"),
    "one lane loads": ({"w0": "ld_by_one"}, "only some of the lanes"),
    "lanes differ": ({"w0": "ld_scattered"}, "different operands"),
    "past the last column": ({"w0": "mma:400"}, "not all of its tensor memory is allocated"),
    "outside the allocation": (
        {"set_up": "alloc:256", "w0": "st:0"},
        "not all of its tensor memory is allocated",
    ),
    "an odd size": ({"set_up": "alloc:96"}, "power of two"),
    "no room": ({"w0": "alloc:32"}, "would wait for ever"),
    "a growing alloc": ({"set_up": "alloc:32 alloc:64"}, "larger than the one before"),
    "alloc with no permit": ({"set_up": "relinquish alloc:512"}, "follows relinquish"),
    "half a dealloc": ({"end": "dealloc:0:256"}, "matches no alloc"),
    "no dealloc": ({"end": ""}, "no dealloc"),
    "an unknown modifier": ({"w0": "ld_packed"}, r"\.pack::16b is unknown"),
    "an unknown shape": ({"w0": "ld_16_lanes"}, r"known only with \.32x32b"),
    "a misaligned tile": ({"w0": f"mma_as:{TILE + 8}:{F16}"}, "not aligned to its swizzle"),
    "a tile past shared memory": ({"w0": f"mma_as:{TILE + 512}:{F16}"}, "outside shared memory"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_passes_and_needs_each_word(name):
    warps, faults = RIGHT[name]
    for schedule in SCHEDULES:
        with tcgen05.completing(*schedule):
            run(**warps)
            for word, fault in faults.items():
                fewer = {
                    warp: " ".join(each for each in script.split() if each != word)
                    for warp, script in warps.items()
                }
                with pytest.raises(tcgen05.Fault, match=fault):
                    run(**fewer)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails_in_each_mode(name):
    scripts, fault = WRONG[name]
    for schedule in SCHEDULES:
        with tcgen05.completing(*schedule), pytest.raises(tcgen05.Fault, match=fault):
            run(**scripts)


def test_each_unknown_bit_of_a_descriptor_is_refused():
    shared = [(TILE ^ 1 << bit, F16) for bit in (14, 15, 30, 31, *range(46, 62))]
    instruction = [(TILE, F16 ^ 1 << bit) for bit in (*range(15), 17, *range(22, 32))]
    for bits in shared + instruction:
        with pytest.raises(tcgen05.Fault, match="descriptor"):
            run(w0="mma_as:{}:{} commit:0 wait:0:0".format(*bits))


def test_tensor_memory_starts_as_nan():
    assert run(w0="ld:77 wait_ld keep") == -1


def test_the_modes_differ_in_when_a_copy_lands():
    """The model does not watch global memory, so there a warp can look at a TMA store in flight."""

    def has_landed(mode, seed):
        with tcgen05.completing(mode, seed):
            return run(w0="tma_store proxy proxy peek keep wait_stores") != 0

    seen = {mode: {has_landed(mode, seed) for seed in range(20)} for mode in tcgen05.MODES}
    assert seen == {"at_once": {True}, "late": {False}, "random": {False, True}}
