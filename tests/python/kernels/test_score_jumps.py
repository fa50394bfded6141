"""Scores that leap far above all that a row has met so far, whichever way the keys are walked."""

import pytest
import torch
from harness.checks import attend, check
from harness.kernels import HOPPER_FLOAT32, KERNELS, kernel_params, on_kernels
from harness.memory import same_bits
from harness.simple import normal

KEYS = 1000
PEAKS = [300, 600]  # tied, in different tiles, and in neither end tile
QUERIES = 14


def leaping_inputs(device, dtype, dim, leap):
    """Two rows in three score +leap or -leap at the peaks, and else 0. The third is ordinary."""
    q, k, v = (
        normal(device, 1, 2, rows, dim, dtype=dtype, seed=seed)
        for seed, rows in enumerate((QUERIES, KEYS, KEYS))
    )
    q /= 8
    q[..., 0] = k[..., 0] = 0
    k[:, :, PEAKS, 0] = leap**0.5
    for first, sign in ((0, 1), (1, -1)):
        q[:, :, first::3] = 0
        q[:, :, first::3, 0] = sign * leap**0.5
    return q, k, v


@pytest.mark.parametrize(
    "kernel", kernel_params([*(k for k in KERNELS if k.takes()), HOPPER_FLOAT32])
)
@pytest.mark.parametrize("leap", [4, 9, 16, 100, 2**12, 2**26])
@pytest.mark.parametrize("masked", [False, True])
def test_tied_peaks(kernel, leap, masked):
    mask = torch.arange(KEYS, device=kernel.device) % 7 != 0 if masked else None
    for dtype in kernel.dtypes:
        for dim in (64, 128, 256 if kernel.most_dim >= 256 else 32):
            inputs = leaping_inputs(kernel.device, dtype, dim, leap)
            check(kernel, *inputs, scale=1.0, mask=mask, num_splits=1)


@on_kernels()
@pytest.mark.parametrize("leap", [100, 2**26])
def test_a_leap_leaves_the_bits_of_other_rows_alone(kernel, leap):
    def ordinary_rows(leap):
        inputs = leaping_inputs(kernel.device, torch.float16, 128, leap)
        return [part[:, :, 2::3] for part in attend(kernel, *inputs, scale=1.0, num_splits=1)]

    assert all(map(same_bits, ordinary_rows(leap), ordinary_rows(0)))


@on_kernels("cuda", tensor_cores=True)
@pytest.mark.parametrize("keys", [2**17, 2**17 + 1, 400_000])
@pytest.mark.parametrize("masked", [False, True])
def test_scores_that_drift_over_very_many_keys(kernel, keys, masked):
    """A two-level accumulation must follow each row's max, which rises or falls."""
    q, k, v = (
        normal("cuda", 1, 1, rows, 128, seed=seed) for seed, rows in enumerate((8, keys, keys))
    )
    k[..., 0] = torch.linspace(-1, 1, keys, device="cuda")
    q[..., 0] = torch.linspace(-200, 200, 8, device="cuda")
    mask = torch.arange(keys, device="cuda") // 1000 % 5 != 0 if masked else None
    check(kernel, q, k, v, mask=mask, num_splits=1)
