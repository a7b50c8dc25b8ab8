"""Made-up photos, a generator and a reward, with which a whole run takes a second or two."""

import errno
import itertools
import os
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageColor

from dcs_fscil.diffusion.generator import flow_schedule

BASE, LATER = ("blue", "gold", "green"), ("orchid", "red")
NETWORK = {
    "data.size": 8,
    "model.crop": 8,
    "model.backbone": "digits-net",
    "training.epochs": 2,
    "training.batch": 8,
    "training.rate": 0.02,
    "training.augmentation.shift": 1,
}
FROZEN = NETWORK | {"training.epochs": 0, "generator.kind": "none"}
GENERATION = {
    "generator.kind": "custom",
    "generator.model": "tiny_runs:Colours",
    "generator.steps": 2,
    "sampler.particles": 2,
    "counts.base": 2,
    "counts.new": 2,
    "counts.old": 1,
    "update.epochs": 1,
    "plus.pool": 4,
}
RUN = NETWORK | GENERATION | {"data.base_classes": 3, "data.ways": 1, "data.shots": 3}


class Colours:
    """The exact denoiser for noisy squares of the colour that a class is named after."""

    shape, spread = (3, 8, 8), 0.1

    def __init__(self, settings, names, device):
        self.schedule, self.device = flow_schedule(torch.linspace(1, 0, settings.steps + 1)), device

    def predict(self, x, step, names):
        signal, noise = self.schedule.level(step)
        mean = x.new_tensor([ImageColor.getrgb(name) for name in names])[..., None, None] / 255
        return mean + signal * self.spread**2 / ((signal * self.spread) ** 2 + noise**2) * (x - signal * mean)

    def decode(self, clean):
        return clean.clamp(0, 1)


def pixels(channels):
    return torch.nn.Flatten()


def brightness(images, names):
    return images.mean((1, 2, 3))


def write_photos(folder, colours, count=10, batch="a"):
    """`folder/COLOUR/` for each colour, or for each name and colour of a mapping. Each `batch` differs."""
    for name, colour in (colours if isinstance(colours, dict) else {c: c for c in colours}).items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            noise = np.array(list(random.Random(f"{colour}{batch}{number}").randbytes(192))).reshape(8, 8, 3)
            # Not `Image.blend`, whose rounding differs between versions: the fixtures know these pixels.
            pixels = (7 * np.array(ImageColor.getrgb(colour)) + 3 * noise) // 10
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{batch}{number}.png")
    return folder


def write_benchmark(root):
    """Data for the `folder` preset."""
    write_photos(root / "train", BASE + LATER)
    write_photos(root / "test", BASE + LATER, count=4, batch="test")
    return root


def as_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def contents(folder):
    """Every file's bytes, apart from the lock."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def scores(run):
    """All of a run's results but the times."""
    return [each.model_dump(exclude={"seconds"}) for each in run.results.runs]


@contextmanager
def disk_full(after=0):
    """Only the first `after` files reach the disk."""
    written = itertools.count()

    def fsync(descriptor):
        if next(written) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch("os.fsync", fsync):
        yield
