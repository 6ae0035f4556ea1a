"""Imports a lab's own classes, named as `module:Class` or `file.py:Class`."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from raytrain_neuro.errors import InputError, suggest
from raytrain_neuro.section import Section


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
