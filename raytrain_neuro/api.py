"""What the command line and notebooks call. Heavy imports wait until a call, so that a time budget counts them."""

from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from raytrain_neuro.cluster.compute import Compute, ComputeOptions, check_count
from raytrain_neuro.commands.request import Destination, EarlierRuns, Request
from raytrain_neuro.data.folders import as_list, local_data, normalised_data
from raytrain_neuro.data.storage import PathLike, naming_urls
from raytrain_neuro.messages import InputError, warn
from raytrain_neuro.search.progress import Progress, progress_for

if TYPE_CHECKING:
    from raytrain_neuro.data.spikes import Recording
    from raytrain_neuro.runs.breakdown import Breakdown
    from raytrain_neuro.runs.evaluation import Evaluation
    from raytrain_neuro.runs.run import Run

PLOT_SUFFIXES, PLOTTED_SESSIONS = (".png", ".pdf", ".svg"), 8


def tune(
    space: PathLike | Mapping[str, Any] | None = None,
    *,
    trainer: Any = None,
    model: Any = None,
    task: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    data: Any = None,
    out: PathLike | None = None,
    trials: int | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    init_from: PathLike | None = None,
    warm_start: PathLike | Sequence[PathLike] | None = None,
    trusted: bool = False,
    callbacks: Sequence[Any] = (),
    log_to: str | Sequence[str] | None = None,
    progress: bool | Progress = True,
    **compute: Unpack[ComputeOptions],
) -> "Run":
    """Search a space, and return the run. The options are the command line's, by the same names.

    Args:
        space: A built-in space's name, a YAML file, or a dict of Ray Tune's or Optuna's distributions and fixed values.
        trainer: Your own loop: `trainer(config)` yields a dict of scores after each epoch.
            Beside a LightningModule, it is a dict of arguments for Lightning's Trainer.
        model: A LightningModule's class, or with `task` that of an estimator or an nn.Module. The space's values are
            its keyword arguments.
        task: "decode" or "mtm", for a dict space.
        metric, mode: The score that ranks trials, and "min" or "max".
        data: A path or URL, a list of them, or a dict of arrays by session id. None means the built-in data.
            For a LightningModule it is a DataModule, or a pair of Datasets or DataLoaders. A loop gets it as `data`.
        trials: The run's total, so a larger number with `resume` extends it.
        time_budget: Wall time for the whole call, in seconds.
        overrides: Values by dotted key, as with `--set`.
        warm_start: Earlier runs, on any data, whose best settings are tried first.
        callbacks: `ray.tune.Callback` objects. They see each trial's searched values and validation rows.
        log_to: "wandb", "mlflow" or both, to add Ray's loggers for them.
        compute: `workers`, `concurrent`, `threads`, `device`, `address`, `cache_dir` and `temp_dir`.

    Raises:
        InputError: For a mistake in a file or an option.
        RunError: If no trial gave a model.
    """
    earlier = EarlierRuns(init_from=init_from, warm_start=warm_start, trusted=trusted)
    code = _given(trainer=trainer, model=model, task=task, metric=metric, mode=mode)
    request = Request("tune", space, data, overrides, trials, time_budget, seed, earlier, code)
    return _launch(request, Destination(out, resume, callbacks, as_list(log_to)), Compute(**compute), progress)


def train(
    space: PathLike | Mapping[str, Any] | None = None,
    *,
    trainer: Any = None,
    model: Any = None,
    task: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    data: Any = None,
    out: PathLike | None = None,
    trials: int | None = None,
    time_budget: float | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    from_run: PathLike | None = None,
    init_from: PathLike | None = None,
    trusted: bool = False,
    callbacks: Sequence[Any] = (),
    log_to: str | Sequence[str] | None = None,
    progress: bool | Progress = True,
    **compute: Unpack[ComputeOptions],
) -> "Run":
    """Train one configuration: the space's defaults, or with `from_run` that run's winner. Otherwise as `tune`."""
    earlier = EarlierRuns(from_run=from_run, init_from=init_from, trusted=trusted)
    code = _given(trainer=trainer, model=model, task=task, metric=metric, mode=mode)
    request = Request("train", space, data, overrides, trials, time_budget, seed, earlier, code)
    return _launch(request, Destination(out, resume, callbacks, as_list(log_to)), Compute(**compute), progress)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _launch(request: Request, destination: Destination, compute: Compute, progress: bool | Progress) -> "Run":
    from raytrain_neuro.cluster.connection import started_early

    with progress_for(progress) as reporter, started_early(compute) as private:
        from raytrain_neuro.commands.tune import TuneCommand

        return TuneCommand(request, destination, compute, reporter).run(private)


