"""time_photos.py BIRDS100 OUT.json: time `learn` and `predict` beside a plain transformers loop.

Run it on an idle machine. It takes about seven minutes on two cores.
"""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import snapshot_download
from PIL import Image

SMALL, LARGE = 200, 48
COMMAND = str(Path(sys.executable).with_name("dcs-fscil"))

# Both programs print the seconds that they spent on the photos, with their models already loaded.
PLAIN_LOOP = """
import pathlib, sys, time, torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel
processor, model = (
    kind.from_pretrained("facebook/dinov2-small", local_files_only=True)
    for kind in (AutoImageProcessor, AutoModel)
)
start, files = time.perf_counter(), sorted(pathlib.Path(sys.argv[1]).glob("*/*"))
with torch.inference_mode():
    for first in range(0, len(files), 16):
        images = [Image.open(file).convert("RGB") for file in files[first : first + 16]]
        model(**processor(images, return_tensors="pt"))
print(time.perf_counter() - start)
"""
FROM_PYTHON = """
import sys, time, pandas
from dcs_fscil import Learner
learner = Learner.load(sys.argv[2])
for call in (learner.predict, learner.learn):
    start = time.perf_counter()
    call(sys.argv[1])
    print(time.perf_counter() - start)
"""


def timed(*command: str | Path) -> list[float]:
    """The seconds that `command` took, and then those that it printed."""
    start = time.perf_counter()
    output = subprocess.check_output(command, text=True)
    seconds = time.perf_counter() - start
    return [seconds, *map(float, output.split())] if "-c" in command else [seconds]


def write_photos(birds: Path, home: Path) -> None:
    classes = sorted((birds / "train").iterdir())[:10]
    files = [
        file for group in zip(*(sorted(each.iterdir()) for each in classes), strict=False) for file in group
    ]
    for kind, chosen in {"few": files[:10], "small": files[10 : 10 + SMALL], "large": files[:LARGE]}.items():
        for file in chosen:
            (home / kind / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, home / kind / file.parent.name)
    # Noise gives the enlarged photos the file size of a camera's, about 2 MB.
    noise = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 3), dtype=np.int16)
    for file in (home / "large").glob("*/*"):
        pixels = np.asarray(Image.open(file).convert("RGB").resize((4000, 3000))) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)


def row(
    what: str, method: str, ours: Iterable[float], plain: Iterable[float] | None = None, unit: str = "s"
) -> dict:
    def series(name: str, values: Iterable[float]) -> dict:
        return {"name": name, "values": [round(float(value), 2) for value in values]}

    sides = {"ours": series("ours", ours), "baseline": None if plain is None else series("plain loop", plain)}
    return {"what": what, "method": method, "unit": unit} | sides


def one_round(folder: Path, model: Path) -> list[float]:
    """Seconds of the plain loop, whole and loaded; then of `predict` and `learn`, by command and loaded."""
    with tempfile.TemporaryDirectory() as new_model:
        return [
            *timed(sys.executable, "-c", PLAIN_LOOP, folder),
            *timed(COMMAND, "predict", model, folder),
            *timed(COMMAND, "learn", new_model, folder),
            *timed(sys.executable, "-c", FROM_PYTHON, folder, model)[1:],
        ]


def measure(home: Path) -> list[dict]:
    model, rows = home / "model", []
    timed(COMMAND, "learn", model, home / "few")
    for kind, photos in {"small": "photos of 227 px", "large": "JPEGs of 12 megapixels"}.items():
        count = len(list((folder := home / kind).glob("*/*")))
        whole, plain, *ours = np.array([one_round(folder, model) for _ in range(3)]).T
        for name, command, call in zip(("predict", "learn"), ours[:2], ours[2:], strict=True):
            how = f"dcs-fscil {name} on {photos}. Start-up is included on both sides."
            rows.append(row(f"{name} {count} {kind} photos", how, command, whole))
            how = f"Learner.{name} on the same photos. Both models are already loaded."
            rows.append(row("The same, from Python", how, count / call, count / plain, "images/s"))
    one = min(home.glob("small/*/*"))
    for what, command in {"predict one photo": ("predict", model, one), "info": ("info", model)}.items():
        seconds = [timed(COMMAND, *command)[0] for _ in range(3)]
        rows.append(row(what, f"dcs-fscil {command[0]}, start-up included.", seconds))
    return rows


if __name__ == "__main__":
    # The plain loop needs the configuration files too, which `learn` does not fetch.
    snapshot_download("facebook/dinov2-small", allow_patterns=["*.json", "*.safetensors"])
    with tempfile.TemporaryDirectory() as temporary:
        write_photos(Path(sys.argv[1]), Path(temporary))
        rows = measure(Path(temporary))
    hardware = f"CPU ({platform.machine()}, {psutil.cpu_count()} threads)"
    versions = {name: version(name) for name in ("dcs_fscil", "torch", "transformers", "pillow")}
    record = {"format": 1, "hardware": hardware, "versions": versions, "rows": rows}
    Path(sys.argv[2]).write_text(json.dumps(record, indent=1) + "\n")
