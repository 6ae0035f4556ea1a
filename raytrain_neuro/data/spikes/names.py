"""What the name of a column or a variable states."""

import re
from collections.abc import Iterable, Sequence

from raytrain_neuro.data.files.spelling import plain_name
from raytrain_neuro.data.spikes.declaration import TimeUnit

TICKS: dict[str, float] = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "h": 1 / 3600}
_COUNTED = r"s?(_?(id|idx|index|ind|number|num|no|count(er)?))?"
TIME_UNITS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis(ec(ond)?s?)?",
    "us": "[uμ]s|[uμ]secs?|micros(ec(ond)?s?)?",
    "ns": "ns|nsecs?|nanos(ec(ond)?s?)?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "samples": f"sample{_COUNTED}",
    "frames": f"frame{_COUNTED}",
}
_UNIT = "|".join(f"(?P<{unit}>{pattern})" for unit, pattern in TIME_UNITS.items())
TIME = r"times?|time_?stamps?|ts?"
LENGTH_UNITS = r"[cmuμ]?m|(centi|milli|micro)?met(er|re)s?|px|pix(els?)?|inch(es)?"
ANGLE_UNITS = r"rad(ians?)?|deg(rees?)?"
# What an animal does, which is neither trials nor spikes.
BEHAVIOUR = re.compile(r"(?<!c)lick|reward|saccade|blink|ripple|spindle|bout|poke|press|whisk", re.IGNORECASE)
EVENTS = re.compile(f"{BEHAVIOUR.pattern}|ttl|pulse|event|stim|cue|frame|pos|speed", re.IGNORECASE)
LIKELIHOOD = re.compile(r"(^|_)(likelihood|confidence|conf|score|prob(ability)?)$")
_SPIKE_TIME = rf"(spikes?_?)?({TIME})"
_NUMBERED = r"s?(_?(ids?|index|idx|number|num|no|name))?"
# For each of a spike table's columns, patterns from the most to the least telling.
ROLES = {
    "time": [
        rf"{_SPIKE_TIME}(_?(in_)?({'|'.join(TIME_UNITS.values())}))?",
        r"(spikes?_)?(samples?(_index|_number)?|frames?|seconds|ms)",
        r"bin_(start|cent(er|re)|time)(_s)?",
    ],
    "unit": [rf"(spikes?_)?{name}{_NUMBERED}" for name in ("unit", "cluster", "neuron", "cell")]
    + ["senders?|node_ids?"],
    "session": [f"session{_NUMBERED}", f"recording{_NUMBERED}|eid"],
    "subject": [f"(subject|animal|mouse|rat|monkey){_NUMBERED}"],
    "trial": [f"trial{_NUMBERED}"],
    "site": [f"{name}{_NUMBERED}" for name in ("probe", "tetrode", "shank", "electrode", "(channel|chan|ch)")],
    "quality": ["quality|unit_quality|ks_?label"],
    "sort": ["sort(ed)?(_?(code|id|class|number))?|unit_?code|classification|class"],
    "count": [r"(spikes?_?)?counts?|(n|num|no|number)_?(of_)?spikes|spikes|n"],
}


def matches(columns: Sequence[str], role: str) -> list[int]:
    plain = [plain_name(name) for name in columns]
    for pattern in ROLES[role]:
        if found := [number for number, name in enumerate(plain) if re.fullmatch(pattern, name)]:
            return found
    return []


def _parts(name: str) -> tuple[str, str | None]:
    """
    >>> _parts("Video time (in ms)"), _parts("frame_idx"), _parts("h")
    (('video_time', 'ms'), ('', 'frames'), ('h', None))
    """
    plain = plain_name(name.rpartition("/")[2])
    found = re.search(rf"(^(?=...|ms)|_(in_)?|(?<=time)(?!s$))({_UNIT})$", plain)
    if not found or plain == "min":
        return plain, None
    return plain[: found.start()], next(unit for unit in TIME_UNITS if found[unit])


def time_unit(name: str) -> str | None:
    """The unit that a name ends in, which may also be "frames"."""
    return _parts(name)[1]


def spike_time_unit(name: str) -> TimeUnit | None:
    """A sorter's frames are its samples."""
    return "samples" if time_unit(name) == "frames" else time_unit(name)  # type: ignore[return-value]


