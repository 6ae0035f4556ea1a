"""Spike recordings, from files to binned and split rows.

`discovery` finds the sessions, and `writing` prepares each: one of the `readers` reports what its files state,
`variables` decides the roles and clocks that they leave open, `recording` makes a `Recording` of that, `layout` chooses
its rows and splits, and `binning` counts their spikes.
"""

from raytrain_neuro.data.spikes.config import DEFAULT_BIN_SIZE, SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import find_sources
from raytrain_neuro.data.spikes.holding_out import (
    LEAST_TRAINING,
    LEAST_VARIANCE,
    autocorrelation,
    correlation_time,
    moments,
    standardised,
)
from raytrain_neuro.data.spikes.inspecting import inspect_sessions, read_recordings
from raytrain_neuro.data.spikes.layout import shortest_trial
from raytrain_neuro.data.spikes.recording import Recording
from raytrain_neuro.data.spikes.signals import Signal
from raytrain_neuro.data.spikes.targets import Label, Target
from raytrain_neuro.data.spikes.unit_profile import Profiler, are_names, are_other_units, stored_profile
from raytrain_neuro.data.spikes.unused_settings import refuse_unused
from raytrain_neuro.data.spikes.writing import write_session

__all__ = [
    "DEFAULT_BIN_SIZE",
    "LEAST_TRAINING",
    "LEAST_VARIANCE",
    "Label",
    "Profiler",
    "Recording",
    "Signal",
    "SpikeDataConfig",
    "Target",
    "are_names",
    "are_other_units",
    "autocorrelation",
    "correlation_time",
    "find_sources",
    "inspect_sessions",
    "moments",
    "read_recordings",
    "refuse_unused",
    "shortest_trial",
    "standardised",
    "stored_profile",
    "write_session",
]
