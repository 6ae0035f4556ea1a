"""Live progress in a terminal."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain_neuro.data.storage import with_urls
from raytrain_neuro.messages import brief, duration, printable
from raytrain_neuro.search.progress import PlainProgress, Progress, SearchStatus


def make_console() -> Console:
    """Bound to today's stdout, which is later redirected for Ray's sake. Users' text is never markup."""
    piped = not sys.stdout.isatty()
    return Console(
        file=sys.stdout,
        markup=False,
        highlight=False,
        emoji=False,
        width=10_000 if piped else None,
        force_terminal=not piped,
    )


def terminal_progress(console: Console) -> Progress:
    return LiveProgress(console) if console.is_terminal and not console.is_dumb_terminal else PlainProgress()


class LiveProgress(Progress):
    """Ended trials scroll by, above a table of the running ones."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._started = time.monotonic()
        self._live: Live | None = None

    def notice(self, text: str) -> None:
        self._console.print(Text(printable(with_urls(text))), soft_wrap=True)

    def begin(self, status: SearchStatus) -> None:
        super().begin(status)
        self._live = Live(
            console=self._console,
            get_renderable=lambda: self._table(status),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def remind(self, seconds: float) -> None:
        if not self.status:
            super().remind(seconds)

    def end(self) -> None:
        super().end()
        if self._live:
            self._live.stop()

    def _table(self, status: SearchStatus) -> Table:
        best = status.best
        score = f"best {status.objective.name} {brief(best.objective)} (trial {best.number})" if best else ""
        table = Table.grid(padding=(0, 2))
        table.add_row(
            status.trials(),
            ProgressBar(status.total, status.done, width=16),
            f"{duration(time.monotonic() - self._started)}, {status.time_left()}",
            Text(score or ("" if status.running else "waiting for workers"), "bold"),
        )
        for number, record in sorted(status.running.items()):
            bar = ProgressBar(1, record.progress, width=16)
            table.add_row(f"trial {number}", bar, status.epochs(record), brief(record.objective))
        return table
