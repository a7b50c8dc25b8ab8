"""After any change, a rerun equals a fresh run, and redoes only what the change touches."""

import inspect
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from types import CodeType

import pytest
import safetensors.torch
import torch
import transformers
from tiny_runs import RUN, scores, write_benchmark
from toys import CONTRAST

from dcs_fscil import run
from dcs_fscil.core.plug_ins import plug_in
from dcs_fscil.core.randomness import seeded
from dcs_fscil.core.records import read_record
from dcs_fscil.report.results import Run

pytestmark = pytest.mark.usefixtures("no_figures")
SHORT = RUN | {"data.sessions": 1}
EVERYTHING = {"base", "features", "generation", "tuning"}


def tiny(home, settings=None, arms="ncm,dcs", out="run"):
    return run("folder", home / out, data=home / "data", arms=arms, settings=SHORT | (settings or {}))


def entries(home):
    return {path: path.stat().st_mtime_ns for path in home.glob("run/stages/*/*")}


def redone(home, settings=None, arms="ncm,dcs"):
    """The kinds of work that a rerun does again. It must give what a fresh run gives."""
    before, again = entries(home), tiny(home, settings, arms)
    kinds = {path.parent.name for path, time in entries(home).items() if before.get(path) != time}
    assert scores(again) == scores(tiny(home, settings, arms, out="fresh"))
    shutil.rmtree(home / "fresh")
    return kinds


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("original")
    write_benchmark(home / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dcs_fscil.report.writer.FIGURES", {})
        tiny(home)
    return home


@pytest.fixture
def home(original, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return shutil.copytree(original, tmp_path, dirs_exist_ok=True)


def edit(monkeypatch, reference, old, new):
    """Change the source of one of the package's functions, as an export of its notebook would."""
    function = inspect.unwrap(plug_in(f"dcs_fscil.{reference}"))
    source = inspect.getsource(function)
    assert old in source
    module = Path(function.__code__.co_filename).read_text().replace(source, source.replace(old, new))
    code = compile(module, "edited", "exec")
    for name in function.__qualname__.split("."):
        (code,) = (each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize(
    ("reference", "old", "new", "kinds"),
    [
        (
            "classifier.objective:Objective.loss",
            '"""The loss',
            '# Why.\n        """Other prose. The loss',
            set(),
        ),
        ("report.metrics:session_accuracy", "100.0 *", "99.0 *", set()),
        ("classifier.pretrained:timm_model", "import timm", "import timm, json", set()),
        ("rewards.features:pammd", "-diversity *", "-9 * diversity *", {"generation"}),
        ("classifier.objective:Objective.loss", ".mean(1)", ".mean(1) * 2", EVERYTHING),
        ("data.augment:training_view", "< 0.5", "< 0.9", EVERYTHING),
    ],
)
def test_an_edit_of_the_package_costs_what_it_touches(home, monkeypatch, capsys, reference, old, new, kinds):
    edit(monkeypatch, reference, old, new)
    again, said = redone(home), capsys.readouterr().err
    assert kinds <= again and ("base" in again) == ("base" in kinds) and bool(again) == bool(kinds)
    assert (reference.replace(":", ".") in said) == bool(kinds)
    if "base" in kinds:
        assert said.index("It differs in") < said.index("training:")


def test_another_precision_redoes_everything_and_keeps_the_earlier_scores(home, monkeypatch, capsys):
    earlier, native = Run.open(home / "run").results, torch.cpu._is_avx512_bf16_supported()
    earlier.runs[0].accuracy[0] = 1.5  # so that they differ for certain
    (home / "run/results.json").write_text(earlier.model_dump_json())
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not native)
    assert redone(home) == EVERYTHING and "It differs in: precision." in capsys.readouterr().err
    assert [Run.open(folder).results for folder in home.glob("run/earlier/*")] == [earlier]


PLUG_INS = """
from pathlib import Path
import torch
import tiny_runs
from dcs_fscil.methods import NearestMean

FOLDER = Path(__file__).parent


def reward(images, names):
    return float((FOLDER / "weight").read_text()) * images[:, 0].mean((1, 2))


class Generator(tiny_runs.Colours):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.spread = float((FOLDER / "spread").read_text())


class Shifted(NearestMean):
    def add_means(self, session):
        super().add_means(session)
        self.classifier.prototypes.data[-1] *= -1
"""


@pytest.mark.parametrize(
    ("file", "old", "new"), [("weight", "50", "-50"), ("spread", "0.1", "0.3"), ("plug.py", ":, 0]", ":, 1]")]
)
def test_a_plug_in_s_code_and_the_files_it_reads_redo_generation_and_no_training(home, file, old, new):
    sys.modules.pop("plug", None)
    for name, text in {"plug.py": PLUG_INS, "weight": "50", "spread": "0.1"}.items():
        (home / name).write_text(text)
    settings = {"rewards.custom": "plug:reward", "generator.model": "plug:Generator"}
    (home / "run/results.json").unlink()
    first = tiny(home, settings)
    (home / file).write_text((home / file).read_text().replace(old, new))
    again = redone(home, settings)
    assert "generation" in again and "base" not in again and scores(Run.open(home / "run")) != scores(first)


READERS = """
from functools import cache
from pathlib import Path
import safetensors.torch
import torch
import tiny_runs
from dcs_fscil.methods import NearestMean, Needs, Objective
from dcs_fscil.methods.interface import tune_once

FOLDER = Path(__file__).parent / "files"


def number(name):
    return float((FOLDER / name).read_text())


@cache
def remembered():
    return float((FOLDER / "generator").read_text())


class Generator(tiny_runs.Colours):
    def predict(self, x, step, names):  # neither the first class nor the first step shows the file
        return super().predict(x, step, names) * (remembered() if step and "red" in names else 1)


class Compiled(tiny_runs.Colours):
    def predict(self, x, step, names):
        late = step and "red" in names
        scale = safetensors.torch.load_file(f"{FOLDER}/compiled")["scale"] if late else 1
        return super().predict(x, step, names) * scale


def reward(images, names):
    weight = float((FOLDER / "reward").read_text()) if "red" in names else 1
    return 50 * weight * images[:, 0].mean((1, 2))


class Scaled(torch.nn.Module):
    def forward(self, x):
        return x.flatten(1) + float((FOLDER / "backbone").read_text())


def backbone(channels):
    return torch.nn.Sequential(Scaled(), torch.nn.Linear(192, 6))


class Loss(Objective):
    def loss(self, features, labels):
        return number("objective") * super().loss(features, labels)


class OwnLoss(NearestMean):
    @classmethod
    def needs(cls, settings):
        return Needs(objective=Loss)


def flip(classifier):
    classifier.prototypes.data[-1] *= number("method")


class Tuning(NearestMean):
    def learn(self, session):
        super().learn(session)
        tune_once(self.cache, flip, self.classifier)
"""


@pytest.mark.parametrize(
    ("file", "arms", "settings", "kind"),
    [
        ("generator", "dcs", {"generator.model": "readers:Generator"}, "generation"),
        ("compiled", "dcs", {"generator.model": "readers:Compiled"}, "generation"),
        ("reward", "dcs", {"rewards.custom": "readers:reward"}, "generation"),
        ("backbone", "ncm", {"model.backbone": "readers:backbone"}, "base"),
        ("objective", "readers:OwnLoss", {}, "base"),
        ("method", "readers:Tuning", {}, "tuning"),
    ],
)
def test_a_file_that_is_read_during_the_work_counts_by_its_contents(home, capsys, file, arms, settings, kind):
    def write(name, value):
        (home / "files").mkdir(exist_ok=True)
        content = (
            safetensors.torch.save({"scale": torch.tensor(value)}) if name == "compiled" else b"%f" % value
        )
        (home / "files" / name).write_bytes(content)

    sys.modules.pop("readers", None)
    (home / "readers.py").write_text(READERS)
    (home / "run/results.json").unlink()
    write(file, 1.0)
    settings = settings | {"data.sessions": 2}
    first = tiny(home, settings, arms)

    write(file, 1.0)
    write("unread", 2.0)
    before = entries(home)
    assert scores(tiny(home, settings, arms)) == scores(first) and entries(home) == before

    write(file, -1.0)
    (home / "files" / file).read_bytes()  # another reader must not hide that the plug-in's copy is old
    again = redone(home, settings, arms)
    assert kind in again and ("base" in again) == (kind == "base")
    assert scores(Run.open(home / "run")) != scores(first)
    assert f"the contents of {home / 'files' / file}" in capsys.readouterr().err


def test_a_subclass_gets_its_own_figures_and_shares_the_base_model(home):
    sys.modules.pop("plug", None)
    (home / "plug.py").write_text(PLUG_INS)
    assert not redone(home, arms="ncm,dcs,plug:Shifted")
    ncm, _, shifted = Run.open(home / "run").results.runs
    assert shifted.accuracy[0] < ncm.accuracy[0]


def test_a_local_model_is_known_by_its_weights(home):
    def save(seed):
        config = transformers.Dinov2Config(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=4
        )
        with seeded(seed):
            transformers.Dinov2Model(config).save_pretrained(home / "model")
        transformers.BitImageProcessor().save_pretrained(home / "model")

    settings = {"model.backbone": f"transformers:{home / 'model'}"}
    shutil.rmtree(home / "run")
    save(0)
    tiny(home, settings, "ncm")
    assert not redone(home, settings, "ncm")
    save(1)
    assert redone(home, settings, "ncm") == {"features"}


COMPUTED_BY = {
    "train_epoch": ("base", "tuning"),
    "_stage_means": ("features",),
    "draw_batch": ("generation",),
    "_changes": ("tuning",),
    "measure_bandwidth": ("tuning",),
}
RESULT_IS_IN_THE_KEY = ("dcs_fscil.data.names.", "dcs_fscil.diffusion.drawing.SourceSettings.words")


def test_every_function_that_runs_while_an_entry_is_computed_is_in_its_key(home):
    """The key comes from reading code. This watches the code run."""
    ran, inside = defaultdict(set), []

    def watch(frame, event, argument):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if event == "return" and inside and inside[-1] is frame:
            inside.pop()
        elif event == "call" and module.startswith("dcs_fscil.") and Path(code.co_filename).exists():
            inside.extend([frame] * (code.co_name in COMPUTED_BY))
            if inside:
                ran[inside[-1].f_code.co_name].add(f"{module}.{code.co_qualname.partition('.<locals>')[0]}")

    shutil.rmtree(home / "run")
    sys.setprofile(watch)
    try:
        tiny(home, {"training.contrast": CONTRAST, "savc.epochs": 1}, arms="dcs,savc")
    finally:
        sys.setprofile(None)
    assert ran.keys() == COMPUTED_BY.keys()
    for root, kinds in COMPUTED_BY.items():
        paths = [path for kind in kinds for path in home.glob(f"run/stages/{kind}/*")]
        keyed = {name for path in paths for name in read_record(path, notes_only=True).notes["made_from"]}
        assert not {name for name in ran[root] - keyed if not name.startswith(RESULT_IS_IN_THE_KEY)}, root
