"""Brings the run.json of an earlier format up to date. No other module knows those formats."""

from typing import Any

from raytrain_neuro.results.records import FORMAT_VERSION


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """A run.json of any released format, in the newest."""
    if (version := document["format_version"]) == FORMAT_VERSION:
        return document
    # In format 2, this key marked a run that was started in format 1.
    if document["space"]["values"].pop("data.read_as_format_1", False):
        version = 1
    return document | {"format_version": FORMAT_VERSION, "migrated_from": version}
