"""pynapple, SpikeInterface and pandas objects as named arrays. Neither of the first two is imported here."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from raytrain_neuro.data.spikes.names import edge, is_clock, time_unit
from raytrain_neuro.messages import InputError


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
    return {f"{prefix}/{name}": cells.to_numpy() for name, cells in table.items()}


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
        return {key: np.asarray(value.values), f"{key}_timestamps_s": value.t} | _column_names(key, value)
    if key == "trials" and (kind == "IntervalSet" or isinstance(value, pd.DataFrame)):
        return _columns(key, value.as_dataframe() if kind else value)
    if kind == "IntervalSet":
        edges = (table := value.as_dataframe())[["start", "end"]].to_numpy()
        tags = table["tags"].map(lambda cell: str(np.ravel(cell)[0])) if "tags" in table else pd.Series(dtype=str)
        by_tag = {f"intervals/{tag}": edges[tags == tag] for tag in tags.unique()} if key == "epochs" else {}
        return {f"intervals/{key}": edges} | by_tag
    if isinstance(value, Mapping):
        return {name: one for field, inner in value.items() for name, one in _arrays(f"{key}/{field}", inner).items()}
    if isinstance(value, pd.DataFrame) and value.columns.names[0] == "scorer":  # DeepLabCut's, with a row a frame.
        value = value.set_axis(["_".join(name[1:]) for name in value], axis=1).assign(frame=np.arange(len(value)))
    times = {}
    if isinstance(value, pd.DataFrame | pd.Series):
        index, unit = value.index, time_unit(str(value.index.name))
        if index.dtype.kind in "fmM" or is_clock(str(index.name)):
            times = {"timestamps" + f"_{unit}" * bool(unit): index.values}
    if isinstance(value, pd.DataFrame) and any(edge(str(n)) or one.kind == "O" for n, one in value.dtypes.items()):
        return _columns(key, value.assign(**times))
    times = {f"{key}_{name}": one for name, one in times.items()}
    return {key: value.t if kind == "Ts" else value} | times | _column_names(key, value)


def _column_names(key: str, value: Any) -> dict[str, Any]:
    names = list(getattr(value, "columns", ()))
    return {f"{key}_columns": names} if key != "counts" and any(isinstance(name, str) for name in names) else {}
