"""A lab's own changes to each batch."""

from collections.abc import Sequence

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.training.plugins import Plugin


class Transforms:
    """Callables applied in order. Each changes the batch in place, or returns another."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self._transforms = [plugin.build() for plugin in plugins]

    def __call__(self, batch: Batch) -> Batch:
        for transform in self._transforms:
            changed = transform(batch)
            batch = batch if changed is None else changed
        return batch
