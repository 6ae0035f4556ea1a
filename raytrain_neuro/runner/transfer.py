"""Starts a model from another run's weights: the shared ones, and those of any session that both have."""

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
    *("time_range", "align_to", "align_window", "use_file_splits"),
]


def shared_weights(task: Task, model: nn.Module) -> Weights:
    shared = set(shared_modules(task, model))
    names = {name for name, module in model.named_modules() if module in shared}
    return {key: tensor for key, tensor in model.state_dict().items() if key.rpartition(".")[0] in names}


def _identity(session: Session) -> str:
    """A session's parts carry over only to the same recording, read with the same units and window."""
    return repr([session.digest, session.info.get("unit_ids"), session.window, sorted(session.columns.items())])


def transferable(run: Run) -> dict[str, Any]:
    """What a new run keeps of this run's winner."""
    task, model = run.trained(run.winner())
    parts = {
        _identity(session): [module.state_dict() for module in task.session_modules(model, session)]
        for session in task.sessions
    }
    return {"shared": shared_weights(task, model), "sessions": parts}


def leak_notes(donor: Run, task: Task) -> list[str]:
    """A warning, if the donor may have trained on what this run holds out."""
    settings, before = dotted(task.config), dotted(donor.space.config())
    same_split = all(before.get(f"data.{key}") == settings.get(f"data.{key}") for key in SPLIT_KEYS)
    rows = {session.id: session.rows for session in donor.record.sessions}
    known = {(session.id, session.digest) for session in donor.record.sessions}
    digests = {digest for _, digest in known}
    alike = [s.id for s in task.sessions if same_split and (s.id, s.digest) in known and s.rows == rows[s.id]]
    leaking = [session.id for session in task.sessions if session.digest in digests and session.id not in alike]
    note = (
        f"The starting weights were trained on {listed(leaking, 3)} with another split, so the validation and test "
        "scores of those sessions may be too high."
    )
    return [note] if leaking else []


def check_fit(stored: dict[str, Any], task: Task, model: nn.Module) -> None:
    wanted = shared_weights(task, model)
    for name in sorted(wanted.keys() | stored["shared"].keys()):
        old, new = (tuple(side[name].shape) if name in side else "absent" for side in (stored["shared"], wanted))
        if old != new and not (name in task.resizable and old[1:] == new[1:]):
            raise InputError(
                f"--init-from: the shared weight {name} is {old} in that run and {new} in this one. "
                "Use the same model settings."
            )


def start_from_weights(weights: bytes, task: Task, model: nn.Module) -> None:
    stored = checkpoint.loads(weights)
    check_fit(stored, task, model)
    for name, tensor in shared_weights(task, model).items():
        rows = slice(min(len(tensor), len(stored["shared"][name]))) if name in task.resizable else ...
        tensor[rows] = stored["shared"][name][rows]
    for session in task.sessions:
        known = stored["sessions"].get(_identity(session), [])
        for module, state in zip(task.session_modules(model, session), known, strict=False):
            module.load_state_dict(state)
