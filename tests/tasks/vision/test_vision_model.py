import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from raytrain_neuro import InputError
from raytrain_neuro.config.load import load_space
from raytrain_neuro.tasks.vision.config import ModelConfig
from raytrain_neuro.tasks.vision.core import Core, GaborEnergy, output_size
from raytrain_neuro.tasks.vision.model import GaussianReadout
from raytrain_neuro.training import checkpoint
from tests.tasks.vision import recordings as make


def test_the_sensorium_space_builds_the_published_core():
    config = load_space("vision_sensorium").config()
    core = Core(config.model, 1, 0, video=False)
    kernels = [tuple(weight.shape) for weight in core.parameters() if weight.ndim > 1]
    assert kernels == [(64, 1, 9, 9), *[(64, 64, 1, 1), (64, 1, 7, 7), (64, 64, 1, 1)] * 3]
    assert core(torch.zeros(1, 1, 36, 64)).shape == (1, 64, 28, 56)
    train = config.train
    assert (train.base_lr, train.tolerance, train.lr_decay, train.min_lr) == (0.005, 1e-3, 0.3, 1e-4)


@pytest.mark.parametrize("model", [{}, {"read_all_layers": True, "separable": False}, make.GABOR])
def test_the_video_core_sees_the_past_and_not_the_future(model):
    config = make.config(model=model).model
    core = Core(config, 1, 0, video=True).eval()
    video = torch.rand(1, 12, 1, 8, 10, generator=torch.Generator().manual_seed(0))
    changed = video.clone()
    changed[:, 5] += 1
    assert core(video).shape == (1, 12, core.channels, *output_size(config, 8, 10))
    differs = (core(video) - core(changed)).flatten(2).abs().amax(2)[0] > 1e-6
    assert differs.nonzero().flatten().tolist() == [5, 6, 7, 8]


def test_behaviour_values_act_as_frame_sized_channels():
    core = Core(make.config().model, 1, 2, video=False).eval()
    stacked = Core(make.config().model, 3, 0, video=False).eval()
    stacked.load_state_dict(core.state_dict())
    images, values = torch.rand(4, 1, 8, 10), torch.rand(4, 2, 1, 1)
    torch.testing.assert_close(core(images, values), stacked(torch.cat([images, values.expand(4, 2, 8, 10)], 1)))


@pytest.mark.parametrize("video", [False, True])
def test_roughness_is_the_laplacian_of_the_first_kernels(video):
    core = Core(make.config().model, 2, 0, video=video)
    kernels = core.first.weight.detach().numpy()
    laplacian = ndimage.laplace(kernels, mode="constant", axes=(-2, -1))
    assert core.roughness().item() == pytest.approx((laplacian**2).sum() / (kernels**2).sum(), rel=1e-5)


def test_gabor_energy_ignores_brightness_and_polarity():
    gabor, images = GaborEnergy(8, 3, 4), torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(gabor(images)[:, :8], gabor(-images)[:, :8])
    assert gabor.kernels.sum((2, 3)).abs().max() < 1e-5


def gaussian_readout(kind):
    """Two units with one Gaussian, and maps of x and y that they read. Their rates are 3 + x and 3 + y."""
    readout = GaussianReadout(ModelConfig(readout=kind), 2, 2).double().requires_grad_(False)
    readout.raw_position[:] = torch.tensor([0.3, -0.2]).atanh()
    readout.log_spread[:] = torch.tensor([0.1, 0.05]).log()
    readout.shear[:], readout.weight[:], readout.bias[:] = 1.5, torch.eye(2), 2
    axes = (torch.linspace(-1, 1, size, dtype=torch.float64) for size in (21, 31))
    y, x = torch.meshgrid(*axes, indexing="ij")
    return readout, torch.stack([x, y])[None], (readout.factor() @ readout.factor().mT)[0].numpy()


