"""The reference and the checks are themselves checked: they must agree with the definition, and
notice a single wrong row."""

import math

import pytest
import torch
from harness.checks import find_faults
from harness.memory import Guarded, poison
from harness.reference import reference
from harness.simple import normal


def test_reference_equals_the_definition_written_out():
    q = normal("cpu", 1, 4, 5, 3, dtype=torch.float64)
    k, v = (normal("cpu", 1, 2, 9, 3, dtype=torch.float64, seed=seed) for seed in (1, 2))
    bias = normal("cpu", 5, 9, dtype=torch.float64, seed=3)
    slopes, sinks = torch.tensor([0.5, 0.25, 0.125, 1]), torch.tensor([0.0, 1, -1, 2])
    (expected,) = reference(
        q, k, v, scale=0.7, window=(3, 1), softcap=2.0, mask=bias, alibi_slopes=slopes,
        sinks=sinks, kv_lens=[8], kv_starts=[1],
    )  # fmt: skip
    for head in range(4):
        for i in range(5):
            p = i + 8 - 5
            total, values = math.exp(sinks[head].item()), 0
            for j in range(max(1, p - 3), min(8, p + 2)):
                score = 2 * math.tanh(0.7 * (q[0, head, i] @ k[0, head // 2, j]).item() / 2)
                weight = math.exp(score - slopes[head].item() * abs(p - j) + bias[i, j].item())
                total, values = total + weight, values + weight * v[0, head // 2, j]
            assert (expected.out[head, i] - values / total).abs().max() < 1e-14
            assert expected.lse[head, i].item() == pytest.approx(math.log(total), abs=1e-14)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda out, lse: out[700, 1].mul_(1.02), "heads=1 rows=700"),
        (lambda out, lse: poison(out[3, 0, 5:6]), "unwritten=1"),
        (lambda out, lse: out[:1000].mul_(1.002), "error"),
        (lambda out, lse: lse[1, 9].add_(0.01), "lse wrong in 1 rows"),
        (lambda out, lse: out[1001].zero_(), "rows of no sequence"),
    ],
)
def test_checks_notice(damage, words):
    q, k, v = (normal("cpu", 1002, 2, 64, seed=seed) for seed in range(3))
    options = {"layout": "thd", "q_lens": [1000], "kv_lens": [50]}
    (expected,) = reference(q, k, v, **options)
    out, lse = poison(torch.empty_like(q)), torch.zeros(2, 1002)
    out[:1000], lse[:, :1000] = expected.out.transpose(0, 1), expected.lse
    assert find_faults(out, lse, q, k, v, **options) == []
    damage(out, lse)
    assert words in find_faults(out, lse, q, k, v, **options)[0]


def test_guards_notice_a_write_between_rows():
    guarded = Guarded((2, 8), torch.float16, "cpu", "wide_rows")
    guarded.tensor.zero_()
    assert guarded.broken_guards() == []
    guarded.tensor.as_strided((9,), (1,)).zero_()
    assert guarded.broken_guards() == [8]


def test_the_reference_follows_lists_ranges_and_qv():
    q, qv = (normal("cpu", 1, 4, 5, dim, dtype=torch.float64, seed=dim) for dim in (3, 6))
    k, v = (normal("cpu", 1, 2, 9, dim, dtype=torch.float64, seed=dim + 1) for dim in (3, 6))
    lists = torch.tensor([[[0, 4], [2, -1], [1, 3]], [[3, 1], [9, 0], [4, 2]]])
    ranges = torch.tensor([[i // 2, 9 - i % 2] for i in range(5)])
    (expected,) = reference(q, k, v, qv=qv, indices=lists, index_block=(2, 2), key_ranges=ranges)
    for head in range(4):
        for i in range(5):
            total, values = 0, 0
            for j in range(*ranges[i]):
                if j // 2 in lists[head // 2, i // 2]:
                    key, value = k[0, head // 2, j], v[0, head // 2, j]
                    weight = math.exp((q[0, head, i] @ key + qv[0, head, i] @ value) / 3)
                    total, values = total + weight, values + weight * value
            assert (expected.out[head, i] - values / total).abs().max() < 1e-14
