"""What this machine offers."""

from rapt import _native


def kernels() -> list[str]:
    """The kernels that can run on this machine, fastest first on each device."""
    return _native.kernels()


def cudnn_plans_built() -> int:
    """How many plans the `cudnn` kernel has tried to compile in this process."""
    return _native.cudnn_plans_built()


def num_threads() -> int:
    """The threads that a CPU call uses, unless PyTorch's limit applies and is lower."""
    return _native.num_threads()


def set_num_threads(threads: int) -> None:
    """Sets the threads of a CPU call, whatever PyTorch's limit. 0 restores the default."""
    _native.set_num_threads(threads)
