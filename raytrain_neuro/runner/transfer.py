"""Starts a model from another run's weights: the shared ones, and those of any session that both have."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.runner.lineage import inherited_leak
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.modules import Weights, shared_modules
from raytrain_neuro.training.task import Task

__all__ = ["inherited_leak", "shared_weights", "start_from_weights", "starting_weights", "transfer_notes"]


def shared_weights(task: Task, model: nn.Module) -> Weights:
    shared = set(shared_modules(task, model))
    names = {name for name, module in model.named_modules() if module in shared}
    return {key: tensor for key, tensor in model.state_dict().items() if key.rpartition(".")[0] in names}


def _identity(session: Session) -> str:
    """Under which a session's starting weights are stored."""
    return repr([session.digest, session.info.get("unit_ids"), session.window, sorted(session.columns.items())])


def _same_recording(old: Session, new: Session) -> bool:
    """A session's parts carry over only to the same recording, read with the same units, bins and window."""
    same_data = old.digest in (new.digest, *new.same_as) and old.window == new.window
    return same_data and all(old.info.get(key) == new.info.get(key) for key in ("unit_ids", "bin_size"))


def _parts(task: Task, model: nn.Module, session: Session) -> list[Weights]:
    return [module.state_dict() for module in task.session_modules(model, session)]


def _shapes(parts: list[Weights]) -> list[dict[str, Any]]:
    return [{name: tensor.shape for name, tensor in part.items()} for part in parts]


def starting_weights(old_task: Task, old_model: nn.Module, task: Task, model: nn.Module, *, other_task: bool) -> bytes:
    """What a new `model` takes from a trained one."""
    task, model = task.pretrained_part(model) if other_task else (task, model)
    parts = {}
    for session in task.sessions:
        for old in (old for old in old_task.sessions if _same_recording(old, session)):
            if _shapes(known := _parts(old_task, old_model, old)) == _shapes(_parts(task, model, session)):
                parts[_identity(session)] = known
    stored = {"shared": shared_weights(old_task, old_model), "sessions": parts, "other_task": other_task}
    _check_fit(stored, task, model)
    return checkpoint.dumps(stored)


def transfer_notes(pretrained_run: Run, task: Task) -> list[str]:
    """Where the weights came from, and a warning of other bins."""
    space, name = pretrained_run.stored_space.name, pretrained_run.files.path.name
    notes = [f"Fine-tuned: the weights start from those of the {space} run {name}."]
    sides = (pretrained_run.record.sessions, task.sessions)
    old, new = ({f"{one.info['bin_size']:g}" for one in side if "bin_size" in one.info} for side in sides)
    if new - old:
        notes.append(
            f"The bins are {', '.join(sorted(new - old))} s long, but the starting weights were trained on bins of "
            f"{', '.join(sorted(old))} s, so they may help less. data.bin_size can match them."
        )
    return notes


def _resizable(task: Task, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in task.resizable)


def _check_fit(stored: dict[str, Any], task: Task, model: nn.Module) -> None:
    wanted = shared_weights(task, model)
    for name in sorted(wanted.keys() | stored["shared"].keys()):
        old, new = (tuple(side[name].shape) if name in side else "absent" for side in (stored["shared"], wanted))
        if old != new and not (_resizable(task, name) and old[1:] == new[1:]):
            raise InputError(
                f"--init-from: the shared weight {name} is {old} in that run and {new} in this one. "
                "Use the same model settings."
            )


def start_from_weights(weights: bytes, task: Task, model: nn.Module) -> None:
    stored = checkpoint.loads(weights)
    task, model = task.pretrained_part(model) if stored.get("other_task") else (task, model)
    _check_fit(stored, task, model)
    for name, tensor in shared_weights(task, model).items():
        rows = slice(min(len(tensor), len(stored["shared"][name]))) if _resizable(task, name) else ...
        tensor[rows] = stored["shared"][name][rows]
    for session in task.sessions:
        known = stored["sessions"].get(_identity(session), [])
        for module, state in zip(task.session_modules(model, session), known, strict=False):
            module.load_state_dict(state)
