"""A lab's own classes, named as `module:Class` or `file.py:Class`: importing them, transforms and callbacks."""

import copy
import hashlib
import importlib
import importlib.util
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from raytrain_neuro.data.config import Section
from raytrain_neuro.messages import InputError, suggest

if TYPE_CHECKING:  # The pool's process imports the settings, and would spend seconds on torch.
    from raytrain_neuro.data.batch import Batch
    from raytrain_neuro.training.loop import Loop

T = TypeVar("T")
# A reference may name a module by one of these kinds of file. A .pkl holds a dict of pickles by name.
FILES = (".py", ".pkl")
_IMPORTED: dict[tuple[object, ...], ModuleType] = {}


class Plugin(Section):
    """A lab's own class and its keyword arguments."""

    use: str
    options: dict[str, Any] = Field(default_factory=dict)

    def build(self, *arguments: Any, **named: Any) -> Any:
        return import_named(self.use)(*arguments, **named, **resolved(self.options))


NamedPlugin = Annotated[Plugin, BeforeValidator(lambda value: {"use": value} if isinstance(value, str) else value)]


def is_reference(value: Any) -> bool:
    return isinstance(value, Mapping) and set(value) - {"options"} == {"use"} and ":" in str(value["use"])


def own_copy(thing: T) -> T:
    """A model may hold a part that is a global variable, such as a pretrained network. Not all can be copied."""
    with suppress(RuntimeError, TypeError):
        return copy.deepcopy(thing)
    return thing


def resolved(value: Any) -> Any:
    """A copy of JSON settings, in which each `{use: REFERENCE}` is that object, or with `options` what it builds."""
    if is_reference(value):
        found = Plugin(**value).build() if "options" in value else import_named(value["use"])
        return found if ".pkl:" in value["use"] else own_copy(found)
    if isinstance(value, Mapping):
        return {name: resolved(one) for name, one in value.items()}
    return [resolved(one) for one in value] if isinstance(value, list) else value


def import_named(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if not where or not name.isidentifier():
        raise InputError(f"{reference!r} must be written as module:Class or file.py:Class.")
    module = import_home(reference)
    if (found := getattr(module, name, module)) is module:
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise InputError(f"{where} has no {name}. {suggest(name, defined)}")
    return found


def import_home(reference: str) -> ModuleType:
    """The module that a reference names."""
    where = reference.rpartition(":")[0]
    if where == "__main__":
        raise InputError(
            f"{reference}: workers can't import from a script or notebook. Move the class to a file, or for a model "
            "or a loop, give the object itself: tune(..., model=Class)."
        )
    if where.endswith(FILES) and not Path(where).is_file():
        raise InputError(f"{where}: no such file (named in {reference!r}).")
    try:
        if where.endswith(FILES):
            return (_import_file if where.endswith(".py") else _import_pickle)(Path(where).resolve())
        return importlib.import_module(where)
    except Exception as error:
        raise InputError(f"{where} can't be imported: {type(error).__name__}: {error}") from error


def look_in(folder: Path) -> None:
    """Let imports find a folder's modules, after the installed ones."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    # Two runs may each have a task.py, and a notebook should see an edit. A pickle finds it wherever it lies.
    source = path.read_bytes()
    name = f"{path.stem.replace('.', '_')}_{hashlib.sha256(source).hexdigest()[:12]}"
    if (path, name) not in _IMPORTED:
        look_in(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        _IMPORTED[path, name] = module
    sys.modules[name] = _IMPORTED[path, name]
    return sys.modules[name]


def _import_pickle(path: Path) -> ModuleType:
    """Each use unpickles an object anew, so what one trial or model changes in it never reaches another."""
    from raytrain_neuro.training import pickles

    if (key := (path, path.stat().st_mtime_ns, path.stat().st_size)) not in _IMPORTED:
        look_in(path.parent)
        entries = pickle.loads(path.read_bytes())

        def unpickled(name: str) -> Any:
            if name not in entries:
                raise AttributeError(name)
            return pickles.loads(entries[name])

        _IMPORTED[key] = ModuleType(path.stem)
        vars(_IMPORTED[key]).update(__getattr__=unpickled, __file__=str(path))
    return _IMPORTED[key]


class Transforms:
    """Callables applied in order. Each changes the batch in place, or returns another."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._transforms = [plugin.build() for plugin in plugins]

    def __call__(self, batch: "Batch") -> "Batch":
        for transform in self._transforms:
            changed = transform(batch)
            batch = batch if changed is None else changed
        return batch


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
