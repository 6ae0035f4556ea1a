"""What the name of a column or a variable states, and which of a file's names a setting means."""

import re
from collections.abc import Collection, Iterable, Sequence

from raytrain_neuro.data.files.text import plain_name
from raytrain_neuro.data.session import Split
from raytrain_neuro.data.spikes.config import TimeUnit
from raytrain_neuro.messages import InputError, suggest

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


def likelihoods(columns: Collection[str]) -> dict[str, str]:
    """For each tracked column, the one that says how sure the tracker was of it.

    >>> likelihoods(["nose_x", "tail_likelihood", "nose_likelihood"]), likelihoods(["size", "confidence"])
    ({'nose_x': 'nose_likelihood'}, {'size': 'confidence'})
    """
    by_point = {LIKELIHOOD.sub("", plain): one for one in columns if LIKELIHOOD.search(plain := plain_name(one))}
    points = {column: (coordinate(column) or [""])[0] for column in {*columns} - {*by_point.values()}}
    return {column: own for column, point in points.items() if (own := by_point.get(point) or by_point.get(""))}


def usual_cutoff(likelihood: str) -> float:
    """DeepLabCut and Pupil Labs take a point for lost below this. A score, such as SLEAP's, has no such rule."""
    return 0.6 if re.search("(likelihood|confidence)$", plain_name(likelihood)) else 0


REGION_COLUMNS = (
    *("region_cosmos", "region", "regions", "brain_region", "brain_area", "area", "location", "brain_location"),
    *("ecephys_structure_acronym", "structure_acronym", "acronym", "structure", "region_beryl", "region_allen"),
)
NO_REGION = {"", "none", "nan", "na", "n/a", "null", "unknown", "unspecified", "undefined"}
QUALITY_COLUMNS = ("quality", "cluster_quality", "unit_quality", "cluster_group", "KSLabel", "ks2_label")
SPLIT_NAMES: dict[str, Split] = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
TRIAL_TABLES = ("task_aligned_intervals/domain", "trials")


def first_of(present: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is present, as the file spells it. Case and punctuation don't matter."""
    names = list(present)
    spellings = {letters(name): name for name in reversed(names)}
    for name in wanted:
        if name in names or letters(name) in spellings:
            return name if name in names else spellings[letters(name)]
    return None


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def named_column(columns: Collection[str], wanted: str, key: str) -> str:
    """The one that the setting `key` names."""
    if found := first_of(columns, [wanted]):
        return found
    raise InputError(f"has no column {wanted!r} for {key}. {suggest(wanted, set(columns))}")


def region_column(columns: Collection[str], wanted: str | None) -> str | None:
    if wanted and len(columns):
        return named_column(columns, wanted, "data.region_column")
    return first_of(columns, REGION_COLUMNS)


def one_of(candidates: Collection[str], wanted: str | None, kind: str) -> str:
    """The part of a file that holds its spikes. `kind` is what the parts are, in the plural."""
    found = first_of(candidates, [wanted] if wanted else [])
    if not found and (len(candidates) > 1 or (wanted and any(candidates))):
        problem = f"has no {wanted!r} among its {kind}" if wanted else f"has several {kind} that could be the spikes"
        raise InputError(f"{problem}. Set data.spikes to one of: {', '.join(sorted(candidates)[:20])}.")
    return found or next(iter(candidates))
