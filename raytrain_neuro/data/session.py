"""What is known of a prepared session, apart from its rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from raytrain_neuro.data.duplicates import Fingerprint

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
# Columns whose names start so go from a file to its predictions, and never to the model.
CARRIED = "carried/"


class Column(BaseModel):
    """How a column's rows are laid out. `shape` leaves out the row axis, and the bin axis of a timed column."""

    kind: Literal["fixed", "timed", "sparse", "text"]
    shape: tuple[int, ...]


class InfoFields:
    """Typed fields over a session's `info`, which stays a plain dict for a lab's task. Setting one sets it there."""

    def __init__(self, info: dict[str, Any]) -> None:
        self.__dict__ = info


class SpikeInfo(InfoFields):
    """What is known of a session of spikes. Any other session has the defaults."""

    unit_ids: Sequence[str] = ()  # The units that are kept, and `regions` theirs.
    regions: Sequence[str] = ()
    file_unit_ids: Sequence[str] = ()  # All of the file's.
    bin_size: float = 0.0  # In seconds.
    trials: bool = False  # Each row is a whole trial.
    within_trials: bool | None = None  # No row reaches outside a trial.
    trial_bins: int | None = None  # Of each trial, so many are decoded.
    unit_profile: Mapping[str, Any] = {}  # The units' firing in training, by which they are known again.
    targets: Mapping[str, Mapping[str, Any]] = {}  # By name, the fields of each `Target`.
    targets_digest: int = 0  # A hash of their values.
    conditions: Mapping[str, Any] | None = None  # Training trials by condition, for the figure of trial averages.
    # A task's `statistics` adds these, from the training split.
    mean_counts: Sequence[float] = ()
    training_bins: int = 0
    observed_share: float = 1.0
    # Only a session that was read to be predicted has these.
    stretches: Sequence[int] = ()  # The rows that don't continue the one before.
    trial_count: int = 0


class Session(BaseModel):
    """One recording session. The run folder keeps this, so a model can be rebuilt without its data.

    Attributes:
        index: The session's place in the run, for looking up its part of a model.
        info: JSON values from the task's `read`, such as unit ids and regions.
        window: Bins in a window, where rows run over time.
        rows: Rows in each split, and `windows` the windows of an epoch or an exam, where rows run over time.
        notes: What the user should know about how it was read.
        digest: A hash of the raw data, and `extra_digest` of any more that the settings had read with it.
        subject: The animal or person, where the file or a setting names one.
        intervals: Each split's start and end times on the recording's clock, where rows have times.
        lineage: The digest of the earlier runs' splits that it was prepared with, if any.
        same_as: The digests of their sessions that are this recording, with its units in the same order.
    """

    id: str
    index: int = 0
    info: dict[str, Any] = {}
    window: int | None = None
    columns: dict[str, Column] = {}
    rows: dict[Split, int] = {}
    windows: dict[Split, int] = {}
    notes: list[str] = []
    digest: str = ""
    extra_digest: str = ""
    subject: str = ""
    intervals: dict[Split, list[tuple[float, float]]] = {}
    lineage: str = ""
    same_as: list[str] = []

    @property
    def spikes(self) -> SpikeInfo:
        return SpikeInfo(self.info)

    @property
    def unit_ids(self) -> Sequence[str]:
        return self.spikes.unit_ids

    @property
    def regions(self) -> Sequence[str]:
        return self.spikes.regions

    @property
    def bin_size(self) -> float:
        """In seconds, and 0 for data without bins."""
        return self.spikes.bin_size

    def sample_count(self, split: Split) -> int:
        return (self.windows or self.rows)[split]


class Block(BaseModel):
    """One Arrow file of consecutive rows from one split."""

    file: str
    rows: int
    bytes: int


class Manifest(BaseModel):
    """A prepared session's table of contents. `lengths` has each row's bins, where rows run over time."""

    session: Session
    blocks: dict[Split, list[Block]]
    lengths: dict[Split, list[int]]
    fingerprint: Fingerprint = Fingerprint()
