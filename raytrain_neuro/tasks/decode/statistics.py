"""Estimates from a session's training split: the scales of its counts and of its targets."""

import numpy as np
import torch

from raytrain_neuro.data.store import SessionData
from raytrain_neuro.decoding.targets import encoded, targets_of
from raytrain_neuro.messages import InputError
from raytrain_neuro.models.statistics import SAMPLE_ENTRIES

EXAMPLES = 2000
TRIAL_PARTS = 4


def sample_of(data: SessionData, split: str = "train") -> dict[str, torch.Tensor]:
    """The counts, which bins were `recorded`, and each target encoded. Empty if the split is."""
    entries = (data.session.window or 1) * len(data.session.unit_ids)
    rows = data.read(split, limit=max(2, SAMPLE_ENTRIES // entries))  # type: ignore[arg-type]
    if not rows:
        return {}
    counts = torch.from_numpy(rows["counts"].astype(np.float32))
    recorded = torch.from_numpy(rows["recorded"]).float() if "recorded" in rows else counts.new_ones(counts.shape[:2])
    targets = targets_of(data.session).items()
    values = {name: encoded(target, torch.from_numpy(rows[name]).float()) for name, target in targets}
    return {"counts": counts, "recorded": recorded, **values}


def _relevance(roots: torch.Tensor, truths: torch.Tensor) -> torch.Tensor:
    """Each unit's F-ratio for a trial's value, as a mean over parts of the trial, and relative to all units'."""
    known = truths.isfinite().all(1)
    parts = torch.stack([part.mean(1) for part in roots[known].tensor_split(min(TRIAL_PARTS, roots.shape[1]), 1)], 1)
    parts, truths = (parts - parts.mean(0)).flatten(1), truths[known] - truths[known].mean(0)
    fitted = truths @ (torch.linalg.pinv(truths, rtol=1e-4) @ parts)
    noise = (parts - fitted).square().sum(0)
    ratios = (fitted.square().sum(0) / (noise + 0.1 * noise.mean())).view(-1, roots.shape[2]).mean(0)
    # Only the share of the units' differences that sampling doesn't explain is believed.
    rank = torch.linalg.matrix_rank(truths, rtol=1e-4).clamp_min(1)
    f_ratios = 1.1 * ratios * (len(truths) - rank) / rank
    sampling = (4 * f_ratios.mean().clamp_min(1) - 2) / (rank * parts.shape[1] / roots.shape[2])
    believed = (1 - sampling / f_ratios.var(correction=0)).clamp_min(0)
    return (1 + believed * (ratios / ratios.mean() - 1)).nan_to_num(1, 1)


def session_statistics(data: SessionData) -> dict[str, np.ndarray]:
    sample = sample_of(data)
    roots = sample["counts"][sample["recorded"] > 0].sqrt_()
    variance = roots.var(0, correction=0)
    # The floor keeps near-silent units from being blown up.
    found = {"centre": roots.mean(0), "scale": (variance + 0.5 * variance.mean()).clamp_min(1e-6).rsqrt()}
    for place, (name, target) in enumerate(targets_of(data.session).items()):
        values = sample[name].flatten(0, -2).double()
        if not values.isfinite().any():
            raise InputError(
                f"Session {data.session.id} has no {name} in its training split. Leave it out of --data, or change "
                "data.split_seed."
            )
        mean = values.nanmean(0).nan_to_num()
        spread = (values - mean).square().nanmean(0).nan_to_num().sqrt()
        centre, scale = torch.zeros_like(mean), torch.ones_like(mean)
        if target.kind == "continuous":
            centre, scale = mean, torch.where(spread > 0, spread, 1)
        elif target.kind == "class":  # Each class weighs the same, as in balanced accuracy.
            scale = torch.where(mean > 0, 1 / (mean * (mean > 0).sum()), 0)
        complete = (values[values.isfinite().all(1)] - centre) / scale
        examples = complete[:: len(complete) // EXAMPLES + 1] if target.kind != "class" else complete[:0, :0]
        found |= {f"centre {place}": centre, f"scale {place}": scale, f"examples {place}": examples}
    targets = targets_of(data.session)
    if all(target.per_trial for target in targets.values()):
        # With more units than trials, a decoder does better if it leans on those that show the value by themselves.
        roots = (sample["counts"].sqrt() - found["centre"]) * found["scale"] * sample["recorded"][..., None]
        found["scale"] = (
            found["scale"] * torch.stack([_relevance(roots, sample[name]) for name in targets]).mean(0).sqrt()
        )
    return {name: values.float().numpy() for name, values in found.items()}
