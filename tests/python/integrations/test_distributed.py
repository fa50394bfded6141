"""`rapt.distributed.attention` over gloo on loopback, and NCCL, against float64 over all keys."""

import datetime
import itertools
import math
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from harness.checks import BOUNDS, assert_right, reported_in_one_line
from harness.memory import same_bits
from harness.processes import python_path
from harness.simple import normal

import rapt

SEEDS = {"cpu": 100, "cuda": 20}  # processes that share a GPU take slow turns


def draw_options(rng, device, batch, heads):
    choices = {
        "causal": True, "window": (rng.choice([-1, 0, 5, 30]), rng.choice([-1, 0, 4])),
        "softcap": 3.0, "scale": 0.1, "sinks": normal(device, heads, dtype=torch.float32),
        "alibi_slopes": normal(device, heads, dtype=torch.float32).abs() / 8,
        "q_offset": rng.choice([0, -2, 17, torch.arange(batch, device=device) * 9]),
        "out_dtype": torch.float32,
    }  # fmt: skip
    return {name: value for name, value in choices.items() if rng.random() < 0.4}


def draw_case(seed, device, rank, ranks):
    """q, then k, v and options for the whole call, and for this rank's."""
    rng = random.Random(seed)
    dtype, layout = rng.choice(list(BOUNDS)), rng.choice(["bhsd", "bshd", "thd"])
    batch, heads, queries = rng.randint(1, 3), rng.choice([2, 6]), rng.choice([1, 7, 40])
    ragged = layout == "thd" or rng.random() < 0.3
    runs = [[rng.choice([0, 1, 13, 50]) for _ in range(ranks)] for _ in range(batch)]
    runs = runs if ragged else runs[:1] * batch
    totals, mine = [sum(run) for run in runs], [run[rank] for run in runs]
    firsts = [sum(run[:rank]) for run in runs]
    whole = draw_options(rng, device, batch, heads) | {"layout": layout}
    local = dict(whole)

    q = normal(device, batch, queries, heads, 32, dtype=dtype)
    full = normal(device, 2, batch, max(totals), 2, 32, dtype=dtype, seed=seed + 1)
    shard = full.new_full((2, batch, max(mine), 2, 32), math.nan)
    for index, (first, count) in enumerate(zip(firsts, mine, strict=True)):
        shard[:, index, :count] = full[:, index, first : first + count]
    if layout == "thd":
        q = q.flatten(0, 1)
        whole["q_lens"] = local["q_lens"] = [queries] * batch
        whole["kv_lens"], local["cu_seqlens_kv"] = totals, [0, *itertools.accumulate(mine)]
        full, shard = (
            torch.cat([keys[:, index, :count] for index, count in enumerate(counts)], 1)
            for keys, counts in ((full, totals), (shard, mine))
        )
    elif ragged:
        whole["kv_lens"], local["kv_lens"] = totals, torch.tensor(mine, device=device)
    elif rng.random() < 0.3:
        whole["mask"] = normal(device, queries, totals[0]) > -1
        local["mask"] = whole["mask"][:, firsts[0] : firsts[0] + mine[0]]
    if rng.random() < 0.3:
        whole["qv"] = local["qv"] = (q.transpose(1, 2) if layout == "bhsd" else q).flip(-1)
    first_keys = torch.tensor(firsts, device=device)[:, None, None].expand(-1, queries, 1)
    first_keys = first_keys.flatten(0, 1) if layout == "thd" else first_keys
    if rng.random() < 0.3:
        whole["key_ranges"] = torch.tensor([9, 60], device=device)
        local["key_ranges"] = whole["key_ranges"] - first_keys
    if rng.random() < 0.3:
        whole["indices"] = torch.arange(0, 150, 2, device=device)
        local["indices"] = (whole["indices"] - first_keys).unsqueeze(-3)
    if layout == "bhsd":
        q, full, shard = (each.transpose(-3, -2) for each in (q, full, shard))
    return q, (*full, whole), (*shard, local)


def check_seed(seed, device, group=None):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    q, (k, v, whole), (my_k, my_v, local) = draw_case(seed, device, rank, ranks)
    out, lse = rapt.distributed.attention(q, my_k, my_v, group=group, return_lse=True, **local)
    assert out.dtype == whole.get("out_dtype", q.dtype)
    assert_right(out, lse, q, k, v, **whole)
    one_call = rapt.attention(q, k, v, **whole).double()
    bound = max(BOUNDS[q.dtype], BOUNDS[out.dtype])
    assert (out - one_call).norm() <= 2 * bound * one_call.norm()
    mine = out if dist.get_backend() == "nccl" else out.cpu()
    first = mine.clone()
    dist.broadcast(first, group=group, group_src=0)
    assert same_bits(first, mine), "ranks disagree"


def check_a_shared_prefix(device):
    """Each rank has three pages of each sequence, and two of rank 0's are the same for all."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    q, (k, v) = normal(device, 4, 1, 6, 32), normal(device, 2, 12 * ranks, 16, 2, 32, seed=1)
    table = torch.arange(12 * ranks, device=device).view(4, -1)
    table[:, :2] = table[0, :2].clone()
    options = {"layout": "bshd", "causal": True}
    mine = {"page_table": table[:, 3 * rank :][:, :3], "kv_lens": [48] * 4}
    mine["shared_prefix"] = 32 if rank == 0 else 0
    mine["kernel"] = "cpu_portable_decode" if device == "cpu" else "sm80_decode"  # so it shares
    assert bool(rapt.explain(q, k, v, **options, **mine).prefix_kernel) == (rank == 0)
    out, lse = rapt.distributed.attention(q, k, v, return_lse=True, **options, **mine)
    assert_right(out, lse, q, k, v, page_table=table, kv_lens=[48 * ranks] * 4, **options)


def run_rank(rank, ranks, store, device):
    torch.set_num_threads(1)
    rapt.set_num_threads(1)
    timeout = datetime.timedelta(seconds=45)
    dist.init_process_group("gloo", store, timeout, world_size=ranks, rank=rank)
    for seed in range(SEEDS[device]):
        with reported_in_one_line(f"seed {seed}"):
            check_seed(seed, device)
    check_a_shared_prefix(device)

    q = normal(device, 1, 2, 3, 8)
    with pytest.raises(ValueError, match="sinks"):
        rapt.distributed.attention(q, q, q, sinks=[0.0])
    with pytest.raises(NotImplementedError, match="backward"):
        rapt.distributed.attention(q.clone().requires_grad_(), q, q).sum().backward()
    others = dist.new_group(range(1, ranks))
    if rank == 0:
        with pytest.raises(ValueError, match="member"):
            rapt.distributed.attention(q, q, q, group=others)
    else:
        for seed in range(10):
            check_seed(seed, device, others)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_sharded_keys(device, ranks, tmp_path):
    command = [sys.executable, __file__, str(ranks), (tmp_path / "store").as_uri(), device]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": python_path()}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path, monkeypatch):
    """NCCL refuses two ranks on one GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        for seed in range(SEEDS["cuda"]):
            with reported_in_one_line(f"seed {seed}"):
                check_seed(seed, "cuda")
        check_a_shared_prefix("cuda")
    finally:
        dist.destroy_process_group()


# The ranks are forked from a fresh process, so that they share one import of PyTorch.
if __name__ == "__main__":
    count, store, device = int(sys.argv[1]), *sys.argv[2:]
    torch.multiprocessing.start_processes(
        run_rank, (count, store, device), count, start_method="fork"
    )
