"""What this machine offers."""

from rapt import _native


def kernels() -> list[str]:
    """The kernels that can run on this machine, fastest first on each device."""
    return _native.kernels()


def num_threads() -> int:
    """The threads that a CPU call uses."""
    return _native.num_threads()


def set_num_threads(threads: int) -> None:
    """Sets the threads that a CPU call uses. 0 restores the default."""
    _native.set_num_threads(threads)
