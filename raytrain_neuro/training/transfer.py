"""Starts a model from another run's weights: the shared ones, and those of any session that both have."""

from fnmatch import fnmatchcase

import torch
from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.messages import InputError
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.checkpoint import Weights
from raytrain_neuro.training.task import Task


def shared_modules(task: Task, model: nn.Module) -> list[nn.Module]:
    """Every module that is in no session's own part."""
    parts = (part for session in task.sessions for part in task.session_modules(model, session))
    own = {inner for part in parts for inner in part.modules()}
    return [module for module in model.modules() if module not in own]


class _Network:
    """A model's shared weights and its sessions' parts. For another task's weights, only its `pretrained_module`."""

    def __init__(self, task: Task, model: nn.Module, *, other_task: bool = False) -> None:
        root = model.get_submodule(task.pretrained_module) if other_task else model
        inside, shared = set(root.modules()), set(shared_modules(task, model))
        names = {name for name, module in root.named_modules() if module in shared}
        self.weights = root.state_dict()
        self.shared = {key: tensor for key, tensor in self.weights.items() if key.rpartition(".")[0] in names}
        self.parts = [[part for part in task.session_modules(model, one) if part in inside] for one in task.sessions]
        self._resizable = [one.removeprefix(f"{task.pretrained_module}." * other_task) for one in task.resizable]

    def shapes(self, session: Session) -> list[dict[str, torch.Size]]:
        return [{name: one.shape for name, one in part.state_dict().items()} for part in self.parts[session.index]]

    def is_resizable(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._resizable)

    def check_fit(self, shared: Weights) -> None:
        for name in sorted(self.shared.keys() | shared.keys()):
            old, new = (tuple(side[name].shape) if name in side else "absent" for side in (shared, self.weights))
            if old != new and not (self.is_resizable(name) and old[1:] == new[1:]):
                raise InputError(
                    f"--init-from: the shared weight {name} is {old} in that run and {new} in this one. "
                    "Use the same model settings."
                )


def _identity(session: Session, *, other_task: bool) -> str:
    """What the name of a session's starting weights begins with. Another task's network has a window of its own."""
    fields = [session.digest, session.unit_ids or None, session.window, sorted(session.columns.items())]
    return repr(fields[:2])[:-1] if other_task else repr(fields)


def _same_recording(old: Session, new: Session, *, other_task: bool) -> bool:
    """A session's parts carry over only to the same recording, read with the same units, bins and window."""
    same_data = old.digest in (new.digest, *new.same_as) and (other_task or old.window == new.window)
    return same_data and (old.unit_ids, old.bin_size) == (new.unit_ids, new.bin_size)


def starting_weights(old_task: Task, old_model: nn.Module, task: Task, model: nn.Module, *, other_task: bool) -> bytes:
    """What a new `model` takes from a trained one."""
    trained, new = _Network(old_task, old_model), _Network(task, model, other_task=other_task)
    new.check_fit(trained.shared)
    parts = {
        _identity(session, other_task=other_task): [part.state_dict() for part in trained.parts[old.index]]
        for session in task.sessions
        for old in old_task.sessions
        if _same_recording(old, session, other_task=other_task) and trained.shapes(old) == new.shapes(session)
    }
    return checkpoint.dumps({"shared": trained.shared, "sessions": parts, "other_task": other_task})


def start_from_weights(weights: bytes, task: Task, model: nn.Module) -> None:
    stored = checkpoint.loads(weights)
    other_task = bool(stored.get("other_task"))
    network = _Network(task, model, other_task=other_task)
    network.check_fit(stored["shared"])
    for name, tensor in stored["shared"].items():
        rows = slice(min(len(tensor), len(network.weights[name]))) if network.is_resizable(name) else ...
        network.weights[name][rows] = tensor[rows]
    for session, parts in zip(task.sessions, network.parts, strict=True):
        identity = _identity(session, other_task=other_task)
        known: list[Weights] = next(
            (states for name, states in stored["sessions"].items() if name.startswith(identity)), []
        )
        for part, state in zip(parts, known, strict=False):
            part.load_state_dict(state)
