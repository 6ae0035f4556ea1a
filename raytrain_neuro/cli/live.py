"""Live progress in a terminal."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from raytrain_neuro.results.progress import PlainProgress, Progress, outcome
from raytrain_neuro.results.records import TrialRecord, ranked
from raytrain_neuro.training.objective import Objective
from raytrain_neuro.wording import brief, count, printable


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
        self._records: dict[int, TrialRecord] = {}
        self._started = time.monotonic()
        self._live: Live | None = None

    def notice(self, text: str) -> None:
        self._console.print(Text(printable(text)), soft_wrap=True)

    def begin(self, objective: Objective, trials: int | None, earlier: list[TrialRecord]) -> None:
        self._objective, self._trials = objective, trials
        self._records = {record.number: record for record in earlier if record.finished}
        self._live = Live(
            console=self._console,
            get_renderable=self._table,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def trial(self, record: TrialRecord) -> None:
        self._records = self._records | {record.number: record}  # A new dict: another thread is drawing the old one.
        if record.status != "running":
            self.notice(outcome(record, self._objective.name))

    def end(self) -> None:
        if self._live:
            self._live.stop()

    def _table(self) -> Table:
        records = list(self._records.values())
        done, best = sum(record.finished for record in records), ranked(records, self._objective)
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        status = (
            f"best {self._objective.name} {brief(best[0].objective)} (trial {best[0].number})"
            if best
            else "starting the workers"
        )
        table = Table.grid(padding=(0, 2))
        table.add_row(
            f"{done}/{self._trials} trials" if self._trials else count(done, "trial"),
            ProgressBar(self._trials, done, width=24),
            f"{minutes}:{seconds:02}",
            Text(status, "bold"),
        )
        for record in records:
            if record.status == "running":
                bar = ProgressBar(1, record.progress, width=24)
                table.add_row(f"trial {record.number}", bar, f"epoch {record.epochs}", brief(record.objective))
        return table
