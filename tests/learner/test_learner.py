import json

import pytest
import safetensors.torch
import torch
from tiny_runs import BASE, GENERATION, LATER, NETWORK, contents, disk_full, write_photos

from dcs_fscil import Learner
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.settings import ARMS
from dcs_fscil.experiment.config import configure_learner
from dcs_fscil.learner.model_header import MODEL_FILE, metadata, read_header, sealed
from dcs_fscil.learner.resources import open_resources

CONTRAST = {"training.contrast": {"global_weight": 0.2, "queue": 16}, "savc.epochs": 1}


def tiny(arm="plus", cache=None, **settings):
    chosen = NETWORK | GENERATION | {"arms": arm} | (CONTRAST if arm == "savc" else {})
    config = configure_learner(None, chosen | settings)
    return Learner(config, open_resources(config, cache))


def assert_same(first, second):
    assert first.names == second.names
    torch.testing.assert_close(first.method.state_dict(), second.method.state_dict(), rtol=0, atol=0)


@pytest.fixture
def base(tmp_path):
    return write_photos(tmp_path / "base", BASE)


@pytest.fixture
def later(tmp_path):
    write_photos(tmp_path / "later", LATER[:1], count=1)
    return write_photos(tmp_path / "later", LATER[1:], count=3)


@pytest.mark.parametrize("arm", [arm for arm in ARMS if arm not in ("class-name", "plus-names")])
def test_a_loaded_model_goes_on_exactly_as_the_original(tmp_path, base, later, arm):
    learner = tiny(arm).learn(base)
    learner.save(tmp_path / "model")
    twin = Learner.load(tmp_path / "model", allow="tiny_runs:Colours").learn(later)
    assert_same(twin, learner.learn(later))
    twin.save(tmp_path / "model")
    assert Learner.load(tmp_path / "model").predict(tmp_path).equals(learner.predict(tmp_path))


def test_new_photos_of_all_classes_are_recognised(tmp_path, base, later):
    learner = tiny().learn(base).learn(later)
    table = learner.predict(write_photos(tmp_path / "new", BASE + LATER, count=1, batch="new"))
    assert table.label.tolist() == [*BASE, *LATER] and table.score.between(1 / 5, 1).all()


def test_a_known_class_gains_only_the_photos_that_are_new(tmp_path, base):
    learner = tiny("ncm", **{"training.epochs": 0}).learn(base).learn(base)
    assert learner.sessions == 1
    learner.learn(write_photos(base, ["gold"], count=3, batch="more"))
    assert learner.names == BASE and learner.method.counts.tolist() == [10, 13, 10]
    at_once = tiny("ncm", **{"training.epochs": 0}).learn(base)
    torch.testing.assert_close(
        learner.method.class_vectors(), at_once.method.class_vectors(), rtol=0, atol=2e-3
    )


@pytest.mark.parametrize("arm", ["dcs", "plus"])
def test_a_session_that_fails_halfway_leaves_the_learner_as_it_was(tmp_path, base, later, arm):
    learner, unbroken = tiny(arm, tmp_path / "stages").learn(base), tiny(arm).learn(base)
    with disk_full(after=2), pytest.raises(UserError, match="No space"):
        learner.learn(later)
    assert_same(learner, unbroken)
    assert_same(learner.learn(later), unbroken.learn(later))
    assert learner.known.history == unbroken.known.history


def test_saving_never_loses_what_another_learner_added(tmp_path, base, later):
    stale = tiny().learn(base)
    stale.save(tmp_path / "model")
    Learner.load(tmp_path / "model", allow="tiny_runs:Colours").learn(later).save(tmp_path / "model")
    before = contents(tmp_path / "model")
    with pytest.raises(UserError, match="another model, or a later one"):
        stale.save(tmp_path / "model")
    assert contents(tmp_path / "model") == before


def test_an_empty_learner_says_so(tmp_path, base):
    for call in (lambda: tiny().predict(base), lambda: tiny().save(tmp_path / "model")):
        with pytest.raises(UserError, match="learned nothing"):
            call()
    assert not (tmp_path / "model").exists()


def rewrite(folder, tensors, notes):
    (folder / MODEL_FILE).write_bytes(sealed(safetensors.torch.save(tensors, metadata(notes))))


def test_loading_and_predicting_need_no_plug_in_and_no_starting_weights(tmp_path, base):
    tiny().learn(base).save(tmp_path)
    header = read_header(tmp_path)
    text = (
        json.dumps(header.notes)
        .replace("tiny_runs:", "absent:")
        .replace('"weights": null', '"weights": "absent"')
    )
    assert text.count("absent") == 2
    rewrite(tmp_path, safetensors.torch.load(header.content), json.loads(text))
    assert len(Learner.load(tmp_path).predict(base)) == 30


def test_what_is_no_model_of_this_version_is_refused(tmp_path, base):
    with pytest.raises(UserError, match="There is no model"):
        Learner.load(tmp_path)
    tiny().learn(base).save(tmp_path)
    notes, tensors = read_header(tmp_path).notes, safetensors.torch.load_file(tmp_path / MODEL_FILE)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for parts, message in [
        ((tensors, {}), "no model that this version knows"),
        ((tensors, notes | {"config": {"novelty": 1}}), "upgrade"),
        (({"photos": tensors["photos"]}, notes), "does not fit digits-net"),
    ]:
        rewrite(tmp_path, *parts)
        with pytest.raises(UserError, match=message):
            Learner.load(tmp_path)


def test_names_stay_text_in_jupyter(tmp_path):
    learner = tiny("ncm").learn(write_photos(tmp_path, {"<b>$5": "red", "a&b": "blue"}, count=2))
    assert "<code>&lt;b&gt;$5, a&amp;b</code>" in learner._repr_html_()
