"""What a user asked a command to do, and the command line that asks for the same. This imports no torch."""

import importlib.util
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from raytrain_neuro.cluster.compute import Compute, flags_for
from raytrain_neuro.cluster.environment import job_working_folder
from raytrain_neuro.data.folders import as_list
from raytrain_neuro.data.storage import PathLike, Storage
from raytrain_neuro.messages import InputError
from raytrain_neuro.search.progress import Progress

LOGGERS = ("wandb", "mlflow")
FORMATS = ("npz", "nwb")


def data_flags(data: Any) -> list[str]:
    paths = as_list(data) if isinstance(data, str | os.PathLike | list | tuple) else []
    return ["--data", *map(str, paths)] if paths and all(isinstance(one, str | os.PathLike) for one in paths) else []


def set_flags(overrides: Mapping[str, Any]) -> list[str]:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, default=str) for key, value in overrides.items()
    }
    return [word for key, text in texts.items() for word in ("--set", f"{key}={text}")]


@dataclass(frozen=True, kw_only=True)
class EarlierRuns:
    """The runs that a new one starts from: their settings, their weights, or their best trials to try first."""

    from_run: PathLike | None = None
    init_from: PathLike | None = None
    warm_start: PathLike | Sequence[PathLike] | None = None
    trusted: bool = False


@dataclass(frozen=True)
class Request:
    """What `tune` or `train` is to train. `code` has those of `trainer`, `model`, `task`, `metric` and `mode` given."""

    kind: Literal["tune", "train"]
    space: PathLike | Mapping[str, Any] | None = None
    data: Any = None
    overrides: Mapping[str, Any] | None = None
    trials: int | None = None
    time_budget: float | None = None
    seed: int | None = None
    earlier: EarlierRuns = EarlierRuns()
    code: Mapping[str, Any] = field(default_factory=dict)
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if not isinstance(self.space, str | os.PathLike | Mapping | None):
            raise InputError(
                f"The space must be a name, a file or a dict of distributions, and not a {type(self.space).__name__}. "
                "Your own code goes in trainer= or model=."
            )

    def settings(self) -> dict[str, Any]:
        """The overrides, with those that have a flag of their own."""
        flags = {"search.trials": self.trials, "search.time_budget": self.time_budget, "train.seed": self.seed}
        return {**(self.overrides or {}), **{key: value for key, value in flags.items() if value is not None}}

    @property
    def needs_python(self) -> bool:
        """No command line could start it, though one can resume it from its folder."""
        return bool(self.code) or isinstance(self.space, Mapping)

    @property
    def name(self) -> str:
        code = self.code.get("model", self.code.get("trainer"))
        named = None if isinstance(self.space, Mapping) else self.space
        named = getattr(code, "__name__", named) or self.earlier.from_run or self.earlier.init_from or "run"
        return re.sub(r"[<>]", "", Path(named).stem)

    def command(self, out: Storage, compute: Compute, log_to: Sequence[str] = ()) -> list[str]:
        earlier = self.earlier
        if self.needs_python:
            budget = flags_for({"time_budget": self.time_budget})
            return ["raytrain-neuro", self.kind, *budget, *compute.flags(), "--out", str(out), "--trust"]
        options = {"space": self.space, "trials": self.trials, "time_budget": self.time_budget, "seed": self.seed}
        words = [
            "raytrain-neuro",
            self.kind,
            *flags_for(options | {"from_run": earlier.from_run, "init_from": earlier.init_from}),
        ]
        words += [*compute.flags(), "--out", str(out), *data_flags(self.data)]
        for flag, values in (("--warm-start", as_list(earlier.warm_start)), ("--log-to", log_to)):
            words += [word for value in values for word in (flag, str(value))]
        return words + set_flags(self.overrides or {}) + ["--trust"] * earlier.trusted


@dataclass(frozen=True)
class Destination:
    """Where its results go: the run folder, and any callbacks and loggers."""

    out: PathLike | None = None
    resume: bool = False
    callbacks: Sequence[Any] = ()
    log_to: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.resume and not self.out:
            raise InputError("--resume needs --out, the folder of the run to continue.")
        for name in self.log_to:
            if name not in LOGGERS:
                raise InputError(f"--log-to must be {' or '.join(LOGGERS)}, not {name!r}.")
            if not importlib.util.find_spec(name):
                raise InputError(f"--log-to {name} needs that package: pip install {name}")
        if not isinstance(self.callbacks, Sequence) or not all(hasattr(c, "on_trial_result") for c in self.callbacks):
            raise InputError(
                "callbacks must be a list of ray.tune.Callback objects. Lightning's go in trainer={'callbacks': [...]}."
            )

    def folder(self, request: Request, progress: Progress) -> Storage:
        out = Storage.of(self.out or f"runs/{request.name}-{time.strftime('%Y%m%d-%H%M%S')}")
        if (temporary := job_working_folder()) and (inside := out.relative_to(Storage.of(temporary))):
            out = Storage.of("~/raytrain-neuro") / inside
            progress.notice(f"A job's working folder is deleted after it, so the run goes to {out}.")
        base, copies = out, 1
        while not self.out and out.exists():
            out = base.parent / f"{base.name}-{(copies := copies + 1)}"
        return out
