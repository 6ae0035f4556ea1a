"""Lets a source say which `data.` keys have nothing to act on in its session, so that they can be refused."""

from collections.abc import Collection
from dataclasses import dataclass, field

from raytrain_neuro.data.config import DataConfig
from raytrain_neuro.data.source import Source


@dataclass(frozen=True)
class CheckedSource(Source):
    """`config` has the settings that it was found with, and `idle` is what finding it has shown of them."""

    config: DataConfig | None = field(default=None, kw_only=True)
    idle: frozenset[str] = field(default=frozenset(), kw_only=True)

    def idle_settings(self) -> Collection[str]:
        """Keys of `config.idle_causes`. Override this where the session must be opened to tell."""
        return self.idle


def idle_keys(**is_idle: object) -> frozenset[str]:
    return frozenset(key for key, idle in is_idle.items() if idle)


def idle_split_keys(config: DataConfig, own: Collection[str | None] = ()) -> frozenset[str]:
    """For a session that keeps its `own` splits, and draws only those that it lacks."""
    drawn = (config.val_fraction and "val" not in own) or (config.test_fraction and "test" not in own)
    return idle_keys(val_fraction="val" in own, test_fraction="test" in own, split_seed=not drawn)
