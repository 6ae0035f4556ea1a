"""Brings an earlier format's records, manifest and evaluations up to date. This package alone knows those formats."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from raytrain_neuro.data.folders import expand
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.messages import InputError, warn
from raytrain_neuro.runs.records import FORMAT_VERSION, RunManifest, RunRecord

# Trained weights hardly ever end in so many zero bytes.
ZEROED_BYTES = 64


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """A run.json of any released format, in the newest."""
    if (version := document["format_version"]) == FORMAT_VERSION:
        return document
    # In format 2, this key marked a run that was started in format 1.
    if document["space"]["values"].pop("data.read_as_format_1", False):
        version = 1
    return document | {"format_version": FORMAT_VERSION, "migrated_from": version}


def read_evaluation(file: Storage) -> dict[str, Any]:
    """A summary.json or folds.json of any released format, in the newest."""
    document: dict[str, Any] = json.loads(file.read_bytes())
    if "valid" in document:
        return document
    run_file = file.parent.parent / "run.json"
    run = json.loads(run_file.read_bytes()) if run_file.exists() else None
    # These could leak, and only evaluating again can tell whether they did.
    valid = bool(run and run["space"]["task"] != "decode" and not run.get("init_from") and not document.get("folds"))
    for entry in [*document["trials"], *([document["ensemble"]] if "ensemble" in document else [])]:
        entry |= {"null": {}, "other_gains": entry.get("other_gains", {})}
        for gains in (entry["gains"], *entry["other_gains"].values()):
            for gain in gains.values():
                gain |= dict.fromkeys(("low", "high", "within_low", "within_high"))
    lacking = "its intervals were too narrow and are left out" if valid else "no claim can be made from them"
    return {key: value for key, value in document.items() if key != "decoding"} | {
        "valid": valid,
        "result": f"An earlier release made these scores, and {lacking}. Run evaluate again.",
        "shown_with": [],
        "intervals_for": None,
    }


def settings_to_predict(record: RunRecord, paths: Iterable[Path]) -> dict[str, Any]:
    """Today's settings for what the readers of format 1 did unasked, so that its models get their units again."""
    values = record.space["values"]
    if record.migrated_from != 1 or "data.skip_bad_files" not in values:
        return {}
    settings: dict[str, Any] = {"data.keep_duplicates": True}
    if record.space["task"] == "cells":
        settings["data.matrix_rows"] = "features"
    if "data.bin_size" in values:
        settings["data.one_clock"] = True
        if len(firsts := _first_of_several_tables(paths)) == 1:
            settings["data.spikes"] = firsts.pop()
    return settings


def _first_of_several_tables(paths: Iterable[Path]) -> set[str]:
    from raytrain_neuro.data.spikes.readers import hdf5, nwb

    firsts = set()
    for match in (match for path in paths for match in expand(path)):
        for path in match.rglob("*.nwb") if match.is_dir() else [match] * (match.suffix == ".nwb"):
            with suppress(OSError, InputError), hdf5.open_file(path) as file:
                if len(names := list(nwb.units_tables(file))) > 1 and names[0] != "units":
                    firsts.add(names[0])
    return firsts


def earlier_manifest(folder: Storage) -> RunManifest | None:
    """None for a folder of the newest format, which has a manifest of its own."""
    try:
        version = json.loads((folder / "run.json").read_bytes())["format_version"]
    except FileNotFoundError:
        return RunManifest()
    return inferred_manifest(folder) if version < FORMAT_VERSION else None


def inferred_manifest(folder: Storage) -> RunManifest:
    """What the files that are there tell of those that should be."""
    present, trials = folder.entries(), "\n".join((folder / "trials").files())
    numbers = re.findall(r"^(\d+)/(?:trial\.json|weights-)", trials, re.MULTILINE)
    if "trials.csv" in present:
        numbers += re.findall(r'^(\d+),"[a-z]+",', (folder / "trials.csv").read_bytes().decode(errors="ignore"), re.M)
    names: list[str] = [name for name in ("baselines.json", "start.safetensors", "inputs.pkl") if name in present]
    names += [f"source/{name}" for name in (folder / "source").files() if name.endswith((".py", ".pkl"))]
    # Either file shows that there is an ensemble, unless it is a user's own.
    marks = {"ensemble.json": b'{\n "trials": [', "ensemble.safetensors": b'"structure":"[{\\"dict'}
    if any(name in present and mark in (folder / name).read_bytes()[:100] for name, mark in marks.items()):
        names += marks
    count = 1 + max(map(int, numbers), default=-1)
    return RunManifest(unfinished=set(range(count)), checksums=dict.fromkeys(names, ""))


def may_be_split_alike(old: Session, new: Session) -> bool:
    """For a session that was stored without its intervals. The same numbers of rows don't show the same splits."""
    if "recorded" in old.columns:  # A decoder's, whose rows are now assigned in another way.
        return False
    means = [one.spikes.mean_counts for one in (old, new)]
    return not all(means) or (len(means[0]) == len(means[1]) and np.allclose(means[0], means[1], rtol=1e-4))


def warn_if_zeroed(file: Storage, content: bytes) -> None:
    """For weights that were stored without a checksum."""
    if content.endswith(bytes(ZEROED_BYTES)):
        warn(
            f"{file} ends in zeros, as an unfinished copy does, and has no checksum to tell. "
            "Compare it with the original."
        )