def evaluate(
    run: "Run | PathLike",
    *,
    seeds: int | None = None,
    folds: int | None = None,
    by: str | Sequence[str] | None = None,
    window: float | None = None,
    units: int | None = None,
    independent_rows: bool = False,
    runner_up: bool = False,
    data: Any = None,
    overrides: Mapping[str, Any] | None = None,
    trusted: bool = False,
    progress: bool | Progress = True,
    **compute: Unpack[ComputeOptions],
) -> "Evaluation | Breakdown":
    """Retrain a run's winner on fresh seeds, and score it and the baselines on the test split.

    Args:
        seeds: By default 5. For each fold it is 1, or 2 if the run has an ensemble,
            and their average is scored too.
        folds: Cross-validate over all the data instead.
        by: Compares linear decoders instead: by "region", "time", "units" or a trial column, or by each of a list.
            There are then 5 `folds` by default, and `seeds` is the number of random draws of units (3).
        window, units: The seconds in a window of time, and the number of units from each region.
        independent_rows: Declares that the rows of a plain `Task` may be tested on whichever others are trained on.
        overrides: `data.targets`, to report how well the outputs of masked modelling decode them.
        runner_up: Do the same for the second-best trial.
        data: The run's recordings, if they have moved and its cache is gone.
    """
    from raytrain_neuro.commands.breakdown import DRAWS, FOLDS, BreakdownCommand
    from raytrain_neuro.commands.evaluate import EvaluateCommand
    from raytrain_neuro.runs.run import opened

    check_count("--seeds", seeds)
    check_count("--folds", folds, 2)
    check_count("--units", units)
    for name, value, kind in (("window", window, "time"), ("units", units, "region")):
        if value is not None and kind not in as_list(by):
            raise InputError(f"--{name} is for --by {kind}.")
    found = opened(run, trusted=trusted)
    if damage := found.damage():
        raise InputError(" ".join(damage))
    with progress_for(progress) as reporter:
        options = runner_up, independent_rows, data, overrides or {}, Compute(**compute), reporter
        if kinds := list(dict.fromkeys(map(str, as_list(by)))):
            return BreakdownCommand(found, seeds or DRAWS, folds or FOLDS, *options, kinds, window, units).run()
        return EvaluateCommand(found, seeds or (5 if not folds else 2 if found.ensemble else 1), folds, *options).run()


def predict(
    run: "Run | PathLike",
    *,
    data: Any = None,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    format: str = "npz",
    ensemble: bool = True,
    baseline: str | None = None,
    trusted: bool = False,
    device: str = "auto",
    concurrent: int | None = None,
    address: str | None = None,
) -> list[Any]:
    """Write the model's outputs for every sample or bin, and return each session's .npz and .parquet file.

    Each is a Path, or a URL if it is in an object store.

    Args:
        data: As for `tune`. None means the run's own files.
        out: A folder. By default, `predictions` in the run folder.
        overrides: Keys that say how to read the files, such as `data.sample_rate`.
        format: "nwb" writes one NWB file for each session instead.
        ensemble: False uses the best single model, even if the run has an ensemble.
        baseline: Uses the baseline of this name instead, such as "Kalman filter".
        concurrent, address: Either has Ray predict several sessions at a time.
    """
    from raytrain_neuro.commands.predict import PredictCommand
    from raytrain_neuro.runs.run import opened

    with naming_urls():
        command = PredictCommand(opened(run, trusted=trusted), data, overrides or {}, format, baseline)
        compute = Compute(device=device, concurrent=concurrent, address=address)
        return command.write(out, compute, ensemble=ensemble)


def report(run: "Run | PathLike", *, trusted: bool = False) -> Path | str:
    """Write the run's report.html, which is returned, and its trials and history as CSV and Parquet."""
    from raytrain_neuro.reports import write_report_and_tables
    from raytrain_neuro.runs.run import opened

    found = opened(run, trusted=trusted)
    path = write_report_and_tables(found)
    for problem in found.damage():
        warn(problem)
    return path


def read(data: Any, **settings: Any) -> list["Recording"]:
    """A `Recording` for each session in a path, a list of them, or objects in memory, as `tune` takes them.

    Args:
        settings: The `data.` keys that say how to read and which part, such as `sample_rate=30000, epochs="wake"`.
            The other keys are those of the space `decode` if there are `targets`, and otherwise those of `mtm`.
    """
    from raytrain_neuro.config import BUILT_IN_FOLDER
    from raytrain_neuro.config.keys import section_from
    from raytrain_neuro.config.yaml_text import read_yaml
    from raytrain_neuro.data.spikes import SpikeDataConfig, read_recordings

    settings = {key.lower(): value for key, value in settings.items()}
    space = "mtm" if settings.get("targets") is None else "decode"
    values = {"data": read_yaml(BUILT_IN_FOLDER / f"{space}.yaml")["data"] | settings}
    if space == "decode":
        from raytrain_neuro.tasks.decode.config import DecodeDataConfig

        config = section_from(DecodeDataConfig, "data", values).for_readers()
    else:
        config = section_from(SpikeDataConfig, "data", values)
    with naming_urls():
        return read_recordings(local_data(normalised_data(data)), config, settings)


def inspect(data: Any, *, overrides: Mapping[str, Any] | None = None, plot: str | Path | None = None) -> dict[str, Any]:
    """Describe spike recordings as `inspect --json` does. Only the `data.` keys of `overrides` matter.

    `plot` is a .png, .pdf or .svg file that gets their spikes, trials and signals on one time axis.
    """
    from raytrain_neuro.config.keys import section_from
    from raytrain_neuro.data.spikes import SpikeDataConfig, inspect_sessions

    config = section_from(SpikeDataConfig, "data", overrides or {})
    if plot is not None and (Path(plot).suffix.lower() not in PLOT_SUFFIXES or not Path(plot).parent.is_dir()):
        raise InputError(f"{plot}: the plot must be a .png, .pdf or .svg file in a folder that exists.")
    recordings: deque[Any] = deque(maxlen=PLOTTED_SESSIONS if plot else 0)
    with naming_urls():
        summary = inspect_sessions(local_data(normalised_data(data)), config, recordings.append)
    if plot:
        from raytrain_neuro.figures.recording_overview import save_recordings

        save_recordings(recordings, Path(plot))
        if len(summary["sessions"]) > PLOTTED_SESSIONS:
            summary["warnings"].append(f"{plot} has the last {PLOTTED_SESSIONS} sessions. data.sessions picks others.")
    return summary
