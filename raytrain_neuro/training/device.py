"""How a device computes: the number types that a setting means, compiled methods, and the C allocator."""

import ctypes
import itertools
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence


def weight_type(setting: str) -> torch.dtype:
    return torch.float64 if setting == "float64" else torch.float32


def _newer_precisions() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv]


def _set_precisions(matmul: str, cudnn: bool, newer: Iterable[str]) -> None:
    """torch has older and newer settings for TF32, and raises where they disagree, so both are set."""
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = cudnn
    for kind, setting in zip(_newer_precisions(), newer, strict=False):
        kind.fp32_precision = setting


@contextmanager
def kept_precision() -> Iterator[None]:
    newer = [kind.fp32_precision for kind in _newer_precisions()]
    for kind in _newer_precisions():  # Only then can the older ones be read.
        kind.fp32_precision = "ieee"
    matmul, cudnn = torch.get_float32_matmul_precision(), True
    with suppress(RuntimeError):  # If it is true, it now disagrees.
        cudnn = torch.backends.cudnn.allow_tf32
    _set_precisions(matmul, cudnn, newer)
    try:
        yield
    finally:
        _set_precisions(matmul, cudnn, newer)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Float32 means float32 in here. By default cuDNN rounds to TF32, and a lab's code may allow more."""
    with kept_precision(), torch.autocast(device.type, enabled=False):
        _set_precisions("highest", False, itertools.repeat("ieee"))
        yield


class Precision:
    """Weights are float32 (or float64). The half types apply to the training pass alone, through autocast."""

    def __init__(self, setting: str, device: torch.device) -> None:
        if setting == "auto" and device.type == "cuda":
            setting = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        self.dtype = weight_type(setting)
        self._half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(setting)
        self._device = device
        # Losses are sums, which already multiplies their gradients by thousands.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=1.0, enabled=setting == "fp16")
        # A scaler makes its state at the first loss, and a rank with no rows in a step has none.
        self.scaler.scale(torch.zeros((), device=device))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, dtype=self._half, enabled=self._half is not None)

    def prepare(self, model: nn.Module) -> None:
        """Only cuDNN under fp16 runs recurrent layers in half precision.

        It uses fp16 under bf16 too, where no scaler keeps gradients from vanishing. Many CPUs have no such kernels.
        """
        if self._half and (self._device.type, self._half) != ("cuda", torch.float16):
            keep_recurrence_in_float32(model, self._device)


def keep_recurrence_in_float32(model: nn.Module, device: torch.device) -> None:
    def widened(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(widened, value))
        return value.float() if isinstance(value, torch.Tensor | PackedSequence) else value

    def forward(layer: nn.Module, *inputs: Any, **named: Any) -> Any:
        with torch.autocast(device.type, enabled=False):
            return type(layer).forward(layer, *widened(inputs), **{name: widened(one) for name, one in named.items()})

    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.forward = partial(forward, layer)


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and the next step pays to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 512 << 20)


def return_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def compile_methods(model: nn.Module, patterns: Sequence[str], backend: bool | str) -> None:
    """torch keeps what it compiles with a method's code, so a worker's later trials reuse it. Exams stay eager."""
    methods = [
        (module, name)
        for where, _, name in (pattern.rpartition(".") for pattern in patterns)
        for path, module in model.named_modules()
        if path.count(".") == where.count(".") and fnmatchcase(path, where)
    ]
    for module, name in methods:
        eager = getattr(module, name)
        compiled = torch.compile(eager, backend=backend if isinstance(backend, str) else "inductor", dynamic=True)
        setattr(module, name, partial(_compiled_in_training, compiled, eager))


def _compiled_in_training(compiled: Callable[..., Any], eager: Callable[..., Any], *inputs: Any, **named: Any) -> Any:
    return (compiled if torch.is_grad_enabled() else eager)(*inputs, **named)
