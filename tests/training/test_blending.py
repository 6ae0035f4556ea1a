import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytrain_neuro import predict
from raytrain_neuro.data.spikes import whole
from raytrain_neuro.inference.predictor import blend, joined
from tests.local_run import local_run
from tests.loops import tiny


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(1, 40)), min_size=1, max_size=6),
    st.integers(1, 12),
    st.integers(0, 14),
    st.integers(1, 5),
)
def test_each_bin_comes_once_in_order_and_never_from_a_warm_up(steps, window, warm_up, batch_size):
    spans = np.cumsum(steps).reshape(-1, 2)

    def predictor(numbers, starts, bins):
        places = starts[:, None] + np.arange(bins)
        cold = (np.arange(bins) < min(warm_up, window - 1)) & ~np.isin(starts, spans[:, 0])[:, None]
        return {"blended": np.where(cold, -1.0, places)}, {"exact": places}

    rows = joined(blend(spans, window, warm_up, batch_size, predictor))
    assert rows["exact"].tolist() == [place for start, end in spans for place in range(start, end)]
    np.testing.assert_allclose(rows["blended"], rows["exact"])


def test_no_step_is_larger_at_a_windows_edge_and_rows_leave_no_mark(tmp_path, monkeypatch):
    data = {"a": {"counts": np.random.default_rng(0).poisson(1, (6000, 12)), "bin_size": 0.02}}
    run = local_run(tmp_path / "run", tiny("mtm"), data=data, overrides={"data.window": 1, "train.batch_size": 8})
    stored = dict(np.load(predict(run, data=data)[0]))
    for name in ("rates", "denoised", "latents"):
        steps = np.abs(np.diff(stored[name], axis=0)).mean(1)
        assert steps[49::50].mean() < 1.2 * steps.mean() and steps[24::50].mean() < 1.2 * steps.mean()
    monkeypatch.setattr(whole, "ROW_BINS", 37)
    np.testing.assert_array_equal(np.load(predict(run, data=data)[0])["latents"], stored["latents"])