def test_a_readout_samples_its_gaussian_in_training_and_reads_its_centre_after():
    readout, maps, covariance = gaussian_readout("sample")
    np.testing.assert_allclose(readout(maps)[0] - 3, [0.3, -0.2], atol=1e-6)
    noise = torch.tensor(np.random.default_rng(0).normal(size=(4000, 1, 2))).expand(-1, 2, -1)
    np.testing.assert_allclose(np.cov(readout(maps.expand(4000, -1, -1, -1), noise).T), covariance, rtol=0.1)


def test_an_averaging_readout_weights_by_the_gaussian_density():
    readout, maps, covariance = gaussian_readout("average")
    density = stats.multivariate_normal([0.3, -0.2], covariance).pdf(maps[0].permute(1, 2, 0))
    expected = (maps[0].numpy() ** 2 * density).sum((1, 2)) / density.sum()
    np.testing.assert_allclose(readout(maps**2)[0] - 3, expected, rtol=1e-5)


def test_the_rate_is_elu_plus_one():
    readout, maps, _ = gaussian_readout("sample")
    readout.bias[:] = 0
    expected = torch.nn.functional.elu(readout.position()[0]) + 1
    torch.testing.assert_close(readout(maps)[0], expected)


def test_an_untrained_model_predicts_each_mean_in_the_recordings_units(tmp_path):
    arrays = make.stills()
    arrays["responses"] *= [0.01, 1, 500]
    loop = make.loop(tmp_path, {"a": arrays})
    means = make.store(tmp_path, {"a": arrays})[0].read("train")["responses"].mean(0)
    np.testing.assert_allclose(loop.task.fitted(loop.model).predict(arrays["images"][:1])[0], means, rtol=1e-5)


def test_missing_behaviour_is_the_training_mean_and_is_not_filled_in_place(tmp_path):
    arrays = make.stills()
    arrays["behaviour"][::4, 0] = np.nan
    loop = make.loop(tmp_path, {"a": arrays}).run()
    model, images = loop.task.fitted(loop.model), arrays["images"][:3]
    mean = np.nanmean(make.store(tmp_path, {"a": arrays})[0].read("train")["behaviour"][:, 0])
    gappy = np.array([[np.nan, 1], [50, 1], [60, 1]], np.float32)
    filled = model.predict(images, behaviour=np.nan_to_num(gappy, nan=mean))
    np.testing.assert_allclose(model.predict(images, behaviour=gappy), filled, rtol=1e-5)
    assert not np.allclose(model.predict(images, behaviour=np.nan_to_num(gappy, nan=55)), filled, rtol=1e-4)
    given = torch.tensor(gappy)
    model.module(torch.tensor(images), 0, given)
    assert given[0, 0].isnan()
    assert np.isnan(arrays["behaviour"][0, 0])


@pytest.mark.parametrize("behaviour", [True, False])
def test_saved_weights_predict_without_the_data(tmp_path, behaviour):
    sessions = {"grey": make.stills(), "colour": make.stills(units=2, channels=3)}
    loop = make.loop(tmp_path, sessions, model=make.GABOR, data={"behaviour": behaviour}).run()
    (tmp_path / "weights").write_bytes(checkpoint.dumps(loop.model.state_dict()))
    rebuilt = loop.task.build_model()
    rebuilt.load_state_dict(checkpoint.load(tmp_path / "weights"))
    for name, arrays in sessions.items():
        expected = loop.task.fitted(loop.model).predict(arrays["images"], session=name)
        larger = np.moveaxis(arrays["images"].repeat(2, 2).repeat(2, 3), 1, -1)
        np.testing.assert_array_equal(loop.task.fitted(rebuilt).predict(larger, session=name), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"session": "b"}, "no session 'b'"),
        ({"images": np.ones((2, 1, 8, 30))}, r"needs \(trials, 1, 8, 10\)"),
        ({"behaviour": np.ones((2, 5))}, r"need \(2, 2\)"),
    ],
)
def test_predict_names_a_wrong_argument(tmp_path, change, message):
    loop = make.loop(tmp_path, {"a": make.stills()})
    with pytest.raises(InputError, match=message):
        loop.task.fitted(loop.model).predict(**{"images": np.ones((2, 1, 8, 10))} | change)
