"""What a user asked `tune` or `train` to do."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from raytrain_neuro.errors import InputError

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Where and how widely to run. None of this changes a result."""

    workers: int = 1
    concurrent: int | None = None
    device: str = "auto"
    address: str | None = None
    temp_dir: PathLike | None = None
    cache_dir: PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "concurrent"):
            check_count(f"--{name}", getattr(self, name))
        if self.device not in ("auto", "cpu", "gpu"):
            raise InputError(f"--device must be auto, cpu or gpu, not {self.device!r}.")


def check_count(name: str, value: Any) -> None:
    if value is not None and not (hasattr(value, "__index__") and value >= 1):
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Request:
    kind: Literal["tune", "train"]
    space: PathLike | None = None
    data: Any = None
    out: PathLike | None = None
    trials: int | None = None
    time_budget: float | None = None
    seed: int | None = None
    overrides: Mapping[str, Any] | None = None
    resume: bool = False
    from_run: PathLike | None = None
    init_from: PathLike | None = None
    trusted: bool = False
    compute: Compute = Compute()
    started: float = field(default_factory=time.monotonic)

    def settings(self) -> dict[str, Any]:
        """The overrides, with those that have a flag of their own."""
        flags = {"search.trials": self.trials, "search.time_budget": self.time_budget, "train.seed": self.seed}
        return {**(self.overrides or {}), **{key: value for key, value in flags.items() if value is not None}}

    def command(self, out: Path) -> list[str]:
        """The command line that asks for the same."""
        words = ["raytrain-neuro", self.kind]
        paths = [] if isinstance(self.data, Mapping) or hasattr(self.data, "shape") else as_list(self.data)
        names = ("space", "trials", "time_budget", "seed", "from_run", "init_from")
        compute = {name: value for name, value in vars(self.compute).items() if value != getattr(Compute, name)}
        for name, value in ({name: getattr(self, name) for name in names} | compute | {"out": out}).items():
            if value is not None:
                words += [f"--{name.replace('_', '-')}", f"{value:g}" if isinstance(value, float) else str(value)]
        words += ["--data", *map(str, paths)] if paths else []
        for key, value in (self.overrides or {}).items():
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"]
        return words + ["--trust"] * self.trusted


def as_list(paths: Any) -> list[Any]:
    return [] if paths is None else [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def absolute(path: PathLike) -> Path:
    # Not resolved: a link's own name is the session's id, and its path may be the one that all nodes share.
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def normalised_data(data: Any) -> list[Path] | Mapping[str, Any]:
    """Absolute paths, or arrays by session id. A lone array is one session."""
    if isinstance(data, Mapping):
        return data
    if hasattr(data, "shape"):
        return {"session": data}
    if not all(isinstance(path, str | os.PathLike) and str(path) for path in as_list(data)):
        raise InputError("data must be a path, a list of paths, or a dict of arrays by session id.")
    return [absolute(path) for path in as_list(data)]
