import threading

import pytest
from mlflow import MlflowClient

from raytrain_neuro.cluster.loggers import logger_for
from raytrain_neuro.data.storage import Storage
from raytrain_neuro.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore")


class Trial:
    config = {"lr": 0.1}  # noqa: RUF012


def test_a_jobs_mlflow_database_outlives_it_and_an_outage_costs_only_its_records(tmp_path, monkeypatch, caplog):
    (job := tmp_path / "working_dir_files/job").mkdir(parents=True)
    monkeypatch.chdir(job)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID"):  # MLflow sets these, and this undoes it.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)
    logger, trial, back = logger_for("mlflow", RunFolder(Storage.of(tmp_path / "run"))), Trial(), threading.Event()
    log_metric = MlflowClient.log_metric

    def down_at_first(client, *arguments, **named):
        if not back.is_set():
            back.wait()
            raise ConnectionError("refused")
        return log_metric(client, *arguments, **named)

    monkeypatch.setattr(MlflowClient, "log_metric", down_at_first)
    logger.log_trial_start(trial)
    for step in (1, 2):
        logger.log_trial_result(step, trial, {"loss": 1 / step, "training_iteration": step})
    logger.log_trial_end(trial)
    threading.Timer(2, back.set).start()
    logger.on_experiment_end([trial])
    client = MlflowClient(f"sqlite:///{tmp_path}/raytrain-neuro/mlflow.db")
    (run,) = client.search_runs(client.get_experiment_by_name("run").experiment_id)
    assert (run.info.status, run.data.metrics["loss"]) == ("FINISHED", 0.5) and not list(job.iterdir())
    assert caplog.text.count("aren't logged to MLflow") == 1
