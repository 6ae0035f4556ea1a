"""What a signal's own samples show: a code for a missing value, an angle's period, mixed rows, and its rhythm."""

import math
import re

import numpy as np

from raytrain_neuro.data.spikes import names
from raytrain_neuro.data.spikes.config import asking

# Trackers and their exporters write these for a lost sample. 0 is as often a real value, so it is asked about.
CODES = {-1, -99, -999, -1000, -9999, -99999, -32768, 99, 255, 999, 1023, 4095, 9999, 32767, 65535, 99999}
LARGE_CODE = 1e6
# A column with no more different values than this may be labels, any of which may stand apart.
LABELS = 20
PERIODS = (2 * math.pi, 360.0)
PLACE_NAME = re.compile(r"pos|dist|track|corridor|loc|(^|_)[xyz]($|_)")
# The last word tells: `head_x` is a place, and `position_angle` an angle.
ANGLE_NAME = re.compile(rf"(ang|dir|head|hd|theta|phase|yaw|pitch|roll|azim|orient|rot)(?!.*({PLACE_NAME.pattern}))")
# For these, 0 is the value at rest.
RESTING_NAME = re.compile(r"speed|vel|acc|run|force|torque|lick|reward|stim|target|contrast|laser|time|since|count")
# Samples further apart than this many of the usual steps have a gap between them.
GAP_STEPS = 1.5
# A wait between packets of samples is at most this long. It may be the second, if they take almost none of the time.
PACKET_SECONDS = (0.25, 1.0)


def missing_codes(name: str, label: str, column: np.ndarray) -> list[float]:
    """A code is a column's highest or lowest value, and the column jumps to it and back."""
    column, found = column[np.isfinite(column)].astype(np.float64), list[float]()
    while len(found) < 3 and len(column) > LABELS and np.abs(np.diff(column)).max() > 0.1 * np.ptp(column):
        ends = sorted((column.min(), column.max()), key=abs, reverse=True)
        ends = [end for end in ends if end or not RESTING_NAME.search(label.lower())]
        if (code := next((float(end) for end in ends if _stands_apart(column, end)), None)) is None:
            break
        if not _is_usual(code):
            problem = (
                f"it jumps to exactly {code:g} and back in {np.mean(column == code):.1%} of its samples. That may be "
                "a code for a missing value, or a real one"
            )
            raise asking(name, problem, f"missing: {code:.17g}", "missing: []")
        column, found = column[column != code], [*found, code]
    return found


def _is_usual(code: float) -> bool:
    return code in CODES or abs(code) >= LARGE_CODE


def _stands_apart(column: np.ndarray, code: float) -> bool:
    rest = column[~(lost := column == code)]
    is_outlier = lost.sum() < 3 and not _is_usual(code)
    if (is_outlier and code) or len(np.unique(rest[:: len(rest) // 9999 + 1])) <= LABELS:
        return False
    steps, reach, change = np.abs(np.diff(column)), np.ptp(rest), np.diff(lost.astype(np.int8))
    usual = steps[~lost[1:] & ~lost[:-1] & (steps > 0)]
    least = max(5 * np.quantile(usual, 0.9), 0.1 * reach) if len(usual) else math.inf
    if _is_usual(code) and code < 0 <= rest.min():  # Nothing else is negative, so any jump to it will do.
        least = min(least, -code)
    jumps = [np.median(steps[change == sign]) > least for sign in (1, -1) if (change == sign).any()]
    apart = np.abs(rest - code).min() / reach
    # A track's end is left smoothly, and a sensor's ceiling is reached smoothly.
    if all(jumps) and (len(jumps) == 2 or (apart > 0.05 and not is_outlier)):
        return True
    return bool(_is_usual(code) and apart > (max(0.05, 20 / len(rest)) if lost.sum() > 2 else 1))


def period(name: str, label: str, unit: str, column: np.ndarray) -> float | None:
    """An angle stays within one turn, and jumps by a turn where it wraps. `label` is the column's own name."""
    if len(column) < 2 or not (np.abs(steps := np.diff(column)) > 0.8 * PERIODS[0]).any():
        return None
    unit, label = unit.lower() or names.value_unit(label), names.plain_name(label)
    for turn in PERIODS:
        wraps, within = np.abs(steps) > 0.8 * turn, np.ptp(column) <= turn * 1.001
        if not (within and wraps.any() and -0.501 * turn < column.min() < 0.1 * turn):
            continue
        if np.median(np.abs(steps)) >= turn / 8:
            continue
        if re.fullmatch(names.ANGLE_UNITS, unit):
            return turn
        # A virtual track jumps too, but only back to its start, and seldom by just a turn.
        seamless = np.median(turn - np.abs(steps[wraps])) <= 3 * np.quantile(np.abs(steps[~wraps]), 0.99)
        seamless &= np.median(np.abs(steps[steps != 0])) < turn / 8  # A count leaps from 0 and back.
        both_ways = len(set(np.sign(steps[wraps]))) == 2
        if seamless and both_ways:
            return turn
        if re.fullmatch(names.LENGTH_UNITS, unit):
            return None
        if ANGLE_NAME.search(label):
            return turn
        if seamless and PLACE_NAME.search(label):
            problem = f"it starts again after {turn:.4g}, as an angle does, or a track of that length"
            raise asking(name, problem, f"period: {turn:.7g}", "period: 0")
        return turn if seamless else None
    return None


def check_one_thing(name: str, times: np.ndarray, values: np.ndarray) -> None:
    """The rows of two animals or eyes mustn't be averaged. Mixed rows are nearer to the row after next."""
    times, values = times[:10_000], values[:10_000, :16].astype(np.float64)
    repeated = np.diff(times) == 0
    for column in np.where(np.isfinite(values), values, np.nan).T:
        if len(np.unique(column)) <= LABELS or np.isfinite(column).mean() < 0.9:
            continue
        changes = [np.abs(column[lag:] - column[:-lag]) for lag in range(1, 9)]
        near, *later = map(np.nanmedian, changes)
        differ = repeated.mean() > 0.3 and np.nanmedian(changes[0][repeated]) > 5 * np.nanmedian(later)
        reach = np.nanmax(column) - np.nanmin(column)
        if differ or (near > 8 * min(later) and near > 0.02 * reach):
            same = "has several values for the same time" if repeated.mean() > 0.3 else "alternates from row to row"
            raise asking(name, f"it {same}, as the rows of several animals or eyes do", "by: COLUMN", "by: []")
        if repeated.mean() > 0.7 and np.diff(times)[~repeated].min(initial=math.inf) > 0.5 and near:
            raise asking(name, "many rows share each timestamp, which is too coarse", "times: NAME", "by: []")


def longest_step(steps: np.ndarray) -> float:
    """The longest wait that is no gap. Samples that come unevenly or in packets have waits as their rhythm."""
    if not len(steps := steps[steps > 0]):
        return 0.0
    usual = float(np.median(steps))
    brief, long = (max(one, usual) for one in PACKET_SECONDS)
    in_packets = steps[steps <= brief].sum() < 0.1 * steps[steps <= long].sum()
    steps = steps[steps <= (long if in_packets else brief)]
    return GAP_STEPS * max(usual, float(np.quantile(steps, 0.9, weights=steps, method="inverted_cdf")))
