"""The base of every task that trains on spike recordings."""

from dataclasses import replace
from typing import ClassVar, TypeVar

from raytrain_neuro.data.session import Session
from raytrain_neuro.data.source import Source
from raytrain_neuro.data.spikes import SpikeDataConfig, find_sources, write_session
from raytrain_neuro.data.writer import SessionWriter
from raytrain_neuro.training.config import TaskConfig
from raytrain_neuro.training.outputs import OutputLayout
from raytrain_neuro.training.task import Data, Task


class SpikeTaskConfig(TaskConfig):
    data: SpikeDataConfig = SpikeDataConfig()


SpikeConfigT = TypeVar("SpikeConfigT", bound=SpikeTaskConfig)


class SpikeTask(Task[SpikeConfigT]):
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
    def sources(cls, data: Data, config: SpikeConfigT) -> list[Source]:
        return find_sources(data, config.data)

    @classmethod
    def read(cls, source: Source, config: SpikeConfigT, writer: SessionWriter) -> None:
        write_session(source, config.data, writer, masked=cls.masks_unobserved)

    def output_layout(self, session: Session) -> OutputLayout:
        layout = super().output_layout(session)
        answers = {"true_rates", "recorded", *["observed"] * self.masks_unobserved, *session.spikes.targets}
        inputs = {name: name == "counts" for name in layout.inputs if name not in answers}
        return replace(layout, inputs=inputs, carried=["counts"], units={"counts": "spikes"})
