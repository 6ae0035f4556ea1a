"""The base of every task that trains on spike recordings."""

from dataclasses import replace
from typing import ClassVar, TypeVar

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes.config import SpikeDataConfig
from raytrain_neuro.data.spikes.discovery import find_sources
from raytrain_neuro.data.spikes.writing import write_session
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.training.config import TaskConfig
from raytrain_neuro.training.outputs import OutputLayout
from raytrain_neuro.training.task import Data, Task


class SpikeTaskConfig(TaskConfig):
    data: SpikeDataConfig = SpikeDataConfig()


ConfigT = TypeVar("ConfigT", bound=SpikeTaskConfig)


class SpikeTask(Task[ConfigT]):
    """A task that gets every spike format, the folder search and the splits.

    A batch has `counts` (windows, bins, units), each of `data.signals` as (windows, bins, ...) with NaN where it is
    missing, and each of `data.trial_columns` as (windows, ...). A session's `info` has `unit_ids` and `regions`.

    Attributes:
        masks_unobserved: Set it if the loss and the exam leave out the entries where `observed` (windows, bins, units)
            is 0. Only a session in which a unit has gaps has that column, and its `counts` are random draws there.
            Otherwise such a unit, or such time, is left out.
    """

    Config: ClassVar[type[TaskConfig]] = SpikeTaskConfig
    masks_unobserved: ClassVar[bool] = False

    @classmethod
    def sources(cls, data: Data, config: ConfigT) -> list[Source]:
        return find_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: ConfigT, writer: SessionWriter) -> None:
        write_session(source, config.data, writer, masked=cls.masks_unobserved)

    def needed_columns(self, session: Session) -> dict[str, bool]:
        answers = {
            "true_rates",
            "recorded",
            *(["observed"] if self.masks_unobserved else []),
            *session.info.get("targets", ()),
        }
        return {name: name == "counts" for name in super().needed_columns(session) if name not in answers}

    def output_layout(self, session: Session) -> OutputLayout:
        return replace(super().output_layout(session), carried=["counts"], units={"counts": "spikes"})
