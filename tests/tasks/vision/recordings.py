"""Small sessions in every image format, and a small configuration to train on them."""

import shutil

import numpy as np
import yaml
from PIL import Image

from raytrain_neuro.tasks.vision.config import VisionConfig
from raytrain_neuro.tasks.vision.task import VisionTask
from raytrain_neuro.training.loop import local_loop
from raytrain_neuro.training.preparation import local_store

SMALL = {
    "model": {"layers": 2, "width": 4, "input_kernel": 3, "hidden_kernel": 3, "input_frames": 3, "hidden_frames": 2},
    "train": {"epochs": 2, "batch_size": 8},
}
GABOR = {"gabor_filters": 4, "gabor_grid": 3, "pad_input": True, "readout": "average", "read_all_layers": True}


def config(**sections):
    return VisionConfig(**{name: SMALL.get(name, {}) | sections.get(name, {}) for name in SMALL | sections})


def loop(cache, sessions, objective=None, **sections):
    return local_loop(VisionTask, config(**sections), sessions, cache, objective=objective)


def store(cache, sessions, whole=False, **data):
    return local_store(VisionTask, config(data=data), sessions, cache, whole=whole)


def by_trial(data, column):
    """A column's samples from every split, in the order of their trials."""
    splits = [rows for split in ("train", "val", "test") if (rows := data.read(split))]
    order = np.concatenate([rows["id"] for rows in splits]).astype(int).argsort(kind="stable")
    return np.concatenate([rows[column] for rows in splits])[order]


def trials_of(data, split):
    return sorted({int(trial) for trial in data.read(split).get("id", [])})


def stills(trials=30, units=3, seed=0, channels=1):
    random = np.random.default_rng(seed)
    images = random.integers(0, 256, (trials, channels, 8, 10), np.uint8)
    responses = random.poisson(images[:, 0, 4, 3 : 3 + units] / 32).astype(float)
    return {"images": images, "responses": responses, "behaviour": random.normal(5, 2, (trials, 2))}


def clips(trials=12, frames=10, seed=0):
    """Two units follow the brightness of the frame before."""
    random = np.random.default_rng(seed)
    brightness = random.random((trials, frames))
    videos = brightness[:, None, :, None, None] + 0.1 * random.random((trials, 1, frames, 6, 8))
    responses = np.roll(brightness, 1, 1)[..., None] * [1, 3] + 0.05 * random.random((trials, frames, 2))
    return {"videos": videos, "responses": responses, "behaviour": random.normal(size=(trials, frames, 2))}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".yml":
        path.write_text(yaml.safe_dump(content))
    else:
        np.save(path, content)


def zipped(folder):
    """Replace a folder by a zip that holds it."""
    archive = shutil.make_archive(str(folder), "zip", folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.parent / archive


def write_sensorium(folder, tiers=None, **variables):
    for name, trials in variables.items():
        for trial, values in enumerate(trials):
            save(folder / "data" / name / f"{trial}.npy", values)
    save(folder / "meta/neurons/unit_ids.npy", np.arange(len(variables["responses"][0])) + 101)
    if tiers:
        save(folder / "meta/trials/tiers.npy", np.array(tiers))
    return folder


def write_device(folder, samples, rate, start=0.0, mapped=True, shifts=None):
    meta = {"modality": "sequence", "sampling_rate": rate, "start_time": start, "is_mem_mapped": mapped}
    meta |= {"n_timestamps": len(samples), "n_signals": samples.shape[1], "dtype": str(samples.dtype)}
    save(folder / "meta.yml", meta | {"phase_shift_per_signal": shifts is not None})
    if shifts is not None:
        save(folder / "meta/phase_shifts.npy", np.array(shifts))
    if mapped:
        samples.tofile(folder / "data.mem")
    else:
        save(folder / "data.npy", samples)


def write_experanto(folder, stimuli, tiers=None):
    """Stimulus n starts at 100 + 2n s, at 10 frames a second, and a blank follows it.

    The responses, at 20 Hz, are the seconds since 100 and twice that. The treadmill, at 50 Hz, is the same time.
    """
    times = []
    for number, pixels in enumerate(stimuli):
        frames = len(pixels) if pixels.ndim == 3 else 1
        meta = {"modality": "video" if pixels.ndim == 3 else "image", "first_frame_idx": len(times)}
        meta |= {"num_frames": frames} | ({"tier": tiers[number]} if tiers else {})
        save(folder / f"screen/meta/{2 * number:05}.yml", meta)
        save(folder / f"screen/data/{2 * number:05}.npy", pixels)
        times += [100 + 2 * number + frame / 10 for frame in range(frames)]
        blank = {"modality": "blank", "first_frame_idx": len(times), "num_frames": 1}
        save(folder / f"screen/meta/{2 * number + 1:05}.yml", blank)
        times.append(101.5 + 2 * number)
    save(folder / "screen/meta.yml", {"modality": "screen"})
    save(folder / "screen/timestamps.npy", np.array(times))
    seconds = np.arange(40 * len(stimuli))[:, None] / 20
    write_device(folder / "responses", (seconds * [1, 2]).astype(np.float32), 20, start=100)
    write_device(folder / "treadmill", np.arange(100 * len(stimuli))[:, None] / 50, 50, start=100, mapped=False)
    return folder


def write_pictures(folder, name, images, responses):
    pictures = folder / "images" / f"images_{name}"
    pictures.mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(np.moveaxis(image, 0, -1)).save(pictures / f"image{number}.png")
    save(folder / "responses" / f"responses_{name}.npy", responses.T)
    return pictures
