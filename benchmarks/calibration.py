"""How often `evaluate` claims an effect that isn't there, finds one that is, and gives an interval that holds it.

    python benchmarks/calibration.py [--recordings 200] [--processes 2] [--only nulls power coverage] [--match TEXT]

Each simulated recording goes through a real run folder with the `decode` space's data settings, a small model and
no Ray. A claim is a p-value under 0.05, or any interval of a gain over chance that lies above zero.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from raytrain_neuro.data.seeds import keyed_generator
from raytrain_neuro.data.spikes import LEAST_VARIANCE
from raytrain_neuro.decoding.chance import Chance
from raytrain_neuro.runs.records import TrialRecord
from raytrain_neuro.tasks.decode.task import DecodeTask
from tests import simulated
from tests.local_run import local_evaluation, local_run, new_run

SPACE = Path(__file__).with_suffix(".yaml")
LSTM = {"model.layers": 1, "model.width": 8, "train.max_steps": 40, "train.input_l2": 0}
FOLDS, SEARCHED, PSEUDO_SESSIONS, FRESH_TRIALS = 3, 4, 499, 4000
# By name: the labels, how strongly the units follow them, and how they make a recording.
EFFECTS = {
    "independent trials": (simulated.coins, 0.16, simulated.trials),
    "blocks of 10 to 40 trials": (partial(simulated.blocks, shortest=10, longest=40), 0.13, simulated.trials),
    "a slow signal": (simulated.slow, 0.045, simulated.continuous),
}
# Sessions, and of how many subjects.
GROUPS = ((1, 0), (2, 0), (3, 0), (5, 0), (10, 0), (6, 3))


def named(sessions: Any) -> dict[str, Any]:
    return {f"day{number}": one for number, one in enumerate(sessions if isinstance(sessions, list) else [sessions])}


def evaluated(
    folder: Path, data: dict[str, Any], folds: int | None = None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """The run of one seed, and its evaluation. Nothing is searched, so no first model is trained."""
    run = new_run(folder, SPACE, kind="train", data=data, **options)
    child, evaluation = local_evaluation(run, TrialRecord(number=0, params={}), 1, folds, data)
    return child, evaluation.document


def claims(document: dict[str, Any]) -> dict[str, Any]:
    first = document["trials"][0]
    gains = [one["chance"] for one in (first["gains"], *first["other_gains"].values()) if "chance" in one]
    lows = [gain[key] or 0 for gain in gains for key in ("low", "within_low")]
    claimed = any(one["p_value"] < 0.05 for one in first["null"].values()) or max([0, *lows]) > 0
    accuracy = first["scores"].get("balanced_accuracy", {}).get("mean") if document["valid"] else None
    return {"claimed": claimed, "abstained": not document["valid"], "accuracy": accuracy}


def plain_null(make: Callable[..., Any], random: np.random.Generator, folder: Path, **options: Any) -> dict:
    return claims(evaluated(folder, named(make(random)), **options)[1])


def noise(random: np.random.Generator) -> dict[str, Any]:
    """With more units than the others, so that a model can learn its training trials by heart."""
    return {"counts": random.poisson(2, (120, 1, 100)), "bin_size": 0.1, "trials/label": simulated.coins(random, 120)}


def fine_tuned_twice(random: np.random.Generator, folder: Path) -> dict:
    """Trained on the recording, fine-tuned on another, and then on the first again under a new name."""
    session, options = noise(random), {"kind": "train"}
    first = local_run(folder / "1", SPACE, data={"a": session}, **options)
    second = local_run(folder / "2", SPACE, data={"b": noise(random)}, init_from=first.folder, **options)
    return claims(evaluated(folder / "3", {"renamed": session}, init_from=second.folder)[1])


def fine_tuned_folds(random: np.random.Generator, folder: Path) -> dict:
    data = {"a": noise(random)}
    first = local_run(folder / "1", SPACE, data=data, kind="train")
    return claims(evaluated(folder / "2", data, FOLDS, init_from=first.folder)[1])


def searched_folds(random: np.random.Generator, folder: Path) -> dict:
    """Each candidate has a seed of its own, which the folds keep, so that validation can pick out luck."""
    data, pinned = {"a": noise(random)}, {"train.seed": {"low": 0, "high": 10**6, "default": 0}}
    run = local_run(folder, SPACE, [{"train.seed": 10 * n + 1} for n in range(SEARCHED)], data=data, overrides=pinned)
    winner = run.winner().model_copy(
        update={"params": run.winner().params | {"train.seed": run.winner().params["train.seed"] - 1}}
    )
    return claims(local_evaluation(run, winner, 1, FOLDS, data)[1].document)


NULLS: dict[str, Callable[..., dict]] = {
    **{name: partial(plain_null, make) for name, make in simulated.NULLS.items()},
    **{name: partial(plain_null, make, overrides=LSTM) for name, make in simulated.NULLS_FOR_AN_LSTM.items()},
    "blocks, in folds": partial(plain_null, simulated.NULLS["blocks of 20 to 100 trials"], folds=FOLDS),
    "folds after a search": searched_folds,
    "folds after --init-from": fine_tuned_folds,
    "--init-from twice, renamed": fine_tuned_twice,
}


def power(name: str, random: np.random.Generator, folder: Path) -> dict:
    """The test by hand has the same splits, a linear decoder, and pseudo-sessions from the labels' true generator."""
    draw, effect, make = EFFECTS[name]
    labels = draw(random)
    session = make(random, labels, simulated.tuned(labels, effect))
    child, document = evaluated(folder, {"day": session})
    counts = np.sqrt(session["counts"].reshape(len(labels), -1, simulated.UNITS).mean(1))
    if make is simulated.continuous:
        counts = simulated.gaussian_filter1d(counts, 5, axis=0)
    times = (np.arange(len(labels)) + 0.5) * session["counts"][0].size / simulated.UNITS * simulated.BIN_SIZE
    spans = child.record.sessions[0].intervals
    train, test = (np.searchsorted(np.ravel(spans[split]), times) % 2 == 1 for split in ("train", "test"))
    weights = (counts[train] - counts[train].mean(0)).T @ labels[train]
    decoded = counts[test] @ weights
    # The test split is placed where the labels vary, so the pseudo-sessions must vary there too.
    others = _varied(draw, random, test)
    null = [np.corrcoef(decoded, one)[0, 1] for one in others]
    by_hand = (1 + np.sum(null >= np.corrcoef(decoded, labels[test])[0, 1])) / (1 + len(null)) < 0.05
    return {"found": claims(document)["claimed"], "by hand": bool(by_hand)}


