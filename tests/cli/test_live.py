import io
import time

from rich.console import Console

from raytrain_neuro.cli.terminal import LiveProgress
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.search.progress import SearchStatus
from raytrain_neuro.training.config import TRAINING_LOSS


def test_a_terminal_shows_running_trials_and_a_cause_stays_text():
    screen = io.StringIO()
    progress = LiveProgress(Console(file=screen, force_terminal=True, width=120))
    progress.begin(SearchStatus(TRAINING_LOSS, None, [], 40, time.monotonic() + 600))
    progress.trial(TrialRecord(number=1, params={}, epochs=7, objective=0.25))
    progress.trial(TrialRecord(number=0, params={}, status="failed", cause="[bold]\x1b[31m"))
    progress.end()
    for part in ("1 trial ", "epoch 7/40", "about 10:00 left", "0.25 (trial 1)", "([bold]\\x1b[31m)"):
        assert part in screen.getvalue()
