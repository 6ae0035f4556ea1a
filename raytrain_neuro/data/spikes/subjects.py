"""Which animal or person a session is from."""

import re
from fnmatch import fnmatchcase

from raytrain_neuro.data.files.spelling import folded
from raytrain_neuro.data.spikes.config import Subjects
from raytrain_neuro.data.spikes.selection import NO_REGION
from raytrain_neuro.messages import InputError

PLACEHOLDERS = {*NO_REGION, "-", "?", "anonymous", "not specified", "not available", "subject", "subject_id", "todo"}


def named_by(setting: Subjects, session: str) -> list[str]:
    if isinstance(setting, str):
        found = re.search(setting, session)
        return [name] if found and (name := found[min(1, len(found.groups()))]) else []
    return [name for name, ids in setting.items() if any(session == one or fnmatchcase(session, one) for one in ids)]


def subject_of(session: str, stated: str, setting: Subjects | None) -> str:
    """The setting outranks the file. A session that it misses mustn't pass for an animal of its own."""
    stated = "" if folded(stated) in PLACEHOLDERS else stated
    named = named_by(setting, session) if setting else []
    if len(named) > 1:
        raise InputError(f"data.subjects gives session {session} to both {named[0]} and {named[1]}. Narrow a pattern.")
    if setting and not (named or stated):
        raise InputError(f"data.subjects names no subject for session {session}, and nor does its file. Add one.")
    return named[0] if named else stated
