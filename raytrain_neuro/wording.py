"""Numbers and users' text, as they appear in messages."""

from collections.abc import Sequence


def count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def size(amount: float) -> str:
    unit, scale = ("GB", 1e9) if amount >= 1e9 else ("MB", 1e6) if amount >= 1e6 else ("kB", 1e3)
    return f"{amount / scale:,.{1 if amount < 10 * scale else 0}f} {unit}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def printable(text: object) -> str:
    """Text from a user's files, with control characters spelt out so that a terminal doesn't obey them."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


def brief(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(value)


def listed(items: Sequence[str], most: int, separator: str = ", ") -> str:
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])
