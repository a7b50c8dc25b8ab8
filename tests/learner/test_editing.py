"""With a frozen backbone, a model is a function of its labelled photos."""

import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tiny_runs import BASE, FROZEN, GENERATION, LATER, as_options, contents, disk_full, write_photos

from dcs_fscil import Learner
from dcs_fscil.classifier.model import Classifier
from dcs_fscil.cli import main
from dcs_fscil.core.errors import UserError
from dcs_fscil.experiment.config import configure_learner

PHOTOS = np.random.default_rng(0).integers(0, 256, (24, 4, 4, 3), dtype=np.uint8)
LABELS = np.array(["blue"] * 14 + ["gold"] * 7 + ["green"] * 2 + ["red"])
PROBES = np.random.default_rng(1).integers(0, 256, (20, 4, 4, 3), dtype=np.uint8)
ARMS = ["lda", "ncm", "plus"]


def frozen(arm="lda", **changes):
    return Learner(configure_learner(None, FROZEN | {"arms": arm} | changes))


def assert_alike(first, second):
    assert first.counts == second.counts
    ours, theirs = (each.probabilities(next(each.encoded(list(PROBES)))[1]) for each in (first, second))
    torch.testing.assert_close(
        ours, theirs, atol=5e-3, rtol=0
    )  # the backbone's rounding varies with the batch
    assert first.known.confidence.threshold == pytest.approx(second.known.confidence.threshold, abs=1e-4)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "base", BASE)


@pytest.fixture
def encoded(monkeypatch):
    """The sizes of the batches that reach the backbone."""
    sizes, read = [], Classifier.map
    monkeypatch.setattr(Classifier, "map", lambda *given: sizes.append(len(given[2])) or read(*given))
    return sizes


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize("generation", [{}, GENERATION])
@settings(max_examples=3)
@given(order=st.permutations(range(24)), cuts=st.sets(st.integers(1, 23), min_size=1, max_size=3))
def test_neither_order_nor_the_number_of_calls_matters(arm, generation, order, cuts):
    learner = frozen(arm, **generation)
    for part in np.split(np.array(order), sorted(cuts)):
        learner.learn(PHOTOS[part], LABELS[part])
    assert_alike(learner, frozen(arm, **generation).learn(PHOTOS, LABELS))


@pytest.mark.parametrize("arm", ARMS)
def test_every_edit_gives_the_model_that_was_right_from_the_start(arm, capsys):
    wrong = np.array(["gold", *LABELS[1:14], *["gold"] * 4, *["golden"] * 3, "gren", "gren", "rde"])
    frozen(arm).learn([*PHOTOS, *PROBES[:3]], [*wrong, "blue", "junk", "junk"]).save("model")
    learner = Learner.load("model").learn(PHOTOS[[0, 21, 22]], LABELS[[0, 21, 22]])
    assert "Moved from 'gold' to 'blue'" in capsys.readouterr().err and "gren" not in learner.names
    learner.rename("golden", "gold").rename("rde", "red").forget(PROBES[0], classes="junk").save("model")
    assert_alike(Learner.load("model"), frozen(arm).learn(PHOTOS, LABELS))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda each: each.learn(PHOTOS[[0, 0]], ["a", "b"]),
            "photo 1: in 'b', but the same photo is in 'a'",
        ),
        (lambda each: each.learn(PROBES[:1], ["Blue "]), "differ only in case"),
        (lambda each: each.learn(PROBES[:1], [" "]), "cannot name a class"),
        (lambda each: each.rename("gold", "BLUE"), "differ only in case"),
        (lambda each: each.rename("gld", "x"), "Did you mean 'gold'"),
        (lambda each: each.forget([PHOTOS[0], PROBES[0]]), "photo 1: not a photo that"),
        (lambda each: each.forget(classes=each.names), "no photos"),
        (lambda each: each.forget(), "Name the photos"),
    ],
)
def test_a_refused_edit_changes_nothing(edit, message):
    before = (learner := frozen().learn(PHOTOS, LABELS)).known
    with pytest.raises(UserError, match=message):
        edit(learner)
    assert learner.known is before


def test_the_commands_say_what_they_changed(tmp_path, capsys):
    assert main(["learn", "model", "base", *as_options(FROZEN)]) == 0
    (tmp_path / "base/blue").rename(tmp_path / "base/Blue")
    (tmp_path / "base/gold/a0.png").rename(tmp_path / "base/green/moved.png")
    (tmp_path / "base/gold/a1.png").unlink()
    capsys.readouterr()
    for command in (
        "learn model base",
        "forget model base/gold/a1.png --class Blue",
        "rename model gold green",
    ):
        assert main(command.split()) == 0
    said = capsys.readouterr().err.splitlines()
    assert said[1].startswith("Moved from 'blue' to 'Blue': a0.png") and said[2:] == [
        "Moved from 'gold' to 'green': moved.png.",
        "  Blue: 10 photos, new",
        "  blue: gone",
        "  gold: 9 photos, was 10",
        "  green: 11 photos, was 10",
        "Learned 0 new images. model knows 3 classes.",
        "  Blue: gone",
        "  gold: 8 photos, was 9",
        "Forgot 11 photos. model knows 2 classes.",
        "  gold: gone",
        "  green: 19 photos, was 11",
        "Merged 'gold' into 'green'. model knows 1 class.",
    ]


