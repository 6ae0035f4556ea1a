"""Starts a model from another run's weights: the shared ones, and those of any session that both have."""

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from raytrain_neuro.data.session import Session
from raytrain_neuro.errors import InputError
from raytrain_neuro.results.run import Run
from raytrain_neuro.spaces.keys import dotted
from raytrain_neuro.training import checkpoint
from raytrain_neuro.training.modules import Weights, shared_modules
from raytrain_neuro.training.task import Task
from raytrain_neuro.wording import listed

# With a session's id, these decide which of its samples are held out.
SPLIT_KEYS = [
    *("val_fraction", "test_fraction", "split_seed", "window", "bin_size", "intervals", "trial_filter", "epochs"),
    *("time_range", "align_to", "align_window", "use_file_splits", "gap", "folds", "fold", "targets"),
]


def shared_weights(task: Task, model: nn.Module) -> Weights:
    shared = set(shared_modules(task, model))
    names = {name for name, module in model.named_modules() if module in shared}
    return {key: tensor for key, tensor in model.state_dict().items() if key.rpartition(".")[0] in names}


def _identity(session: Session) -> str:
    """Under which a session's starting weights are stored."""
    return repr([session.digest, session.info.get("unit_ids"), session.window, sorted(session.columns.items())])


def _recording(session: Session) -> str:
    """A session's parts carry over only to the same recording, read with the same units, bins and window."""
    return repr([session.digest, session.info.get("unit_ids"), session.info.get("bin_size"), session.window])


def _parts(task: Task, model: nn.Module, session: Session) -> list[Weights]:
    return [module.state_dict() for module in task.session_modules(model, session)]


def _shapes(parts: list[Weights]) -> list[dict[str, Any]]:
    return [{name: tensor.shape for name, tensor in part.items()} for part in parts]


def starting_weights(old_task: Task, old_model: nn.Module, task: Task, model: nn.Module, *, other_task: bool) -> bytes:
    """What a new `model` takes from a trained one."""
    task, model = task.pretrained_part(model) if other_task else (task, model)
    known = {_recording(session): _parts(old_task, old_model, session) for session in old_task.sessions}
    parts = {
        _identity(session): old
        for session in task.sessions
        if (old := known.get(_recording(session))) and _shapes(old) == _shapes(_parts(task, model, session))
    }
    stored = {"shared": shared_weights(old_task, old_model), "sessions": parts, "other_task": other_task}
    _check_fit(stored, task, model)
    return checkpoint.dumps(stored)


def transfer_notes(donor: Run, task: Task) -> list[str]:
    """Where the weights came from, and warnings of other bins and of what the donor may have trained on."""
    notes = [f"Fine-tuned: the weights start from those of the {donor.stored_space.name} run {donor.files.path.name}."]
    sides = (donor.record.sessions, task.sessions)
    old, new = ({f"{one.info['bin_size']:g}" for one in side if "bin_size" in one.info} for side in sides)
    if new - old:
        notes.append(
            f"The bins are {', '.join(sorted(new - old))} s long, but the starting weights were trained on bins of "
            f"{', '.join(sorted(old))} s, so they may help less. data.bin_size can match them."
        )
    settings, before = dotted(task.config), dotted(donor.space.config())
    same_split = all(before.get(f"data.{key}") == settings.get(f"data.{key}") for key in SPLIT_KEYS)
    rows = {session.id: session.rows for session in donor.record.sessions}
    known = {(session.id, session.digest) for session in donor.record.sessions}
    digests = {digest for _, digest in known}
    alike = [s.id for s in task.sessions if same_split and (s.id, s.digest) in known and s.rows == rows[s.id]]
    if leaking := [session.id for session in task.sessions if session.digest in digests and session.id not in alike]:
        notes.append(
            f"The starting weights were trained on {listed(leaking, 3)} with another split, so the validation and "
            "test scores of those sessions may be too high."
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
