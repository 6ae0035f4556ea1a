"""The YAML files and the regularly sampled devices of an experanto folder."""

from typing import Any, TypeVar

import numpy as np
import yaml
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError

from raytrain_neuro.data.images.file_tree import FileTree
from raytrain_neuro.data.images.recording import check_numeric
from raytrain_neuro.messages import InputError

MetaT = TypeVar("MetaT", bound=BaseModel)
# A sample that is on an interval's edge, but for rounding, belongs to the interval that starts there.
EDGE_SAMPLES = 1e-4


def load_yaml(tree: FileTree, name: str) -> Any:
    try:
        return yaml.load(tree.read(name), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        raise InputError(f"{name} isn't plain YAML: {' '.join(str(error).split())}") from error


def checked(kind: type[MetaT], content: Any, name: str) -> MetaT:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][0]}: {first['msg']}" if first["loc"] else "must hold `key: value` lines"
        raise InputError(f"{name}: {problem}.") from error


class _SequenceMeta(BaseModel):
    sampling_rate: float = Field(gt=0, allow_inf_nan=False)
    start_time: FiniteFloat
    n_signals: PositiveInt
    n_timestamps: PositiveInt | None = None
    dtype: str | None = None
    is_mem_mapped: bool = False
    phase_shift_per_signal: bool = False


class Sequence:
    """A device's (time, signals) samples, left on disk."""

    def __init__(self, tree: FileTree, device: str) -> None:
        name = f"{device}/meta.yml"
        content = load_yaml(tree, name)
        if isinstance(content, dict) and content.get("modality", "sequence") != "sequence":
            raise InputError(f"{name}: the modality is {content['modality']!r}. Only a 'sequence' device can be read.")
        self._meta = meta = checked(_SequenceMeta, content, name)
        if f"{device}/data.mem" in tree and (meta.is_mem_mapped or f"{device}/data.npy" not in tree):
            self._samples = self._headerless(tree.raw(f"{device}/data.mem"), device)
        else:
            samples = tree.array(f"{device}/data.npy", mapped=True)
            self._samples = samples[:, None] if samples.ndim == 1 else samples
        check_numeric(f"{device}/data", self._samples.dtype)
        if self._samples.shape[1:] != (meta.n_signals,):
            raise InputError(f"{device}/data.npy has shape {self._samples.shape}, not (time, {meta.n_signals}).")
        self._starts = np.array([meta.start_time])
        if meta.phase_shift_per_signal:
            shifts = tree.array(f"{device}/meta/phase_shifts.npy").reshape(-1)
            if len(shifts) != meta.n_signals or not np.isfinite(shifts).all():
                raise InputError(f"{device}/meta/phase_shifts.npy must have {meta.n_signals} finite times.")
            self._starts = self._starts + shifts

    def _headerless(self, content: np.ndarray, device: str) -> np.ndarray:
        meta = self._meta
        if meta.dtype is None or meta.n_timestamps is None:
            raise InputError(f"{device}/meta.yml needs dtype and n_timestamps, to describe data.mem.")
        try:
            dtype = np.dtype(meta.dtype)
        except (TypeError, ValueError, SyntaxError) as error:
            raise InputError(f"{device}/meta.yml: dtype {meta.dtype!r} isn't a type such as float32.") from error
        check_numeric(f"{device}/data.mem", dtype)
        if len(content) != (expected := meta.n_timestamps * meta.n_signals * dtype.itemsize):
            raise InputError(
                f"{device}/data.mem has {len(content):,} bytes, and its meta.yml describes {expected:,}. "
                "Check dtype, n_timestamps and n_signals, or copy it again."
            )
        return content.view(dtype).reshape(meta.n_timestamps, meta.n_signals)

    def means(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """(intervals, signals) means of the samples in each [start, end), in seconds, leaving out NaN.

        An interval between two samples gets the nearer one. One outside the recording gets NaN.
        """
        first, last = ((times[:, None] - self._starts) * self._meta.sampling_rate for times in (starts, ends))
        low, high = np.ceil(first - EDGE_SAMPLES), np.ceil(last - EDGE_SAMPLES)
        nearest = np.round((first + last) / 2)
        edges = np.where(high > low, [low, high], [nearest, nearest + 1]).clip(0, len(self._samples)).astype(np.int64)
        slab = self._samples[edges.min() : edges.max()].astype(np.float64)
        seen = np.isfinite(slab)

        def sums(values: np.ndarray) -> np.ndarray:
            running = np.vstack([np.zeros(self._meta.n_signals), values.cumsum(0)])
            before, after = (np.take_along_axis(running, edge, 0) for edge in edges - edges.min())
            return after - before

        with np.errstate(invalid="ignore"):
            return sums(np.where(seen, slab, 0)) / sums(seen)
