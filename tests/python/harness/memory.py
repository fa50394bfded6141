"""Tensors with chosen strides, inside buffers whose other bytes are known."""

import math

import torch

ALIGNED_STYLES = ("compact", "permuted", "wide_rows")
CONTIGUOUS_STYLES = (*ALIGNED_STYLES, "shifted", "odd_rows")
UNALIGNED_STYLES = ("shifted", "odd_rows", "every_second", "columns")
GUARD_ELEMENTS = 256
GUARD_BYTE = 0x5A
INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def poison(tensor):
    """Sets every bit: a NaN in each float type, and not one that arithmetic on a CPU makes."""
    bits(tensor).fill_(-1)
    return tensor


def is_poison(tensor):
    return bits(tensor) == -1


def strides_of(shape, style, dtype):
    *leading, row = range(len(shape))
    outermost_first = {
        "permuted": [*reversed(leading), row],
        "columns": [*leading[:-1], row, *leading[-1:]],
    }.get(style, [*leading, row])
    strides = [0] * len(shape)
    step = 2 if style == "every_second" else 1
    for axis in reversed(outermost_first):
        strides[axis] = step
        spare = (
            {"wide_rows": max(48 // dtype.itemsize, 24), "odd_rows": 3}.get(style, 0)
            if axis == row
            else 0
        )
        step *= max(shape[axis], 1) + spare
    return strides, step


class Guarded:
    """A poisoned `tensor`, with guard bytes before it, after it and between its rows."""

    def __init__(self, shape, dtype, device, style="compact", guard_byte=GUARD_BYTE):
        strides, span = strides_of(shape, style, dtype)
        self.guard_byte = guard_byte
        self.buffer = torch.empty(span + 2 * GUARD_ELEMENTS, dtype=dtype, device=device)
        self.buffer.view(torch.uint8).fill_(guard_byte)
        self.place = (tuple(shape), strides, GUARD_ELEMENTS + (style == "shifted"))
        self.tensor = poison(self.buffer.as_strided(*self.place))

    def move_to(self, device):
        self.buffer = self.buffer.to(device)
        self.tensor = self.buffer.as_strided(*self.place)

    def broken_guards(self):
        """The offsets, from the tensor's first element, of guard elements that were written."""
        whole = bits(torch.full((8,), self.guard_byte, dtype=torch.uint8).view(self.buffer.dtype))
        broken = bits(self.buffer) != whole[0].item()
        broken.as_strided(*self.place).fill_(False)
        return (broken.nonzero()[:, 0] - self.place[2]).tolist()


def amid_nan(shape, dtype, device, style="compact"):
    """A tensor of NaN whose surroundings are NaN too."""
    return Guarded(shape, dtype, device, style, guard_byte=0xFF).tensor


def restrided(tensor, style):
    return amid_nan(tensor.shape, tensor.dtype, tensor.device, style).copy_(tensor)


def storage_of(tensor):
    """The bytes of a tensor and of all that lies round it."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def copy_with_surroundings(tensor, device):
    storage = storage_of(tensor).to(device, copy=True).view(tensor.dtype)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def poison_next_allocations(device, *byte_counts):
    """Frees blocks full of 0xFF, which the allocator hands to the next requests of these sizes."""
    blocks = [torch.full((math.ceil(count),), 0xFF, dtype=torch.uint8, device=device)
              for count in byte_counts]  # fmt: skip
    del blocks
