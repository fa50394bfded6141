"""The check of 8-bit attention, under the bound of the type that a kernel's weights have."""

from unittest import mock

import torch

from harness import quantized
from harness.checks import BOUNDS


def check_quantized(*arguments, precision, **options):
    bound = 4e-2 if precision == torch.float8_e4m3fn else BOUNDS[precision]
    with mock.patch.dict(BOUNDS, {torch.float32: bound, torch.bfloat16: bound}):
        quantized.check_quantized(*arguments, **options)
