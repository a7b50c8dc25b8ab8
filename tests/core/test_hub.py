import pytest
from fake_hub import fake_hub, refusing, serving, unreachable
from huggingface_hub import constants

from dcs_fscil.core.errors import UserError
from dcs_fscil.core.hub import cache_first, check_model, model_errors


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (refusing(401, "GatedRepo"), "Accept its licence at https://huggingface.co/some/model"),
        (refusing(403, "GatedRepo"), "is gated"),
        (refusing(401), "neither a folder nor a model"),
        (refusing(404, "RepoNotFound"), "neither a folder nor a model"),
        (refusing(403), "HTTP 403"),
        (refusing(503), "HTTP 503"),
        (serving({}), "lacks .*config.json"),
        (unreachable, "cannot be reached"),
    ],
)
def test_each_failure_has_its_own_advice(tmp_path, answer, advice):
    with fake_hub(tmp_path, answer), pytest.raises(UserError, match=advice):
        check_model("some/model")


def test_a_cached_model_needs_no_network(tmp_path):
    with fake_hub(tmp_path, serving({"config.json": b"{}"})):
        fetched = check_model("some/model")
    with fake_hub(tmp_path, unreachable):
        assert check_model("some/model") == fetched
    assert fetched.read_bytes() == b"{}"


@pytest.mark.parametrize("library", ["diffusers", "transformers"])
def test_the_reason_is_found_beneath_a_library_s_own_error(tmp_path, library):
    module = pytest.importorskip(library)
    load = module.DDIMScheduler.load_config if library == "diffusers" else module.AutoConfig.from_pretrained
    gated = fake_hub(tmp_path, refusing(401, "GatedRepo"))
    with gated, pytest.raises(UserError, match="is gated"), model_errors("some/model"):
        load("some/model")


def test_a_bug_is_not_passed_off_as_the_user_s():
    with pytest.raises(ZeroDivisionError), model_errors("some/model"):
        _ = 1 / 0


@pytest.mark.parametrize("fault", [OSError, ValueError, TypeError])
def test_a_partly_cached_model_is_completed_whatever_its_loader_raises(fault, monkeypatch):
    def load():
        if constants.HF_HUB_OFFLINE:
            raise fault("the vocabulary is missing")
        return "whole"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert cache_first("some/model", load) == "whole"
