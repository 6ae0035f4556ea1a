"""Carries a lab's Python objects to the workers and into the run folder. Only a trusted run's are ever loaded."""

import io
import marshal
import pickle
import re
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

# A smaller array may be a random generator's state, which says nothing of the data.
LEAST_CHECKED = 1024
# The classes of this process's notebook or script that were given to a run, by `_class_key`.
_DEFINED_HERE: dict[str, type] = {}


def _code_checksum(code: types.CodeType) -> int:
    """Of what it does, and not of the line or the cell that it is in."""
    inner = sum(_code_checksum(one) for one in code.co_consts if isinstance(one, types.CodeType))
    constants = [one for one in code.co_consts if not isinstance(one, types.CodeType | frozenset)]
    return zlib.crc32(code.co_code + repr((constants, code.co_names, inner)).encode())


def array_checksum(values: Any) -> int:
    """0 for anything but a dense array of numbers."""
    if isinstance(values, torch.Tensor) and values.layout == torch.strided:
        values = values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    dense = isinstance(values, np.ndarray) and values.dtype.kind in "biufc"
    return zlib.crc32(np.ascontiguousarray(values).data) if dense else 0


def _travels_by_value(thing: Any) -> bool:
    return isinstance(thing, type) and (thing.__module__ == "__main__" or "<locals>" in thing.__qualname__)


def _settings(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def described(value: Any) -> str:
    """As `repr`, without addresses, and without the cuts that scikit-learn makes."""
    more = value.get_params() if hasattr(value, "get_params") and not isinstance(value, type) else ""
    return " ".join(re.sub(r"( object)? at 0x\w+", "", f"{value!r} {more}").split())


def _class_key(cls: type) -> str:
    """Changes with its code, its defaults and its constants."""
    members = [one for base in filter(_travels_by_value, cls.__mro__) for one in vars(base).values()]
    methods = [one for one in members if isinstance(one, types.FunctionType)]
    members += [cell.cell_contents for one in methods for cell in one.__closure__ or ()]
    constants = sorted(repr(one) for one in members if isinstance(one, int | float | str))
    text = described((constants, sorted(described(_settings(one)) for one in methods)))
    return f"{cls.__qualname__} {sum(_code_checksum(one.__code__) for one in methods)} {zlib.crc32(text.encode())}"


def remember(classes: Iterable[type]) -> None:
    """From now on, `loads` gives these very classes."""
    _DEFINED_HERE.update({_class_key(cls): cls for cls in classes})


class Pickler(cloudpickle.Pickler):
    """Notes what its pickles depend on.

    Attributes:
        modules: The names of those that must be importable to load them.
        code: The functions' code that they hold, which may import more when it runs.
        classes: Those of the notebook or the script.
        checksums: Of that code and of its defaults, and `data_checksum` of their arrays.
    """

    def __init__(self) -> None:
        super().__init__(buffer := io.BytesIO())
        self._buffer = buffer
        self.modules: set[str] = set()
        self.code: list[types.CodeType] = []
        self.classes: set[type] = set()
        self.checksums: set[int] = set()
        self.data_checksum = 0

    def include(self, other: "Pickler") -> None:
        self.modules |= other.modules
        self.code += other.code
        self.classes |= other.classes
        self.checksums |= other.checksums
        self.data_checksum += other.data_checksum

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._buffer.getvalue()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.CodeType):
            self.code.append(thing)
            self.checksums.add(_code_checksum(thing))
            return marshal.loads, (marshal.dumps(thing),)  # cloudpickle would drop the file's name from tracebacks.
        if isinstance(thing, types.ModuleType):
            self.modules.add(thing.__name__)
        elif isinstance(thing, type | types.FunctionType):
            self.modules.add(str(thing.__module__))
            if isinstance(thing, type) and _travels_by_value(thing):
                self.classes.add(thing)
                self.checksums.add(zlib.crc32(_class_key(thing).encode()))
            elif isinstance(thing, types.FunctionType) and thing.__module__ == "__main__":
                self.checksums.add(zlib.crc32(described(_settings(thing)).encode()))
        elif type(thing) in (np.ndarray, torch.Tensor) and np.prod(thing.shape) >= LEAST_CHECKED:
            self.data_checksum += array_checksum(thing)
        return super().reducer_override(thing)


class ModelPickler(Pickler):
    """For what a user loads again. `tensors` are left out by name, and any others are moved to the CPU.

    A notebook's class is pickled apart, so that `loads` can give the very class where it is still defined.
    cloudpickle would replace its methods with copies that no longer see the notebook's variables.
    """

    def __init__(self, tensors: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._ids: dict[int, tuple[Any, ...]] = {
            id(one): (name, isinstance(one, nn.Parameter), one.requires_grad)
            for name, one in (tensors or {}).items()
            if isinstance(one, torch.Tensor)
        }

    def persistent_id(self, thing: Any) -> tuple[Any, ...] | None:
        if _travels_by_value(thing) and id(thing) not in self._ids:
            self._ids[id(thing)] = _class_key(thing), (apart := Pickler()).dumps(thing)
            self.include(apart)
        return self._ids.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is torch.Tensor and (thing.grad_fn or thing.device.type != "cpu"):
            return thing.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(thing)


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._tensors, self._made = tensors, dict[str, Any]()

    def persistent_load(self, entry: tuple[Any, ...]) -> Any:
        if (name := entry[0]) not in self._made:
            if isinstance(entry[1], bytes):
                self._made[name] = _DEFINED_HERE.get(name) or pickle.loads(entry[1])
            else:
                self._made[name] = nn.Parameter(self._tensors[name], entry[2]) if entry[1] else self._tensors[name]
        return self._made[name]


def loads(content: bytes, tensors: Mapping[str, torch.Tensor] | None = None) -> Any:
    return _Unpickler(content, tensors or {}).load()


def as_tensor(content: bytes) -> torch.Tensor:
    """So that a safetensors file can hold it, and be read and checked without unpickling."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()
