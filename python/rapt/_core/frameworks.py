"""What the binding needs from each array library, none of which rapt imports but NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rapt._core import cuda_graphs
from rapt._core.dtypes import numpy_type, type_name

Shape = tuple[int, ...]

_DLPACK_VERSION = (1, 0)
_DLPACK_GPUS = (2, 13)  # CUDA, and CUDA's managed memory
_DLPACK_DEFAULT_STREAM = 1


def _on_gpu(tensor: Any) -> bool:
    return tensor.__dlpack_device__()[0] in _DLPACK_GPUS


class Shortcut(NamedTuple):
    """A native function that the binding calls in place of `Framework.empty`, to save time."""

    function: Callable[..., Any]  # of (shape, dtype), or of (shape, strides, dtype)
    dtype: Any
    takes_strides: bool = False
    current_device: Callable[[], int] | None = None  # the one GPU that it allocates on


class Autograd(NamedTuple):
    """How the binding finds that a call is traced or needs a gradient, and reports a write."""

    probes: tuple[Callable[[], Any], ...]  # one is true while something may be tracing
    is_transformed: Callable[[], bool]  # one more, which is slow
    is_grad_enabled: Callable[[], bool]
    requires_grad: Any  # the property of a tensor
    forward_mode: dict[str, Any]
    dual_level: str  # a key of `forward_mode`: 0 or more while tensors may have tangents
    bump_versions: Callable[[tuple[Any, ...]], None]


class Storages(NamedTuple):
    """For a framework whose tensors lie in storages that can be shrunk or replaced."""

    of: Callable[[Any], Any]  # a tensor
    address: Callable[[Any], int]  # of a storage
    handle_offset: int  # from a tensor object's address to the handle that the C functions take
    # The addresses of C functions: `int32_t get(handle, value*)`.
    get_data: int  # the tensor's first element
    get_offset: int  # of that in its storage, in elements
    get_bytes: int  # of its whole storage


class Framework:
    """Any library that speaks DLPack. Its results are made through the array API standard."""

    is_numpy = False
    is_mutable = True
    has_stream = False  # without one, a GPU call waits for its work before it returns
    is_wrapper = False  # its tensors need `unwrap`
    lends_to_graphs = False  # a captured graph keeps no memory, so calls need `lend_to_graph`
    num_threads: Callable[[], int] | None = None  # of its CPU operators, whose threads rapt shares
    autograd: Autograd | None = None
    storages: Storages | None = None

    def stream(self, like: Any) -> int | None:
        """The CUDA stream for work on this tensor, or None if it is on the CPU."""
        return 0 if _on_gpu(like) else None

    def is_capturing(self, like: Any) -> bool:
        """Whether the stream for this GPU tensor is capturing a CUDA graph."""
        return False

    def export(self, tensor: Any, stream: int | None) -> Any:
        """A DLPack capsule, whose memory is ready for work on `stream`."""
        ordering = {}
        if stream is not None and _on_gpu(tensor):
            ordering["stream"] = stream or _DLPACK_DEFAULT_STREAM
        try:
            return tensor.__dlpack__(max_version=_DLPACK_VERSION, **ordering)
        except TypeError:
            return tensor.__dlpack__(**ordering)

    def empty(self, like: Any, shape: Shape, code: int) -> Any:
        if not hasattr(like, "__array_namespace__") and not _on_gpu(like):
            return np.empty(shape, numpy_type(code))
        namespace = self._namespace(like)
        return namespace.empty(shape, dtype=getattr(namespace, type_name(code)), device=like.device)

    def shortcut(self, code: int, on_gpu: bool) -> Shortcut | None:
        return None

    def to_gpu(self, like: Any, array: np.ndarray) -> Any:
        return self._namespace(like).asarray(array, device=like.device)

    def plain_copy(self, tensor: Any) -> Any:
        """A copy that is aligned, in the machine's byte order, and holds its values as they are."""
        if hasattr(tensor, "__array_namespace__") or _on_gpu(tensor):
            return self._namespace(tensor).asarray(tensor, copy=True)
        return np.from_dlpack(tensor).copy()

    @staticmethod
    def _namespace(like: Any) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(
                f"a {type(like).__name__} has no __array_namespace__ to allocate GPU memory with; "
                "it needs wrapping, for example by torch.from_dlpack"
            )
        return like.__array_namespace__()


class NumPy(Framework):
    is_numpy = True

    def shortcut(self, code: int, on_gpu: bool) -> Shortcut | None:
        return Shortcut(np.empty, numpy_type(code))

    def plain_copy(self, tensor: Any) -> Any:
        return np.array(tensor, tensor.dtype.newbyteorder("="), order="C")


class CuPy(Framework):
    has_stream = True
    lends_to_graphs = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def _captures(self, stream: int | None) -> bool:
        """The default stream never does, and asking it is an error while another captures."""
        if stream is None or stream <= _DLPACK_DEFAULT_STREAM:
            return False
        return bool(self._cupy.cuda.runtime.streamIsCapturing(stream))

    def is_capturing(self, like: Any) -> bool:
        with like.device:
            return self._captures(self.stream(like))

    def lend_to_graph(self, like: Any, stream: int, owners: list[Any]) -> None:
        cuda_graphs.take_back()
        with like.device:
            if self._captures(stream):
                cuda_graphs.lend(stream, owners)

    def stream(self, like: Any) -> int | None:
        with like.device:
            return int(self._cupy.cuda.get_current_stream().ptr)

    def empty(self, like: Any, shape: Shape, code: int) -> Any:
        with like.device:
            return self._cupy.empty(shape, numpy_type(code))

    def to_gpu(self, like: Any, array: np.ndarray) -> Any:
        with like.device:
            return self._cupy.asarray(array)

    def plain_copy(self, tensor: Any) -> Any:
        return tensor.copy()


class Jax(Framework):
    is_mutable = False
