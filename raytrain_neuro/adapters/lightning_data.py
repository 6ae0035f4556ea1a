"""Gives a trial's values to a LightningModule, its data and its Trainer, as LightningCLI's sections do."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from raytrain_neuro.messages import InputError

BATCH_SIZE = 32
LOADER_SETTINGS = (
    "batch_size num_workers collate_fn pin_memory drop_last timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers"
)
Arguments = dict[str, Any]


def _names(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def _makes_loaders(build: Callable[..., Any]) -> bool:
    """And takes any keyword, as a module that keeps them all in `hparams` does."""
    own = sum("train_dataloader" in vars(base) for base in getattr(build, "__mro__", ())) > 1  # One is Lightning's.
    return own and any(one.kind == one.VAR_KEYWORD for one in inspect.signature(build).parameters.values())


def several(parts: Sequence[Any]) -> list[Any]:
    """The validation data may be a list."""
    return [one for part in parts for one in (part if isinstance(part, list | tuple) else [part])]


def split_arguments(
    build: Callable[..., Any], arguments: Mapping[str, Any], batch_size: int | None
) -> tuple[Arguments, Arguments, Arguments]:
    """For the module, the data and the Trainer. The module keeps whatever its signature names."""
    for_module = dict(arguments)
    for_data, for_trainer = (
        dict(for_module.pop(name)) if isinstance(for_module.get(name), dict) and not _names(build, name) else {}
        for name in ("data", "trainer")
    )
    if size := for_module.pop("batch_size", batch_size):
        for_data.setdefault("batch_size", size)
        for_module |= {"batch_size": size} if _names(build, "batch_size") or _makes_loaders(build) else {}
    return for_module, for_data, for_trainer


def is_loadable(data: Any) -> bool:
    return isinstance(data, Dataset | DataLoader) or (
        hasattr(data, "__getitem__") and not isinstance(data, str | list | tuple | dict) and not hasattr(data, "shape")
    )


def fit_arguments(data: Any, settings: Mapping[str, Any], for_module: Mapping[str, Any]) -> Arguments:
    """Those of `Trainer.fit`. A setting that the module has taken needn't apply to the data too."""
    if callable(data):
        taken = {name: one for name, one in settings.items() if name != "batch_size" or _names(data, name)}
        data, settings = data(**taken), {name: one for name, one in settings.items() if name not in taken}
    if data is not None and not hasattr(data, "train_dataloader"):
        parts = data if isinstance(data, list | tuple) else [data]
        val = [_loader(one, settings, training=False) for one in several(parts[1:2])]
        loaders = {"train_dataloaders": _loader(parts[0], settings, training=True)}
        return loaders | {"val_dataloaders": val[0] if len(val) == 1 else val or None}
    for name, value in settings.items():
        if name in (hparams := getattr(data, "hparams", {})):
            hparams[name] = value
        if hasattr(data, name):
            setattr(data, name, value)
        elif name not in hparams and name not in for_module:
            whose = "The module" if data is None else f"{type(data).__name__}, as an attribute or among its hparams,"
            raise InputError(f"{whose} has no `{name}` to set. If its class takes one, give the class as `data`.")
    return {"datamodule": data}


def _loader(given: Any, settings: Mapping[str, Any], *, training: bool) -> Any:
    streams = isinstance(getattr(given, "dataset", given), IterableDataset)
    if not isinstance(given, DataLoader):
        return DataLoader(given, **{"batch_size": BATCH_SIZE, "shuffle": training and not streams, **settings})
    if not settings:
        return given
    if type(given) is not DataLoader or given.batch_size is None:
        raise InputError(f"A DataLoader with its own class or batch sampler can't be given {', '.join(settings)}.")
    kept = {name: getattr(given, name) for name in LOADER_SETTINGS.split()}
    return DataLoader(given.dataset, **{**kept, "sampler": None if streams else given.sampler, **settings})


def check_batch_size(loader: Any, wanted: int | None) -> None:
    """A DataModule may have made its loaders before it was given the size."""
    if wanted and (actual := getattr(loader, "batch_size", None)) not in (None, wanted):
        raise InputError(
            f"The batch size was set to {wanted}, and the training DataLoader has {actual}. "
            "Give the DataModule's class as `data`, so that each trial builds it with its own batch_size."
        )