def _varied(draw: Callable[..., np.ndarray], random: np.random.Generator, test: np.ndarray) -> list[np.ndarray]:
    drawn = (draw(random) for _ in range(PSEUDO_SESSIONS))
    return [one[test] for one in drawn if one[test].var() >= LEAST_VARIANCE * one.var()]


def coverage(sessions: int, subjects: int, random: np.random.Generator, folder: Path) -> dict:
    """The true accuracy is measured on many fresh trials from each session."""
    own = random.normal(0, 0.06, subjects or sessions)
    effects = 0.32 + own[np.arange(sessions) % len(own)] + random.normal(0, 0.02, sessions)

    def session(effect: float, count: int) -> dict[str, Any]:
        labels = simulated.coins(random, count)
        return simulated.trials(random, labels, simulated.tuned(labels, effect))

    data = named([session(effect, 200) for effect in effects])
    if subjects:
        data = {name: one | {"subject": f"mouse{n % subjects}"} for n, (name, one) in enumerate(data.items())}
    child, document = evaluated(folder, data)
    model, truths = child.best_model(), []
    for name, effect in zip(data, effects, strict=True):
        fresh = session(effect, FRESH_TRIALS)
        with torch.no_grad():
            counts, known = torch.from_numpy(fresh["counts"]).float(), child.record.sessions[len(truths)]
            guesses = model.module(counts, torch.ones(counts.shape[:2]), known)["label"].argmax(1).numpy()
        assert known.id == name
        truths.append(np.mean([np.mean(guesses[fresh["trials/label"] == side] == side) for side in (0, 1)]) - 0.5)
    return {"truth": float(np.mean(truths)), **document["trials"][0]["other_gains"]["balanced_accuracy"]["chance"]}


GROUP_NAMES = {f"{n} sessions" + (f" of {m} subjects" if m else ""): (n, m) for n, m in GROUPS}
CASES: dict[str, dict[str, Callable[..., dict]]] = {
    "nulls": NULLS,
    "power": {name: partial(power, name) for name in EFFECTS},
    "coverage": {name: partial(coverage, *group) for name, group in GROUP_NAMES.items()},
}


def once(part: str, name: str, number: int) -> dict:
    torch.set_num_threads(1)
    DecodeTask.baselines = lambda _, data: {"chance": Chance(data)}  # No claim rests on the others, which take longer.
    with tempfile.TemporaryDirectory() as folder:
        return CASES[part][name](keyed_generator("calibration", name, number), Path(folder) / "run")


def held(results: Sequence[dict], sessions: int) -> list[bool]:
    """One session's interval is about itself. That of several is about all such sessions, whose mean is taken here."""
    everyone = np.mean([one["truth"] for one in results])
    return [
        one["low"] is not None and one["low"] <= (one["truth"] if sessions == 1 else everyone) <= one["high"]
        for one in results
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recordings", type=int, default=200)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--only", nargs="+", default=["nulls", "power", "coverage"])
    parser.add_argument("--match", default="", help="only the rows whose name has this text")
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:

        def rows(part: str) -> Any:
            for name in CASES[part] if part in options.only else ():
                if options.match in name:
                    yield name, pool.map(partial(once, part, name), range(options.recordings), chunksize=5)

        claimed = []
        for name, results in rows("nulls"):
            claimed += (own := [one["claimed"] for one in results])
            accuracy = [one["accuracy"] for one in results if one["accuracy"] is not None]
            mean = (
                f", accuracy {np.mean(accuracy):.3f} ± {np.std(accuracy) / len(accuracy) ** 0.5:.3f}"
                if accuracy
                else ""
            )
            abstained = np.mean([one["abstained"] for one in results])
            print(f"{name}: {np.mean(own):.1%} claim an effect, {abstained:.1%} can't tell{mean}", flush=True)
        if claimed:
            print(f"All {len(claimed)} nulls: {np.mean(claimed):.1%} claim an effect\n")

        for name, results in rows("power"):
            ours, by_hand = (np.mean([one[key] for one in results]) for key in ("found", "by hand"))
            print(f"{name}: power {ours:.1%}, by hand {by_hand:.1%}, ratio {ours / by_hand:.2f}", flush=True)

        covered = []
        for name, results in rows("coverage"):
            covered += (own := held(results, GROUP_NAMES[name][0]))
            within = np.mean([(one["within_low"] or 0) <= one["truth"] <= (one["within_high"] or 0) for one in results])
            print(
                f"{name}: {np.mean(own):.1%} hold the truth, and {within:.1%} of those for the same sessions",
                flush=True,
            )
        if covered:
            print(f"All {len(covered)} intervals: {np.mean(covered):.1%} hold the truth")


if __name__ == "__main__":
    main()