def is_clock(name: str) -> bool:
    """Whether it names times, as `t`, `video_time_s`, `elapsed (ms)` and `frame` do."""
    stem, unit = _parts(name)
    return bool(
        re.search(rf"(^|_)({TIME}|clock|elapsed)$|.times?(tamps?)?$|^(t|time(stamps?)?)_(?!since|to_|in_|from_)", stem)
        or (unit and (not stem or unit in ("samples", "frames")))
    )


def clock_owner(name: str) -> str:
    """
    >>> clock_owner("pos_times_ms"), clock_owner("pos/t"), clock_owner("time"), clock_owner("t_pos")
    ('pos', 'pos', '', 'pos')
    """
    stem = re.sub(rf"(^|_)({TIME})$|times?(tamps?)?$|^({TIME})_", "", _parts(name)[0])
    return plain_name(f"{name.rpartition('/')[0]}_{stem}")


def edge(name: str) -> str | None:
    """Which edge of an interval it names. A stimulus has an onset and an offset too.

    >>> edge("tStart"), edge("trial_offset_ms"), edge("Onset times"), edge("stim_start")
    ('start', 'end', 'onset', None)
    """
    stem = re.sub(r"^(t|time)_(on|off)$", r"\2set", _parts(name)[0])  # Without that, `on` is rather a flag.
    stem = re.sub(r"^(time_?|t_|t(?=st|end|beg))|(_?times?|_time_?stamps?|_ts?)$", "", stem)
    for which, words, of_a_trial in (
        ("start", "starts?|begin|intervals_0|t0", "|onsets?|on"),
        ("end", "ends?|stops?|finish|intervals_1|t1", "|offsets?|off"),
        ("duration", "durations?|dur", "|length"),
        ("onset", "onsets?", ""),
        ("offset", "offsets?", ""),
    ):
        if re.fullmatch(f"{words}|trials?_?({words}{of_a_trial})|({words})_?trial", stem):
            return which
    return None


def starts(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if edge(column) in ("start", "onset")]


def coordinate(name: str) -> tuple[str, str] | None:
    """
    >>> coordinate("nose.y"), coordinate("X (cm)"), coordinate("max")
    (('nose', 'y'), ('cm', 'x'), None)
    """
    words = plain_name(name).split("_")
    axes = [word for word in words if word in ("x", "y", "z")]
    return ("_".join(word for word in words if word != axes[0]), axes[0]) if len(axes) == 1 else None


def points(columns: Sequence[str]) -> dict[str, list[str]]:
    """Each point's x, y and z columns, by what their names share."""
    found: dict[str, dict[str, str]] = {}
    for column in columns:
        if point := coordinate(column):
            found.setdefault(point[0], {})[point[1]] = column
    return {stem: [axes[axis] for axis in sorted(axes)] for stem, axes in found.items() if len(axes) > 1}


def in_axis_order(columns: Sequence[str]) -> list[str]:
    """
    >>> in_axis_order(["y", "speed", "x"])
    ['x', 'speed', 'y']
    """
    found = list(columns)
    for group in points(columns).values():
        for place, column in zip(sorted(map(columns.index, group)), group, strict=True):
            found[place] = column
    return found


def value_unit(name: str) -> str:
    """The length or angle that a name ends in, or ""."""
    return found[1] if (found := re.search(rf"_({LENGTH_UNITS}|{ANGLE_UNITS})$", plain_name(name))) else ""


def likelihood_of(column: str, columns: Sequence[str]) -> str | None:
    """The column that says how sure a tracker was of this one.

    >>> likelihood_of("nose_x", ["tail_likelihood", "nose_likelihood"]), likelihood_of("size", ["confidence"])
    ('nose_likelihood', 'confidence')
    """
    point = coordinate(column)
    found = {LIKELIHOOD.sub("", plain): one for one in columns if LIKELIHOOD.search(plain := plain_name(one))}
    return None if column in found.values() else found.get(point[0] if point else "") or found.get("")


def usual_cutoff(likelihood: str | None) -> float:
    """DeepLabCut and Pupil Labs take a point for lost below this. A score, such as SLEAP's, has no such rule."""
    return 0.6 if re.search("(likelihood|confidence)$", plain_name(likelihood or "")) else 0
