"""What is known of a prepared session, apart from its rows."""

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
