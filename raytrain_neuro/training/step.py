"""One optimiser step: each phase's summed loss, divided by the count of the whole step."""

from collections.abc import Sequence

import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.gradients import UsedParameters
from raytrain_neuro.training.precision import Precision
from raytrain_neuro.training.running_losses import RunningLosses
from raytrain_neuro.training.task import Phase


class Stepper:
    def __init__(
        self, phases: Sequence[Phase], precision: Precision, clip_norm: float | None, collective: Collective
    ) -> None:
        self.phases = phases
        self.losses = RunningLosses()
        self._used = [UsedParameters(phase.optimiser) for phase in phases]
        self._norm_names = tuple("grad_norm" if len(phases) == 1 else f"grad_norm_{phase.name}" for phase in phases)
        self._precision = precision
        self._clip_norm = clip_norm
        self._collective = collective

    def step(self, batches: Sequence[Batch], sessions: Sequence[Session]) -> None:
        """Train on this rank's `batches` of a step whose pieces come from `sessions`."""
        stepped = False
        for phase, used, norm_name in zip(self.phases, self._used, self._norm_names, strict=True):
            count = used.reduce(sum(self._backward(phase, batch) for batch in batches), self._collective)
            if count > 0 and used.parameters():
                self._penalise(phase, sessions, count)
                self._update(phase, used, norm_name, count)
                stepped = True
            # One phase's loss may have reached another's parameters.
            for other in self._used:
                other.clear()
        if stepped:
            self._precision.scaler.update()

    def _backward(self, phase: Phase, batch: Batch) -> float:
        with self._precision.autocast():
            loss = phase.loss(batch)
        count = float(loss.count)
        if count > 0:
            if loss.sum.requires_grad:
                self._precision.scaler.scale(loss.sum).backward()
            for name, (total, terms) in {phase.name: (loss.sum, count), **loss.parts}.items():
                self.losses.add(name, total, float(terms))
        return count

    def _penalise(self, phase: Phase, sessions: Sequence[Session], count: float) -> None:
        # Every rank adds the same penalty after the reduction, so it counts once.
        terms = phase.penalty(sessions) if phase.penalty else {}
        for name, term in terms.items():
            self._add_once(name, term)
        if live := [term for term in terms.values() if term.requires_grad]:
            self._precision.scaler.scale(sum(live[1:], live[0])).backward(torch.full_like(live[0], count))

    def _update(self, phase: Phase, used: UsedParameters, norm_name: str, count: float) -> None:
        scaler, parameters = self._precision.scaler, used.parameters()
        with used.only():
            scaler.unscale_(phase.optimiser)
            gradients = used.gradients()
            norm = get_total_norm(gradients)
            if self._clip_norm is None or count < 1:
                for gradient in gradients:
                    gradient.div_(count)
                norm, count = norm / count, 1
            if self._clip_norm is not None:  # With a floor under the norm, clipping also divides by the count.
                clip_grads_with_norm_(parameters, self._clip_norm, norm.clamp(min=self._clip_norm * count))
            scaler.step(phase.optimiser)
        # An overflow under fp16 is the scaler finding its scale, and it has skipped the step.
        self._add_once(norm_name, norm / count, if_finite=scaler.is_enabled())

    def _add_once(self, name: str, value: torch.Tensor, *, if_finite: bool = False) -> None:
        """For a value that every rank has alike."""
        if self._collective.rank == 0:
            self.losses.add(name, value, 1, if_finite=if_finite)
