"""One optimiser step: each phase's summed loss, divided by the count of the whole step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from raytrain_neuro.data.batch import Batch
from raytrain_neuro.data.session import Session
from raytrain_neuro.training.collective import Collective
from raytrain_neuro.training.device import Precision
from raytrain_neuro.training.task import Phase


class Stepper:
    def __init__(
        self, phases: Sequence[Phase], precision: Precision, clip_norm: float | None, collective: Collective
    ) -> None:
        self.phases = phases
        self.losses = RunningLosses()
        self.cuda_graphs = False
        self._used = [UsedParameters(phase.optimiser) for phase in phases]
        self._norm_names = tuple("grad_norm" if len(phases) == 1 else f"grad_norm_{phase.name}" for phase in phases)
        self._precision = precision
        self._clip_norm = clip_norm
        self._collective = collective

    def step(self, batches: Sequence[Batch], sessions: Sequence[Session]) -> None:
        """Train on this rank's `batches` of a step whose batches come from `sessions`."""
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
        if self.cuda_graphs:  # The gradients so far may lie in a graph's own memory, which its next run overwrites.
            for parameter in (one for used in self._used for one in used.parameters() if one.grad is not None):
                parameter.grad = parameter.grad.clone()  # type: ignore[union-attr]
            torch.compiler.cudagraph_mark_step_begin()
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

    def _update(self, phase: Phase, used: "UsedParameters", norm_name: str, count: float) -> None:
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


class UsedParameters:
    """An optimiser's parameters that have a gradient. The rest keep `grad=None`, or AdamW would move them."""

    def __init__(self, optimiser: torch.optim.Optimizer) -> None:
        self._optimiser = optimiser
        self._all = [
            (parameter, number)
            for number, group in enumerate(optimiser.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad
        ]
        self._used: set[int] = set()
        for index, (parameter, _) in enumerate(self._all):
            parameter.register_post_accumulate_grad_hook(partial(_note, self._used, index))

    def parameters(self) -> list[torch.Tensor]:
        return [self._all[index][0] for index in sorted(self._used)]

    def gradients(self) -> list[torch.Tensor]:
        return [self._all[index][0].grad for index in sorted(self._used)]

    def reduce(self, count: float, collective: Collective) -> float:
        """Sum the gradients that any rank has, and return the summed count."""
        if collective.ranks == 1:
            return count
        header = torch.zeros(len(self._all) + 1, dtype=torch.float64)
        header[sorted(self._used)] = 1
        header[-1] = count
        collective.add(header)
        for index in set(header[:-1].nonzero().flatten().tolist()) - self._used:
            self._all[index][0].grad = torch.zeros_like(self._all[index][0])
            self._used.add(index)
        if gradients := self.gradients():
            flat = collective.add(torch.cat([gradient.reshape(-1) for gradient in gradients]))
            for gradient, summed in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(summed.view(gradient.shape))
        return float(header[-1])

    @contextmanager
    def only(self) -> Iterator[None]:
        """Hide the unused parameters from the optimiser, which would otherwise visit each of them."""
        groups = self._optimiser.param_groups
        complete = [group["params"] for group in groups]
        for group in groups:
            group["params"] = []
        for index in sorted(self._used):
            parameter, number = self._all[index]
            groups[number]["params"].append(parameter)
        try:
            yield
        finally:
            for group, parameters in zip(groups, complete, strict=True):
                group["params"] = parameters

    def clear(self) -> None:
        for index in self._used:
            self._all[index][0].grad = None
        self._used.clear()


def _note(used: set[int], index: int, _parameter: torch.Tensor) -> None:
    used.add(index)


class RunningLosses:
    def __init__(self) -> None:
        self._noted: list[tuple[str, torch.Tensor, float, bool]] = []
        self._totals: dict[str, list[float]] = {}
        self.logged: dict[str, list[float]] = {}

    def add(self, name: str, total: torch.Tensor, count: float, *, if_finite: bool = False) -> None:
        self._noted.append((name, total.detach().reshape(()), count, if_finite))

    def _own_totals(self) -> dict[str, list[float]]:
        """On a GPU this waits for the device."""
        noted, self._noted = self._noted, []
        for kind in dict.fromkeys((total.device, total.dtype) for _, total, _, _ in noted):
            alike = [entry for entry in noted if (entry[1].device, entry[1].dtype) == kind]
            values = torch.stack([entry[1] for entry in alike]).cpu().tolist()
            for (name, _, count, if_finite), value in zip(alike, values, strict=True):
                if not if_finite or math.isfinite(value):
                    _add(self._totals, name, value, count)
        return self._totals

    def non_finite(self) -> list[str]:
        """The names that have diverged on this rank."""
        return [name for name, (total, _) in self._own_totals().items() if not math.isfinite(total)]

    def totals(self, collective: Collective) -> dict[str, list[float]]:
        """Each name's [sum, count] over all ranks."""
        totals: dict[str, list[float]] = {}
        for rank in collective.gather(self._own_totals()):
            for name, (total, count) in rank.items():
                _add(totals, name, total, count)
        return totals

    def take_means(self, collective: Collective) -> dict[str, float]:
        """The means since the last call."""
        totals = self.totals(collective)
        self.load({})
        # What `recent_means` hasn't yet covered is carried over, as a debt.
        self.logged = _minus(self.logged, totals)
        return {name: total / count for name, (total, count) in sorted(totals.items()) if count}

    def recent_means(self, collective: Collective) -> dict[str, float]:
        """The means since the last call of this, whatever `take_means` has taken meanwhile."""
        totals = self.totals(collective)
        recent, self.logged = _minus(totals, self.logged), totals
        return {name: total / count for name, (total, count) in sorted(recent.items()) if count > 0}

    def load(self, totals: dict[str, Any]) -> None:
        self._noted, self._totals = [], {name: list(entry) for name, entry in totals.items()}


def _add(totals: dict[str, list[float]], name: str, total: float, count: float) -> None:
    before = totals.get(name, [0.0, 0.0])
    totals[name] = [before[0] + total, before[1] + count]


def _minus(one: dict[str, list[float]], other: dict[str, list[float]]) -> dict[str, list[float]]:
    return {
        name: [a - b for a, b in zip(one.get(name, [0, 0]), other.get(name, [0, 0]), strict=True)]
        for name in one | other
    }
