"""Every private name of PyTorch that rapt uses, and the oldest version that it is tested with."""

# ruff: noqa: E402 (the version is checked before any private import can fail)

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import torch

FLOOR = "2.10"

if torch.__version__ < FLOOR:  # it compares as a version, not as a string
    raise ImportError(f"PyTorch is version {torch.__version__}; rapt needs {FLOOR} or later")

from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

_native = torch._C
_PRE_DISPATCH = _native.DispatchKey.PreDispatch

attention_builtin = _native._nn.scaled_dot_product_attention
bump_versions = _native._increment_version
disabled_torch_function = _native._disabled_torch_function_impl
efficient_attention = torch.ops.aten._efficient_attention_forward
flash_attention = torch.ops.aten._flash_attention_forward
is_transformed = _native._are_functorch_transforms_active  # in vmap, or elsewhere in torch.func
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
scaled_mm = torch._scaled_mm
spin_gpu = torch.cuda._sleep

# Each is true while something may be tracing this thread. The binding asks them at every call.
TRACING_PROBES = (
    _native._len_torch_dispatch_stack,
    _native._is_tracing,
    _native._dynamo.eval_frame.get_eval_frame_callback,
    _native._is_torch_function_mode_enabled,
)
STAND_IN_TYPES = (FakeTensor, FunctionalTensor)  # for plain tensors, while they are compiled
DUAL_LEVEL = "_current_level"  # in forward_ad: 0 or more where tensors may have tangents


def is_traced() -> bool:
    """Whether PyTorch must see each operation: in a tracer, a dispatch mode or `torch.func`."""
    return (
        torch.compiler.is_dynamo_compiling()
        or _native._len_torch_dispatch_stack() > 0
        or _native._is_tracing()
        or is_transformed()
        or _native._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_compiling() -> bool:
    """Whether this thread is in any stage of `torch.compile`, or of a strict export."""
    return torch.compiler.is_dynamo_compiling() or CompileContext.try_get() is not None


_TRACES_CLOSURES = torch.__version__ >= "2.16"


def can_read_closures() -> bool:
    """Whether a function's `__closure__` can be read here without breaking a graph."""
    return _TRACES_CLOSURES or not torch.compiler.is_dynamo_compiling()


def _fail_if_written(context: Any) -> None:
    fake = context.get_local("tensor").as_fake()
    if not fake.is_inference() and fake._version > 0:
        raise NotImplementedError(context.get_local("message").as_python_constant())


def refuse_item_assignment(tensor: torch.Tensor, message: str) -> None:
    """While compiling, `tensor[index] = ...` goes to a subclass's own memory without telling it."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_fail_if_written)


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this type define their own operators, and so what their memory means."""
    return getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


def wait_for_collective(tensor: torch.Tensor) -> torch.Tensor:
    """What an asynchronous collective's result holds. Any other tensor stays as it is."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    while collectives is not None and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.trigger_wait()
    return tensor


def allocator(on_gpu: bool) -> tuple[Callable[..., torch.Tensor], Callable[[], int] | None]:
    """What compiled graphs allocate with, and what names the GPU that it allocates on."""
    guards = _native._dynamo.guards
    if on_gpu:
        return guards._empty_strided_cuda, _native._cuda_getDevice
    return guards._empty_strided_cpu, None


def c_getter(name: str) -> int:
    """The address of a function of libtorch's stable C ABI that reads a property of a tensor."""
    function = getattr(ctypes.CDLL(_native.__file__), f"aoti_torch_get_{name}")
    return ctypes.c_size_t.from_buffer(function).value


def find_handle_offset() -> int:
    """Where a tensor object holds its `at::Tensor`, whose address is a handle in that ABI.

    An `at::Tensor` is one pointer, the one that `_cdata` shows. The ABI's own way to a handle needs
    PyTorch 2.14, and allocates.
    """
    tensor = allocator(on_gpu=False)[0]((), (), torch.float32)
    word = ctypes.sizeof(ctypes.c_size_t)
    words = ctypes.c_size_t * (_native.TensorBase.__basicsize__ // word)
    with _native.DisableTorchFunction():
        return word * list(words.from_address(id(tensor))).index(tensor._cdata)


def run_below_autograd(operator: Any, keys: Any, arguments: tuple[Any, ...]) -> Any:
    with _native._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _native._after_autograd_keyset, *arguments)


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    function._dynamo_marked_constant = True
    return function


def script_as_attention(function: Callable[..., Any]) -> None:
    """Makes TorchScript compile a call of `function` as PyTorch's own attention."""
    torch.jit._builtins._register_builtin(function, "aten::scaled_dot_product_attention")
