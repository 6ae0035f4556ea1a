"""Masked modelling with a lab's own network in place of ours."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.models.estimators import only_or_all
from raytrain_neuro.models.mtm import MtmModelConfig, OwnMtmNetwork
from raytrain_neuro.tasks.mtm.config import MtmConfig
from raytrain_neuro.tasks.mtm.reporting import mtm_methods
from raytrain_neuro.tasks.mtm.task import MtmTask
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.plugins import Plugin, import_named, own_copy, resolved


class NetworkConfig(MtmConfig):
    used: ClassVar[tuple[str, ...]] = ("data.*", "exam.*", "masking.*", "train.*")
    unused: ClassVar[tuple[str, ...]] = (
        "train.stitcher_*",
        "train.readout_*",
        "train.history_*",
        "train.freeze_shared",
    )
    own: Plugin = Plugin(use="")


class _Networks(nn.Module):
    """A network for each session, or one for all if its `forward` takes `session`. It gets what it names."""

    def __init__(self, own: Plugin, units: Sequence[int]) -> None:
        super().__init__()
        build, options = import_named(own.use), resolved(own.options)
        if "config" in inspect.signature(build).parameters and "config" not in options:  # As for `model.network`.
            options = {"config": MtmModelConfig().model_copy(update=options)}
        self._shared = "session" in inspect.signature(getattr(build, "forward", build)).parameters
        self.each = nn.ModuleList(own_copy(build(units=one, **options)) for one in ([units] if self._shared else units))
        self._wanted = set(inspect.signature(self.each[0].forward).parameters)

    def forward(self, counts: torch.Tensor, hidden: torch.Tensor, session: int, mode: str) -> Any:
        offered = {"hidden": hidden, "session": session, "mode": mode}
        return self.each[0 if self._shared else session](
            counts, **{n: offered[n] for n in offered.keys() & self._wanted}
        )


class NetworkTask(MtmTask):
    Config = NetworkConfig
    config: NetworkConfig

    def build_model(self) -> nn.Module:
        return OwnMtmNetwork(_Networks(self.config.own, [len(session.regions) for session in self.sessions]))

    def methods(self) -> Methods:
        model = self.config.model.model_copy(update={"network": Plugin(use="")})
        return mtm_methods(self.config.model_copy(update={"model": model}))

    def fitted(self, model: nn.Module) -> Any:
        networks = members_of(model)[0].network.each
        return only_or_all({session.id: network for session, network in zip(self.sessions, networks, strict=False)})
