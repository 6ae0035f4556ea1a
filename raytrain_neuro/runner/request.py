"""What a user asked `tune` or `train` to do."""

import importlib.util
import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from raytrain_neuro.errors import InputError
from raytrain_neuro.storage import PathLike, Storage

Data = list[Storage] | Mapping[str, Any]
LOGGERS = ("wandb", "mlflow")
FORMATS = ("npz", "nwb")


@dataclass(frozen=True, kw_only=True)
class Compute:
    """Where and how widely to run. None of this changes a result beyond rounding."""

    workers: int = 1
    concurrent: int | None = None
    threads: int | None = None
    device: str = "auto"
    address: str | None = None
    temp_dir: PathLike | None = None
    cache_dir: PathLike | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "concurrent", "threads"):
            check_count(f"--{name}", getattr(self, name))
        if self.device not in ("auto", "cpu", "gpu"):
            raise InputError(f"--device must be auto, cpu or gpu, not {self.device!r}.")
        if self.cache_dir:
            Storage.of(self.cache_dir)
        if self.temp_dir and Storage.of(self.temp_dir).scheme:
            raise InputError("--temp-dir must be on a local disk.")

    def flags(self) -> list[str]:
        return _flags({name: value for name, value in vars(self).items() if value != getattr(Compute, name)})


def _flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", f"{value:g}" if isinstance(value, float) else str(value)]
    return words


def data_flags(data: Any) -> list[str]:
    paths = [] if isinstance(data, Mapping) or hasattr(data, "shape") else as_list(data)
    return ["--data", *map(str, paths)] if paths else []


def set_flags(overrides: Mapping[str, Any]) -> list[str]:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, default=str) for key, value in overrides.items()
    }
    return [word for key, text in texts.items() for word in ("--set", f"{key}={text}")]


def check_count(name: str, value: Any, least: int = 1) -> None:
    if value is not None and not (hasattr(value, "__index__") and value >= least):
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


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
    warm_start: PathLike | Sequence[PathLike] | None = None
    trusted: bool = False
    callbacks: Sequence[Any] = ()
    log_to: str | Sequence[str] | None = None
    compute: Compute = field(default_factory=Compute)
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        for name in as_list(self.log_to):
            if name not in LOGGERS:
                raise InputError(f"--log-to must be {' or '.join(LOGGERS)}, not {name!r}.")
            if not importlib.util.find_spec(name):
                raise InputError(f"--log-to {name} needs that package: pip install {name}")
        if not isinstance(self.callbacks, Sequence) or not all(hasattr(c, "on_trial_result") for c in self.callbacks):
            raise InputError("callbacks must be a list of ray.tune.Callback objects.")

    def settings(self) -> dict[str, Any]:
        """The overrides, with those that have a flag of their own."""
        flags = {"search.trials": self.trials, "search.time_budget": self.time_budget, "train.seed": self.seed}
        return {**(self.overrides or {}), **{key: value for key, value in flags.items() if value is not None}}

    def command(self, out: Storage) -> list[str]:
        """The command line that asks for the same."""
        names = ("space", "trials", "time_budget", "seed", "from_run", "init_from")
        words = ["raytrain-neuro", self.kind, *_flags({name: getattr(self, name) for name in names})]
        words += [*self.compute.flags(), "--out", str(out), *data_flags(self.data)]
        for run in as_list(self.warm_start):
            words += ["--warm-start", str(run)]
        for name in as_list(self.log_to):
            words += ["--log-to", name]
        return words + set_flags(self.overrides or {}) + ["--trust"] * self.trusted


def as_list(paths: Any) -> list[Any]:
    return [] if paths is None else [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def normalised_data(data: Any) -> Data:
    """Files and folders, or arrays by session id. A lone array, or object of spikes, is one session."""
    if hasattr(data, "shape") or type(data).__module__.startswith(("pynapple", "spikeinterface")):
        return {"session": data}
    if isinstance(data, Mapping):
        return data
    if not all(isinstance(path, str | os.PathLike) and str(path) for path in as_list(data)):
        raise InputError("data must be a path, a list of paths, or a dict of arrays by session id.")
    return [Storage.of(path) for path in as_list(data)]


def local_data(data: Data) -> list[Path] | Mapping[str, Any]:
    """The data as a task takes it. What is in an object store is downloaded first."""
    if isinstance(data, Mapping):
        return data
    for given in data:
        for match in given.glob() if given.scheme else []:
            match.download()
    return [given.local for given in data]
