"""Train and tune models of multi-session neural recordings. docs/reference.md lists the public names."""

import importlib
from typing import Any

from raytrain_neuro.figures import keep_font_cache_out_of_home

keep_font_cache_out_of_home()

# Loaded on first use, so that importing the package costs neither torch nor Ray.
_PUBLIC = {
    "api": ("tune", "train", "evaluate", "predict", "report", "read", "inspect"),
    "data.spikes.recording": ("Recording",),
    "runs.run": ("load_run",),
    "runs.compare": ("compare_runs",),
    "adapters.generator": ("register_for_checkpointing",),
    "commands.score": ("score",),
    "messages": ("InputError", "RunError"),
    "data.config": ("Section", "DataConfig"),
    "training.task": ("Task", "SpikeTask", "SpikeTaskConfig", "Phase", "Loss"),
    "inference.predictor": ("Predictor",),
    "training.outputs": ("OutputLayout", "Methods"),
    "training.config": ("TaskConfig",),
    "training.plugins": ("Callback",),
    "data.source": ("Source",),
    "metrics.sums": ("Mean",),
    "metrics.poisson": ("BitsPerSpike", "PoissonD2"),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = [*_HOMES, "plots"]


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
