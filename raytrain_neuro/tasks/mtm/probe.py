"""How well a linear decoder reads `data.targets` from an MtM model's outputs, and from the spikes themselves."""

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from raytrain_neuro.data.session import CARRIED, SPLITS, Split
from raytrain_neuro.data.store import SessionData
from raytrain_neuro.tasks.decode.linear import Examples, Problem, fit_linear
from raytrain_neuro.tasks.decode.scores import over_targets, scores_of
from raytrain_neuro.tasks.decode.statistics import SAMPLE_ENTRIES
from raytrain_neuro.tasks.decode.targets import encoded, targets_of
from raytrain_neuro.training.blending import joined, predict_spans
from raytrain_neuro.training.task import Task

PIECE_BINS = 200
INPUTS = {f"{CARRIED}counts": "smoothed spikes", "rates": "rates", "denoised": "denoised", "latents": "latents"}


def _pieces(task: Task, model: nn.Module, data: SessionData, split: Split) -> dict[str, torch.Tensor]:
    """Each input, `recorded` and each target, as (pieces, bins, ...) for an even sample of the split's rows."""
    edges, targets = data.row_edges(split), targets_of(data.session)
    spans = np.column_stack([edges[:-1], edges[1:]])[
        :: edges[-1] * len(data.session.info["unit_ids"]) // SAMPLE_ENTRIES + 1
    ]
    lengths, whole = spans[:, 1] - spans[:, 0], any(target.per_trial for target in targets.values())
    longest = max(int(data.extent(one).lengths.max()) for one in SPLITS)
    bins = longest if whole else min(longest, PIECE_BINS)

    def cut(values: np.ndarray, filler: float = 0) -> torch.Tensor:
        rows = torch.from_numpy(values.astype(np.float32)).split(lengths.tolist())
        pieces = [piece for row in rows for piece in row.split(bins)]
        return pad_sequence([*pieces, torch.zeros(bins, *values.shape[1:])], True, filler)[:-1]

    made = joined(predict_spans(task, model, data, split, spans))
    found = {
        name: cut(made[key] if key == "latents" else np.sqrt(made[key], dtype=float))
        for key, name in INPUTS.items()
        if key in made
    }
    rows = [data.gather_across(split, span[:1], span[1] - span[0]) for span in spans]
    for name, target in targets.items():
        stored = np.concatenate([row[name] if target.per_trial else row[name][0] for row in rows])
        found[f"targets/{name}"] = encoded(
            target, torch.from_numpy(stored).float() if target.per_trial else cut(stored, np.nan)
        )
    return found | {"recorded": cut(np.ones(lengths.sum()))}


def probe_scores(task: Task, model: nn.Module, data: SessionData) -> dict[str, dict[str, float]]:
    """Every input gets the same decoder, fitted on the training split and tuned on the validation split."""
    targets = targets_of(data.session)
    if not targets or not all(data.session.rows.values()):
        return {}
    splits = [_pieces(task, model, data, split) for split in SPLITS]
    scores: dict[str, dict[str, dict[str, float]]] = {}
    for name, target in targets.items():
        if any(one[f"targets/{name}"].isfinite().all(-1).sum() < 2 for one in splits):
            continue
        for source in filter(splits[0].__contains__, INPUTS.values()):
            train, val, test = (Examples(one[source], one["recorded"], one[f"targets/{name}"]) for one in splits)
            fit = fit_linear(Problem(target, train, val, data.session.info["bin_size"]))
            scores.setdefault(source, {})[name] = scores_of(target, fit(test.activity, test.recorded), test.truths)
    return {source: over_targets(by_target) for source, by_target in scores.items()}
