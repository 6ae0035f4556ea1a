"""What `evaluate` stored, as tables and sentences for the report and the terminal."""

from typing import Any

from raytrain_neuro.data.storage import Storage
from raytrain_neuro.decoding.null_test import LEVEL
from raytrain_neuro.messages import count, describe
from raytrain_neuro.reports.snapshot import Snapshot
from raytrain_neuro.reports.tables import Table, score, shown_scores
from raytrain_neuro.runs.migration.documents import read_evaluation
from raytrain_neuro.runs.records import CEILING

Document = dict[str, Any]


def current(run: Snapshot, file: Storage) -> tuple[Document | None, list[str]]:
    """The results without those of an ensemble that has since changed, and any cautions about them."""
    if not file.exists():
        return None, []
    try:
        document = read_evaluation(file)
        tables(document)
        first = document["trials"][0]
    except (ValueError, LookupError, TypeError) as error:
        return None, [f"The test results are left out, because {file} is damaged ({describe(error)})."]
    found = [
        f"On the test split, the winner loses to the baseline “{name}”."
        for name, gain in first["gains"].items()
        if name != CEILING and (gain["gain"] or 0) < 0
    ]
    if run.ranking() and first["trial"] != run.winner().number:
        found.append(f"The test results are of trial {first['trial']}, which no longer leads. Run evaluate again.")
    scored = {"trials": document.get("ensemble", {}).get("trials")}
    scored |= {"checksum": document["checksum"]} if "checksum" in document else {}
    if not document.get("folds") and any((run.ensemble or {}).get(key) != value for key, value in scored.items()):
        found.append("The ensemble has changed since the test split was scored. Run evaluate again.")
        document = {key: value for key, value in document.items() if not key.startswith(("ensemble", "decoding"))}
    if not document["valid"] or any(one["p_value"] >= LEVEL for one in first["null"].values()):
        found.insert(0, document["result"])
    return document, found


def title(document: Document) -> str:
    if not document.get("folds"):
        return "On the test split, as mean ± standard deviation over the seeds"
    return f"Cross-validated in {document['folds']} folds, without the data on which the settings were chosen"


def sentences(document: Document) -> list[str]:
    return list(filter(None, [document["result"], document.get("decoding_result")]))


def headline(document: Document) -> tuple[str, str, str]:
    """The title, figure and remark of the report's card."""
    name, first = document["score"], document["trials"][0]
    if not document["valid"]:
        return f"test {name}", "no claim", "see the test results"
    entry = first["scores"][name]
    deviation = "" if entry["sd"] is None else f"± {entry['sd']:.4f} over "
    remarks = [f"{deviation}{count(len(entry['values']), 'seed')} of trial {first['trial']}"]
    remarks += [f"{other} {first['scores'][other]['mean']:.4g}" for other in _beside(document)]
    remarks += [f"{target}: p = {one['p_value']:.2g}" for target, one in first["null"].items()]
    return f"test {name}", score(entry["mean"]), "; ".join(remarks)


def _beside(document: Document) -> list[str]:
    return [name for name in document["shown_with"] if name in document["trials"][0]["scores"]]


def _spread(entry: Document | None) -> str:
    return "-" if not entry else score(entry["mean"]) + (f" ± {entry['sd']:.4f}" if entry["sd"] else "")


def _ends(gain: Document, prefix: str) -> str:
    low, high = gain[f"{prefix}low"], gain[f"{prefix}high"]
    return "too few blocks" if low is None else f"{score(low)} to {score(high)}"


def _decoding(probes: Document) -> Table:
    if not probes:
        return Table([], [])
    names, targets = (list(next(iter(probes.values()))[key]) for key in ("scores", "null"))
    rows = [
        [source, *(score(one["scores"].get(n)) for n in names), *(f"{one['null'][t]['p_value']:.2g}" for t in targets)]
        for source, one in probes.items()
    ]
    return Table(["targets decoded from", *names, *(f"p for {target}" for target in targets)], rows)


def tables(document: Document) -> dict[str, Table]:
    """None where the data supports no claim."""
    if not document["valid"]:
        return {}
    name, retrained, baselines = document["score"], document["trials"], document["baselines"]
    models = {f"trial {one['trial']}": one for one in retrained}
    models |= {"ensemble": document["ensemble"]} if "ensemble" in document else {}
    beside = _beside(document)
    family = [one for one in shown_scores(name, retrained[0]["scores"]) if not one.startswith(tuple(beside))]
    names = [name, *beside, *family[1:]]
    scores = [[model, *(_spread(one["scores"].get(n)) for n in names)] for model, one in models.items()]
    scores += [[other, *(score(entry["scores"].get(n)) for n in names)] for other, entry in baselines.items()]
    by_session = [
        [session, *[shown] * bool(beside), *(_spread(one["by_session"][session].get(shown)) for one in models.values())]
        + [score(entry["by_session"][session].get(shown)) for entry in baselines.values()]
        for session in retrained[0]["by_session"]
        for shown in [name, *beside]
    ]
    null = [
        [model, target, score(result["correlation"]), f"{result['p_value']:.2g}"]
        for model, one in models.items()
        for target, result in one["null"].items()
    ]
    about = {"": document["intervals_for"]} if document["intervals_for"] else {}
    about |= {"within_": "more data from these sessions"} if about and document["resampled"] != "blocks" else {}
    gains = [
        [f"{model} over {other}", measure, score(gain["gain"]), *(_ends(gain, prefix) for prefix in about)]
        for model, one in models.items()
        for measure, by_baseline in {name: one["gains"], **one["other_gains"]}.items()
        for other, gain in by_baseline.items()
    ]
    gain = "mean over subjects" if document["resampled"] == "subjects" else "gain"
    lost = [
        [one["trial"], seed["seed"], seed["status"], seed["cause"] or ""]
        for one in retrained
        for seed in one["seeds"]
        if seed["status"] != "completed"
    ]
    return {
        "scores": Table(["model", *names], scores, 1),
        "null": Table(["model", "target", "correlation", "p, against circular shifts"], null),
        "gains": Table(["paired gain", "in", gain, *(f"95% interval for {one}" for one in about.values())], gains),
        "decoding": _decoding(document.get("decoding", {})),
        "by_session": Table(["session", *["score"] * bool(beside), *models, *baselines], by_session),
        "lost": Table(["trial", "seed left out of the means", "status", "cause"], lost, prose=True),
    }