def test_a_known_photo_is_not_encoded_again_even_in_another_format(tmp_path, encoded):
    learner = frozen().learn("base")
    Image.open("base/blue/a0.png").save("base/blue/copy.bmp")
    learner.learn(write_photos(tmp_path / "base", ["red"], count=2))
    assert encoded == [30, 2] and learner.counts["blue"] == 10


def test_a_stopped_learn_keeps_its_features_even_if_the_folder_changes(tmp_path, encoded):
    assert main(["learn", "model", "base", *as_options(FROZEN)]) == 0
    before = (tmp_path / "model/model.safetensors").read_bytes()
    write_photos(tmp_path / "more", LATER, count=40)
    with disk_full(after=2):
        assert main(["learn", "model", "more"]) == 2
    assert (tmp_path / "model/model.safetensors").read_bytes() == before
    write_photos(tmp_path / "more", ["black"], count=1)
    encoded.clear()
    assert main(["learn", "model", "more"]) == 0
    assert encoded == [81 - 64] and list(contents(tmp_path / "model")) == ["model.safetensors"]
    assert_alike(Learner.load("model"), frozen().learn("base").learn("more"))


def test_a_pool_is_used_and_is_not_needed_again(tmp_path):
    pool = {"generator.kind": "folder", "generator.model": "pool"}
    write_photos(tmp_path / "pool", LATER, batch="pool")
    write_photos(tmp_path / "later", LATER, count=1)
    learner = frozen(**pool).learn("base").learn("later")
    assert learner.known.pools.keys() == set(LATER)
    assert not torch.allclose(learner.method.weights, frozen().learn("base").learn("later").method.weights)
    with pytest.raises(UserError, match="no folder for 'white'"):
        learner.learn(write_photos(tmp_path / "other", ["white"], count=1))
    learner.save("model")
    shutil.rmtree("pool")
    assert_alike(Learner.load("model").learn("base").rename("red", "rose").rename("rose", "red"), learner)


def test_a_gpu_s_own_generator_is_asked_only_for_small_classes(monkeypatch):
    def as_if_on_a_gpu(config, device):
        colours = config.generator.model_copy(update={"kind": "custom", "model": "tiny_runs:Colours"})
        return config.model_copy(update={"generator": colours})

    for module in ("sessions", "resources"):
        monkeypatch.setattr(f"dcs_fscil.learner.{module}.for_device", as_if_on_a_gpu)
    learner = frozen(**GENERATION | {"generator.kind": "auto"}).learn(PHOTOS[10:], LABELS[10:])
    assert learner.known.pools.keys() == {"blue", "green", "red"}
    assert learner.learn(PHOTOS, LABELS).known.pools.keys() == {"green", "red"}


def test_a_trained_backbone_allows_a_new_name_and_explains_the_rest(tmp_path):
    learner = frozen("ncm", **{"training.epochs": 1}).learn("base").rename("blue", "navy")
    (tmp_path / "base/blue").rename(tmp_path / "base/navy")
    assert learner.learn("base").counts == {"navy": 10, "gold": 10, "green": 10}
    edits = [
        lambda: learner.rename("navy", "gold"),
        lambda: learner.forget(classes="gold"),
        lambda: learner.learn(["base/navy/a0.png"], ["gold"]),
        lambda: learner.predict("base", unknown=True),
    ]
    for edit in edits:
        with pytest.raises(UserError, match="Learn the photos again into a new folder"):
            edit()


def test_each_photo_is_decoded_from_its_file_once(monkeypatch):
    opened, open_image = [], Image.open
    monkeypatch.setattr(
        Image, "open", lambda file, **options: opened.append(file) or open_image(file, **options)
    )
    frozen().learn("base")
    assert len(opened) == 30


def test_a_moved_file_is_forgotten_even_if_pillow_now_decodes_it_otherwise(tmp_path, monkeypatch):
    learner = frozen().learn(write_photos(tmp_path / "photos", BASE, count=2))
    moved = (tmp_path / "photos/blue/a0.png").rename(tmp_path / "moved.png")
    monkeypatch.setattr("dcs_fscil.data.images.decode", lambda *arguments: np.zeros((3, 8, 8), np.uint8))
    assert learner.forget([moved]).counts == {"blue": 1, "gold": 2, "green": 2}
