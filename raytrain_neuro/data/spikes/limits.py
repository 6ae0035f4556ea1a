"""The largest session that is read. Each limit is far above real use, and is checked before memory is spent."""

from raytrain_neuro.messages import InputError

MAX_SECONDS = 30 * 86_400
MAX_TIME = 1e10  # Seconds since 1970 fit.
MAX_UNITS = 100_000
MAX_INTERVALS = 5_000_000
MAX_BINS = 10**9
MAX_COUNTS = 10**11
MAX_COUNT = 2**32 - 1
# Of a signal, and of one whose `values` are asked for all at once.
MAX_SIGNAL_VALUES, MAX_LOADED_VALUES = 2 * 10**10, 5 * 10**8


def check_units(units: int) -> None:
    if units == 0:
        raise InputError("has no units. Give spike-sorted data, or leave it out of --data.")
    if units > MAX_UNITS:
        raise InputError(
            f"has {units:,} units, and the limit is {MAX_UNITS:,}. Check that units and times aren't swapped."
        )


def check_size(bins: float, units: int) -> None:
    if bins > MAX_BINS or bins * units > MAX_COUNTS:
        raise InputError(
            f"would be {bins:,.0f} bins of {units:,} units, and the limits are {MAX_BINS:,} bins and {MAX_COUNTS:,} "
            "counts. Raise data.bin_size. A part of it can be picked with data.intervals."
        )


def check_intervals(name: str, rows: int) -> None:
    if rows > MAX_INTERVALS:
        raise InputError(f"{name} has over {MAX_INTERVALS:,} rows, which is the limit for trials and other intervals.")
