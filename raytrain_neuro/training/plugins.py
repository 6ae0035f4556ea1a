"""A lab's own classes, named as `module:Class` or `file.py:Class`: importing them, transforms and callbacks."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.config import Section
from raytrain_neuro.messages import InputError, suggest


class Plugin(Section):
    """A lab's own class and its keyword arguments."""

    use: str
    options: dict[str, Any] = Field(default_factory=dict)

    def build(self, *arguments: Any) -> Any:
        return import_named(self.use)(*arguments, **self.options)


NamedPlugin = Annotated[Plugin, BeforeValidator(lambda value: {"use": value} if isinstance(value, str) else value)]


def import_named(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"{reference!r} must be written as module:Class or file.py:Class.")
    module = import_home(reference)
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{where} has no {name}. {suggest(name, defined)}")
    return getattr(module, name)


def import_home(reference: str) -> ModuleType:
    """The module that a reference names."""
    where = reference.rpartition(":")[0]
    if where == "__main__":
        raise InputError(f"{reference}: workers can't import from a script or notebook. Move the class to a file.")
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"{where}: no such file (named in {reference!r}).")
    try:
        return _import_file(Path(where).resolve()) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise InputError(f"{where} can't be imported: {type(error).__name__}: {error}") from error


def look_in(folder: Path) -> None:
    """Let imports find a folder's modules, after the installed ones."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    # Named by place and content: two runs may each have a task.py, and a notebook should see an edit.
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        look_in(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class Transforms:
    """Callables applied in order. Each changes the batch in place, or returns another."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._transforms = [plugin.build() for plugin in plugins]

    def __call__(self, batch: Batch) -> Batch:
        for transform in self._transforms:
            changed = transform(batch)
            batch = batch if changed is None else changed
        return batch


if TYPE_CHECKING:
    from raytrain_neuro.training.loop import Loop


class Callback:
    """Runs on every worker of a trial.

    It may read the loop's `model`, `config`, `epoch`, `step` and `is_main`, and call `loop.request_stop()`.
    """

    def on_start(self, loop: "Loop") -> None:
        """Before the first step on this worker, which is later than step 0 if the trial was resumed."""

    def on_end(self, loop: "Loop") -> None:
        """When the trial has ended, was pruned or is interrupted, but not after an exception."""

    def on_exception(self, loop: "Loop", error: BaseException) -> None:
        """When training raised an error or diverged. The error goes on afterwards."""

    def on_step(self, loop: "Loop") -> None:
        """After each optimiser step."""

    def on_report(self, loop: "Loop", row: dict[str, float]) -> None:
        """After each epoch and each validation. Numbers added to `row` go into the history."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
