"""The decoding task with a lab's own network in place of ours."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.data.spikes import Label
from raytrain_neuro.decoding.estimates import targets_of
from raytrain_neuro.inference.ensemble import members_of
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.estimators import only_or_all
from raytrain_neuro.models.masked_batch import square_roots
from raytrain_neuro.tasks.decode.config import DecodeConfig
from raytrain_neuro.tasks.decode.layers import TargetHead, TargetScale
from raytrain_neuro.tasks.decode.model import DecoderModel, SessionLayers
from raytrain_neuro.tasks.decode.task import DecodeTask
from raytrain_neuro.training.outputs import Methods
from raytrain_neuro.training.plugins import Plugin, import_named, own_copy
from raytrain_neuro.training.task import Phase


class NetworkConfig(DecodeConfig):
    used: ClassVar[tuple[str, ...]] = ("data.*", "exam.*", "train.*", "model.causal")
    unused: ClassVar[tuple[str, ...]] = ("train.input_*", "train.freeze_shared")
    own: Plugin = Plugin(use="")


class OwnNetworks(DecoderModel):
    """A network for each session, or one for all if its `forward` takes `session`. The scaling and losses are ours."""

    def __init__(self, config: NetworkConfig, sessions: Sequence[Session], classes: Sequence[Sequence[Label]]) -> None:
        nn.Module.__init__(self)
        targets, units = targets_of(sessions[0]), [len(session.unit_ids) for session in sessions]
        self.names, self.encoder, self._targets = list(targets), None, list(targets.values())
        self._widths = [len(labels) or target.width for target, labels in zip(self._targets, classes, strict=True)]
        forward = getattr(import_named(config.own.use), "forward", None)
        self.shared = forward is not None and "session" in inspect.signature(forward).parameters
        sizes = [units] if self.shared else units
        self.networks = nn.ModuleList(own_copy(config.own.build(units=one, outputs=sum(self._widths))) for one in sizes)
        by_bin = [target.model_copy(update={"per_trial": False}) for target in self._targets]  # With no time weights.
        self.heads = nn.ModuleList(TargetHead(target, 1, 1, 1, config.model) for target in by_bin)
        self.sessions = nn.ModuleList(SessionLayers(session, 1, 1, classes) for session in sessions)
        for ours in (*self.heads, *self.sessions):
            ours.register_module("linear", None)

    def _outputs(
        self, counts: torch.Tensor, recorded: torch.Tensor, session: Session
    ) -> list[tuple[TargetHead, torch.Tensor, TargetScale]]:
        parts, recorded = self.parts(session.index), recorded[..., None]
        activity = (square_roots(counts) - parts.centre) * parts.scale * recorded
        network = partial(self.networks[0], session=session.index) if self.shared else self.networks[session.index]
        made, shape = network(activity), (*counts.shape[:2], sum(self._widths))
        allowed = [shape, shape[::2]] if all(target.per_trial for target in self._targets) else [shape]
        if (found := tuple(made.shape) if isinstance(made, torch.Tensor) else type(made).__name__) not in allowed:
            raise InputError(f"The network must return (windows, bins, outputs), here {shape}, and not {found}.")
        outputs: list[Any] = []
        each = zip(self._targets, made.to(counts.dtype).split(self._widths, -1), self.heads, parts.targets, strict=True)
        for target, raw, head, scale in each:
            raw = (raw * recorded).sum(1) / recorded.sum(1) if target.per_trial and raw.ndim == 3 else raw
            outputs.append((head, raw.index_select(-1, scale.get_buffer("places")) if target.classes else raw, scale))
        return outputs


class OwnModelTask(DecodeTask):
    def examine(self, model: Any, batch: Batch, metrics: Any) -> None:
        if self.config.model.causal and isinstance(model, nn.Module) and not batch.indices.start:
            self._check_causal(model, batch)
        super().examine(model, batch, metrics)

    def _check_causal(self, model: nn.Module, batch: Batch) -> None:
        half, counts = batch["counts"].shape[1] // 2, batch["counts"].clone()
        counts[:, half:] = counts[:, half:].flip(1, 2) + 1
        before, after = (
            self.predict(model, one) for one in (batch, replace(batch, tensors=batch.tensors | {"counts": counts}))
        )
        for name in before.keys() - self.output_layout(batch.session).by_trial:
            if (before[name] - after[name])[:, :half].abs().sum() > 1e-4 * before[name][:, :half].abs().sum():
                raise InputError("model.causal is set, but this model's estimates change with later spikes.")

    def _methods(self, text: str) -> Methods:
        decoded = " and ".join(f"{name} ({target})" for name, target in self.targets.items())
        causal = " No estimate depended on later bins." * self.config.model.causal
        return replace(super().methods(), text=f"We decoded {decoded} {text}{causal}", references=())


class NetworkTask(OwnModelTask):
    Config = NetworkConfig
    config: NetworkConfig

    def __init__(self, config: NetworkConfig, sessions: Sequence[Session]) -> None:
        super().__init__(config, sessions)
        self.compiled = ["networks.*.forward"]

    def build_model(self) -> OwnNetworks:
        return OwnNetworks(self.config, self.sessions, self._classes)

    def phases(self, model: DecoderModel) -> list[Phase]:
        train, every = self.config.train, list(model.parameters())
        groups = [
            {"params": [one for one in every if one.ndim > 1], "weight_decay": train.weight_decay},
            {"params": [one for one in every if one.ndim <= 1], "weight_decay": 0},
        ]
        return [Phase(torch.optim.AdamW(groups, train.base_lr, fused=True), partial(self._loss, model, []))]

    def session_modules(self, model: Any, session: Session) -> list[nn.Module]:
        return [model.parts(session.index), *([] if model.shared else [model.networks[session.index]])]

    def methods(self) -> Methods:
        return self._methods("from standardised square roots of the counts, with our own network, trained with AdamW.")

    def fitted(self, model: nn.Module) -> Any:
        networks = members_of(model)[0].networks
        return only_or_all({session.id: network for session, network in zip(self.sessions, networks, strict=False)})
