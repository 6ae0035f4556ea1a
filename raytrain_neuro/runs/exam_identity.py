"""What a model was scored on, as JSON, and why two such exams differ."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from raytrain_neuro.config.space import Space
from raytrain_neuro.data.session import Session
from raytrain_neuro.training.config import Objective

ExamIdentity = Mapping[str, Any]
# The sessions are compared by their content instead, and the batch size changes no score.
IGNORED_KEYS = ("data.sessions", "data.skip_bad_files", "exam.batch_size")
# A decoder that may see later bins has an easier exam, and other baselines.
CAUSAL_KEY = "model.causal"
SESSION_PARTS = {"content": "other content", "targets": "other targets", "subject": "another subject"}
SESSION_PARTS |= {"splits": "other splits", "rows": "other splits"}


def decides_exam(key: str) -> bool:
    return key.startswith(("data.", "exam.")) or key == CAUSAL_KEY


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _session(session: Session) -> dict[str, str]:
    """A part that the session's release didn't store is left out."""
    spikes, spans = session.spikes, session.intervals
    parts = {
        "content": session.digest,
        "targets": spikes.targets_digest and _digest([spikes.targets_digest, session.extra_digest]),
        "subject": session.subject,
        "splits": spans and _digest({split: [f"{a:.6f} {b:.6f}" for a, b in one] for split, one in spans.items()}),
    }
    return {name: str(value) for name, value in parts.items() if value}


def exam_identity(space: Space, objective: Objective, sessions: Sequence[Session]) -> dict[str, Any]:
    keys = [key for key in space.values if decides_exam(key) and key not in (*IGNORED_KEYS, *space.searched)]
    return {
        "task": space.task,
        "objective": objective.name,
        "settings": {key: space.values[key] for key in keys},
        "sessions": {session.id: _session(session) for session in sessions},
    }


def differences(first: ExamIdentity, second: ExamIdentity) -> list[str]:
    """Why scores on the two don't measure the same thing. Empty if they do."""
    if first["task"] != second["task"]:
        return [f"the task is {first['task']} and {second['task']}"]
    one, other = ({"the objective": exam["objective"]} | exam["settings"] for exam in (first, second))
    # Runs of two releases needn't have the same keys.
    keys = [key for key in one if key in other and one[key] != other[key]]
    found = [f"{key} is {json.dumps(one[key])} and {json.dumps(other[key])}" for key in keys]
    one, other = first["sessions"], second["sessions"]
    for name in (name for name in one if name in other):
        parts = [part for part, value in one[name].items() if other[name].get(part, value) != value]
        # Other settings already explain other splits or targets.
        if parts and (not keys or parts[0] == "content"):
            found.append(f"session {name} has {SESSION_PARTS[parts[0]]}")
    return found + [f"only one has session {name}" for name in sorted(one.keys() ^ other.keys())]
