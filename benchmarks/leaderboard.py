"""Searches each of several decoders for the same time on the same recordings, and ranks them on the test split.

    python benchmarks/leaderboard.py DATA TARGET OUT [--models ours ridge ...] [--seconds 600]

Each search is in OUT/MODEL, and one that has its test scores is passed over. POYO needs spike times.
"""

import argparse
import sys
from pathlib import Path

import cebra
from ray import tune
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from torch import nn
from xgboost import XGBRegressor

import raytrain_neuro as rn
from raytrain_neuro.cli.main import main as command_line


class Gru(nn.Module):
    def __init__(self, units, outputs, width=64, layers=1, dropout=0.3):
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.gru = nn.GRU(units, width, layers, batch_first=True, bidirectional=True)
        self.readout = nn.Linear(2 * width, outputs)

    def forward(self, activity):
        return self.readout(self.gru(self.dropout(activity))[0])


def cebra_knn(steps=1000, learning_rate=3e-3, temperature=1.0, dimensions=16, hidden=32, neighbours=36):
    encoder = cebra.CEBRA(
        model_architecture="offset10-model",
        conditional="time_delta",
        time_offsets=10,
        batch_size=256,
        max_iterations=steps,
        learning_rate=learning_rate,
        temperature=temperature,
        output_dimension=dimensions,
        num_hidden_units=hidden,
    )
    # The embedding lies on a sphere, so these are the neighbours by cosine too.
    return make_pipeline(encoder, KNeighborsRegressor(neighbours))


SPACES = {
    "ridge": (
        Ridge,
        {
            "alpha": tune.loguniform(10, 1e5),
            "features.smoothing": tune.loguniform(0.02, 1),
            "features.lags": tune.randint(3, 14),
        },
    ),
    "xgboost": (
        XGBRegressor,
        {
            "n_estimators": tune.lograndint(100, 600),
            "learning_rate": tune.loguniform(0.02, 0.2),
            "max_depth": tune.randint(3, 8),
            "min_child_weight": tune.loguniform(1, 100),
            "subsample": tune.uniform(0.5, 1),
            "colsample_bytree": tune.loguniform(0.05, 0.5),
            "max_bin": 64,
            "n_jobs": 1,
            "features.lags": tune.choice([7, 3, 5]),
        },
    ),
    "gru": (
        Gru,
        {
            "width": tune.choice([32, 64, 128]),
            "layers": tune.choice([1, 2]),
            "dropout": tune.uniform(0.1, 0.6),
            "train.base_lr": tune.loguniform(2e-3, 2e-2),
            "train.weight_decay": tune.loguniform(0.01, 2),
            "train.max_steps": tune.lograndint(400, 2000),
        },
    ),
    "cebra": (
        cebra_knn,
        {
            "steps": tune.lograndint(500, 2500),
            "learning_rate": tune.loguniform(3e-4, 1e-2),
            "temperature": tune.loguniform(0.1, 1.5),
            "dimensions": tune.choice([8, 16, 32]),
            "hidden": tune.choice([32, 64]),
            "neighbours": tune.lograndint(9, 200),
            "features.lags": 1,
            "features.smoothing": tune.loguniform(0.01, 0.2),
        },
    ),
}


def search(name: str, data: Path, target: str, out: Path, seconds: float) -> None:
    targets, common = {"data.targets": target}, {"out": out, "time_budget": seconds}
    if name == "poyo":
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        import poyo

        space, overrides = poyo.SPACE | {"files": str(data), "target": target}, {"train.epochs": poyo.SPACE["epochs"]}
        run = rn.tune(space, trainer=poyo.fit, metric="val_r2", mode="max", overrides=overrides, **common)
        rn.score(poyo.predict(run.best_model(), poyo.Sessions(data, target)), data=data, overrides=targets, out=run)
        return
    model, space = SPACES.get(name, (None, "decode"))
    # Its score is level after a few dozen fits.
    options = {"model": model, "task": "decode", "trials": 40 if name == "ridge" else None} if model else {}
    # `evaluate` fits the baselines, so they needn't take the search's time.
    rn.evaluate(
        rn.tune(space, data=data, overrides=targets | {"search.baselines": False}, **options, **common), seeds=1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "target", "out"):
        parser.add_argument(name)
    parser.add_argument("--models", nargs="+", default=["ours", *SPACES], choices=["ours", "poyo", *SPACES])
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    out = Path(options.out)
    for name in options.models:
        if not (out / name / "evaluation/summary.json").exists():
            search(name, Path(options.data).resolve(), options.target, out / name, options.seconds)
    scored = [str(path.parents[1]) for path in sorted(out.glob("*/evaluation/summary.json"))]
    command_line(["compare", *scored, "--out", str(out / "compare.html")])


if __name__ == "__main__":
    main()
