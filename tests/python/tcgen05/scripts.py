"""Tiny kernels, written as a few words for each warp."""

import torch
from harness import tcgen05

F16, MXFP8 = 0x08200010, 0x08A00000  # 128 x 128
TILE = 1 << 46 | 2 << 61 | 64 << 32 | 2048 >> 4  # K-major under the widest swizzle, at 2048
SCALES = 1 << 46 | 8 << 32 | 2048 >> 4
ELECTED = "elect.sync _|one, -1; @one"
MMA = f"{ELECTED} tcgen05.mma.cta_group::1.kind"
SCALED_MMA = f"{MMA}::mxf8f6f4.block_scale.block32"
TENSOR = f"{ELECTED} cp.async.bulk.tensor.2d"
# A word's numbers follow it after colons. An mbarrier goes by its offset, and needs one arrival.
WORDS = {
    "ld": "tcgen05.ld.sync.aligned.32x32b.x1.b32 {{loaded}}, [lanes + {0}];",
    "st": "tcgen05.st.sync.aligned.32x32b.x1.b32 [lanes + {0}], {{thread}};",
    "ld_lane_0": "tcgen05.ld.sync.aligned.32x32b.x1.b32 {{loaded}}, [0];",
    "ld_packed": "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {{loaded}}, [lanes];",
    "ld_16_lanes": "tcgen05.ld.sync.aligned.16x64b.x1.b32 {{loaded}}, [lanes];",
    "ld_by_one": f"{ELECTED} tcgen05.ld.sync.aligned.32x32b.x1.b32 {{{{loaded}}}}, [lanes];",
    "ld_scattered": "tcgen05.ld.sync.aligned.32x32b.x1.b32 {{loaded}}, [thread];",
    "wait_ld": "tcgen05.wait::ld.sync.aligned;",
    "wait_st": "tcgen05.wait::st.sync.aligned;",
    "before": "tcgen05.fence::before_thread_sync;",
    "after": "tcgen05.fence::after_thread_sync;",
    "proxy": "fence.proxy.async.shared::cta;",
    "mma": f"{MMA}::f16 [{{0}}], {TILE}, {TILE}, {F16}, 0;",
    "mma_as": f"{MMA}::f16 [0], {TILE}, {{0}}, {{1}}, 0;",
    "mma_from": f"{MMA}::f16 [{{0}}], [{{1}}], {TILE}, {F16}, 0;",
    "mma_scaled": f"{SCALED_MMA} [{{0}}], {TILE}, {TILE}, {MXFP8}, [{{1}}], [{{1}}], 0;",
    "cp": f"{ELECTED} tcgen05.cp.cta_group::1.32x128b.warpx4 [{{0}}], {SCALES};",
    "commit": f"{ELECTED} tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64"
    " [1024 + {0}];",
    "commit_by_another": "setp.eq.u32 one, %laneid, 1; @one"
    " tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [1024];",
    "alloc": "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [1100], {0};",
    "dealloc": "tcgen05.dealloc.cta_group::1.sync.aligned.b32 {0}, {1};",
    "relinquish": "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;",
    "init": f"{ELECTED} mbarrier.init.shared::cta.b64 [1024 + {{0}}], 1;",
    "init_fence": "fence.mbarrier_init.release.cluster;",
    "arrive": f"{ELECTED} mbarrier.arrive.shared::cta.b64 _, [1024 + {{0}}];",
    "expect": f"{ELECTED} mbarrier.arrive.expect_tx.shared::cta.b64 _, [1024 + {{0}}], {{1}};",
    "wait": "{{again: mbarrier.try_wait.parity.shared::cta.b64 one, [1024 + {0}], {1};"
    " @!one bra again;}}",
    "sync": "bar.sync 1, 64;",
    "sync_all": "bar.sync 0;",
    "store": "st.shared.b32 [{0}], thread;",
    "load": "ld.shared.b32 loaded, [{0}];",
    "tma_load": f"{TENSOR}.shared::cta.global.mbarrier::complete_tx::bytes"
    " [2048], [map, {{0, 0}}], [1024 + {0}];",
    "tma_store": f"{TENSOR}.global.shared::cta.bulk_group [map, {{{{0, 0}}}}], [2048];"
    " cp.async.bulk.commit_group;",
    "wait_stores": "cp.async.bulk.wait_group.read 0;",
    "keep": "st.global.b32 [out + 1024], loaded;",
    "peek": "ld.global.b32 loaded, [out];",
}
BOX_BYTES = 1024
SET_UP = "alloc:512 init:0 init:8 init_fence"


def spelt(script):
    words = (word.split(":") for word in script.split())
    return "\n".join(WORDS[name].format(*numbers) for name, *numbers in words)


def run(*, set_up=SET_UP, end="dealloc:0:512", **warps):
    """Takes `w0="..."` and so on, of 8 warps. Gives what `keep` has kept."""
    scripts = "".join(
        f"setp.ne.u32 one, warp, {name[1]}; @one bra {name};\n{spelt(script)}\n{name}:\n"
        for name, script in warps.items()
    )
    ptx = f"""
        .entry script(.param .align 64 .b8 given_map[128], .param .u64 given_out) {{
        .reg .pred one; .reg .b32 thread, warp, lanes, loaded; .reg .b64 map, out;
        mov.u32 thread, %tid.x; shr.u32 warp, thread, 5;
        and.b32 lanes, warp, 3; shl.b32 lanes, lanes, 21;
        cvta.param.u64 map, given_map; ld.param.u64 out, [given_out];
        setp.ne.u32 one, warp, 0; @one bra begun;
        {spelt(set_up)}
        begun: bar.sync 0;
        {scripts}
        {spelt("before sync_all after")}
        setp.ne.u32 one, warp, 0; @one ret;
        {spelt(end)}
        }}"""
    memory = torch.zeros(9, 32, dtype=torch.int32)
    box = tcgen05.tensor_map(memory[:8], (8, 32), 128)
    tcgen05.run(ptx, [box, memory], threads=256, shared_bytes=20 * 1024)
    return memory[8, 0].item()
