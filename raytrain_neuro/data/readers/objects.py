"""pynapple, SpikeInterface and pandas objects as named arrays. Neither of the first two is imported here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.errors import InputError


def _kind(value: Any) -> str:
    """The name of the first of its classes that is read."""
    known = ("TsGroup", "Tsd", "TsdFrame", "TsdTensor", "IntervalSet", "Ts", "BaseSorting", "SortingAnalyzer")
    ours = (kind for kind in type(value).__mro__ if kind.__module__.startswith(("pynapple", "spikeinterface")))
    return next((kind.__name__ for kind in ours if kind.__name__ in (*known, "NWBFile")), "")


def is_session(value: Any) -> bool:
    return _kind(value) in ("TsGroup", "BaseSorting", "SortingAnalyzer", "NWBFile")


def from_trains(trains: Sequence[Any], ids: Any) -> dict[str, Any]:
    """The keys for an array of spike times for each unit."""
    trains = [np.ravel(train) for train in trains]
    units = np.repeat(np.asarray(ids), [len(train) for train in trains])
    return {"spike_times": np.concatenate([np.zeros(0), *trains]), "spike_units": units, "unit_ids": np.asarray(ids)}


def as_arrays(session: Any) -> dict[str, Any]:
    if not isinstance(session, Mapping) or _kind(session) == "TsGroup":
        session = {"counts": session}
    session = {key: session[key] for key in session.keys()}  # noqa: SIM118  (pynapple loads a file's objects only so)
    if len(groups := [str(key) for key, value in session.items() if is_session(value)]) > 1:
        raise InputError(f"has several sets of units ({', '.join(groups)}). Give a dict with only one of them.")
    return {name: array for key, value in session.items() for name, array in _arrays(str(key), value).items()}


def _columns(prefix: str, table: pd.DataFrame) -> dict[str, Any]:
    flat = {name: cells for name, cells in table.items() if all(map(pd.api.types.is_scalar, cells))}
    return {f"{prefix}/{name}": cells.to_numpy() for name, cells in flat.items()}


def _arrays(key: str, value: Any) -> dict[str, Any]:
    kind = _kind(value)
    if kind == "TsGroup":
        arrays = from_trains([train.t for train in value.values()], value.index)
        return arrays | _columns("units", value.metadata) | {"observed": value.time_support.values}
    if kind == "SortingAnalyzer":
        return _arrays(key, value.sorting)
    if kind == "BaseSorting":
        if value.get_num_segments() > 1:
            raise InputError(
                "its sorting has several segments, each with its own clock. Give each as a session, "
                "with spikeinterface.select_segment_sorting(sorting, number)."
            )
        trains = [value.get_unit_spike_train(unit, return_times=True) for unit in value.unit_ids]
        properties = {f"units/{name}": value.get_property(name) for name in value.get_property_keys()}
        return from_trains(trains, value.unit_ids) | {name: one for name, one in properties.items() if one.ndim <= 2}
    if kind.startswith("Tsd"):
        return {key: np.asarray(value.values), f"{key}_timestamps": value.t}
    if kind == "IntervalSet" or (key == "trials" and isinstance(value, pd.DataFrame)):
        table = value.as_dataframe() if kind else value.rename(columns={"start_time": "start", "stop_time": "end"})
        edges: Any = table[["start", "end"]].to_numpy() if {"start", "end"} <= set(table) else None
        if key == "trials":
            return {"trials": edges} | _columns("trials", table.drop(columns=["start", "end"], errors="ignore"))
        tags = table["tags"].map(lambda cell: str(np.ravel(cell)[0])) if "tags" in table else pd.Series(dtype=str)
        by_tag = {f"intervals/{tag}": edges[tags == tag] for tag in tags.unique()} if key == "epochs" else {}
        return {f"intervals/{key}": edges} | by_tag
    return {} if kind == "Ts" else {key: value}
