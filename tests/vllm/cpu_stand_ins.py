"""A vLLM plugin that lets its CUDA wheel run on a CPU. PyPI has no CPU build from its makers.

It stands in for the C++ helpers of the standalone CPU runner, and for the kernels of a sparse
model's indexer. Nothing here touches attention.
"""

import torch


def each_request(idx_mapping, query_start_loc):
    """Its index in the runner's tables, and its rows in the batch."""
    starts = query_start_loc.tolist()
    for row, request in enumerate(idx_mapping.tolist()):
        yield row, request, slice(starts[row], starts[row + 1])


def gather_block_table_cpu(table, output, idx_mapping, num_blocks, _rows):
    for row, request in enumerate(idx_mapping.tolist()):
        output[row, : num_blocks[request]] = table[request, : num_blocks[request]]


def compute_slot_mapping_cpu(table, slots, idx_mapping, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for _, request, rows in each_request(idx_mapping, starts) if enabled else ():
        slots[rows] = table[request, positions[rows] // size] * size + positions[rows] % size


def prepare_prefill_inputs_cpu(ids, _next, idx_mapping, starts, tokens, prefill_len, computed):
    for _, request, rows in each_request(idx_mapping, starts):
        if computed[request] < prefill_len[request]:
            ids[rows] = tokens[request, computed[request] :][: rows.stop - rows.start]


def prepare_pos_seq_lens_cpu(idx_mapping, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, request, rows in each_request(idx_mapping, starts):
        seq_lens[row] = computed[request] + rows.stop - rows.start
        positions[rows] = torch.arange(computed[request], seq_lens[row])


def combine_sampled_and_draft_tokens_cpu(ids, idx_mapping, last, starts, seq_lens, prefill_len, *_):
    for row, request, rows in each_request(idx_mapping, starts):
        if seq_lens[row] > prefill_len[request]:
            ids[rows.stop - 1] = last[request]
    return starts[1 : len(idx_mapping) + 1].long() - 1


def post_update_cpu(idx_mapping, computed, last, _bins, sampled, counts, _rejected, starts, *rest):
    tokens, total_len = rest
    for row, request, rows in each_request(idx_mapping, starts):
        computed[request] += rows.stop - rows.start
        if counts[row]:
            last[request] = tokens[request, total_len[request]] = sampled[row, 0]
            total_len[request] += 1


def gumbel_sample_cpu(logits, idx_mapping, temperature, *_):
    assert not temperature[idx_mapping].any(), "this stand-in samples greedily"
    return logits.argmax(-1)


HELPERS = [
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    gumbel_sample_cpu,
]


def list_best_keys(indexer, _hidden_states, q, k, weights):
    """The indexer's own rule, over a cache of float32."""
    from vllm.forward_context import get_forward_context

    step = get_forward_context().attn_metadata[indexer.k_cache.prefix]
    cache, lists = indexer.k_cache.kv_cache, indexer.topk_indices_buffer
    slots = step.slot_mapping
    cache[slots // cache.shape[1], slots % cache.shape[1]] = k.float()
    lists.fill_(-1)
    for row, _, rows in each_request(torch.arange(len(step.seq_lens)), step.query_start_loc):
        keys = cache[step.block_table[row]].flatten(0, 1)
        for token in range(rows.start, rows.stop):
            seen = keys[: step.seq_lens[row] - (rows.stop - 1 - token)]
            scores = weights[token].float() @ (q[token].float() @ seen.T).relu()
            best = scores.topk(min(indexer.topk_tokens, len(seen))).indices
            lists[token, : len(best)] = best


def stand_in_for_the_indexer():
    from vllm.model_executor.models import deepseek_v2 as model

    from rapt.vllm._backends import SparseLatent

    class Cache(model.DeepseekV32IndexerCache):
        def __init__(self, head_dim, dtype, **rest):
            super().__init__(head_dim - head_dim // 132 * 4, torch.float32, **rest)

        def get_attn_backend(self):
            return SparseLatent  # whose metadata is just the lengths and the table

    model.DeepseekV32IndexerCache = Cache
    model.SparseAttnIndexer.forward = list_best_keys
    model.per_token_group_quant_fp8 = lambda q, *_, **__: (q, q.new_ones(len(q)))


def install():
    from vllm import _cpu_ops
    from vllm.model_executor.models import registry
    from vllm.platforms import CpuArchEnum, current_platform

    # On x86 it would insist on Triton for CPUs, and on the C++ helpers of a larger runner.
    type(current_platform).get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
    torch.ops._C.init_cpu_memory_env = lambda _nodes: None
    registry._run_in_subprocess = lambda inspect: inspect()  # saves ten seconds for each model
    for helper in HELPERS:
        setattr(_cpu_ops, helper.__name__, helper)
