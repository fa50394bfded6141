"""What the binding needs from PyTorch."""

from typing import Any

import numpy as np
import torch

from rapt._core.dtypes import type_name
from rapt._core.frameworks import Autograd, Framework, Shape, Shortcut, Storages
from rapt._torch import private


class PyTorch(Framework):
    has_stream = True

    def __init__(self, kind: Any) -> None:
        self._is_subclass = kind is not torch.Tensor
        self.is_wrapper = private.is_wrapper(kind)
        self.num_threads = torch.get_num_threads
        self.autograd = Autograd(
            private.TRACING_PROBES,
            private.is_transformed,
            torch.is_grad_enabled,
            torch.Tensor.requires_grad,
            vars(torch.autograd.forward_ad),
            private.DUAL_LEVEL,
            private.bump_versions,
        )
        self.storages = Storages(
            torch.Tensor.untyped_storage,
            torch.UntypedStorage.data_ptr,
            private.find_handle_offset(),
            *map(private.c_getter, ("data_ptr", "storage_offset", "storage_size")),
        )

    def unwrap(self, name: str, tensor: Any) -> Any:
        plain = private.wait_for_collective(tensor)
        if private.is_wrapper(type(plain)):
            raise TypeError(
                f"{name} is a {type(plain).__name__}, which has no plain memory; "
                "it needs a tensor that holds its own values"
            )
        return plain

    def is_capturing(self, like: Any) -> bool:
        with torch.cuda.device(like.device):
            return bool(torch.cuda.is_current_stream_capturing())

    def stream(self, like: Any) -> int | None:
        return torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else None

    def export(self, tensor: Any, stream: int | None) -> Any:
        if stream == self.stream(tensor):
            return torch.to_dlpack(tensor)
        return super().export(tensor.detach(), stream)

    def empty(self, like: Any, shape: Shape, code: int) -> Any:
        return like.new_empty(shape, dtype=getattr(torch, type_name(code)))

    def shortcut(self, code: int, on_gpu: bool) -> Shortcut | None:
        if self._is_subclass:
            return None
        function, current_device = private.allocator(on_gpu)
        dtype = getattr(torch, type_name(code))
        return Shortcut(function, dtype, True, current_device)

    def to_gpu(self, like: Any, array: np.ndarray) -> Any:
        return torch.tensor(array, device=like.device)

    def plain_copy(self, tensor: Any) -> Any:
        return tensor.detach().resolve_neg().clone()
