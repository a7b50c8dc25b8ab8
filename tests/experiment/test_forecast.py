"""The forecast, on a clock that only the networks move."""

import pytest
import torch
from tiny_runs import RUN, scores, write_benchmark

from dcs_fscil import run
from dcs_fscil.core.plug_ins import plug_in
from dcs_fscil.experiment import forecast, runner

pytestmark = pytest.mark.usefixtures("no_figures")
TRAINING, PREDICTION = 7.0, 1000.0  # seconds for one input value, and for one image


@pytest.fixture
def clock(monkeypatch):
    generator = plug_in("tiny_runs:Colours")  # as a run finds it, even if it has been imported anew
    spent, predict = {"base training": 0.0, "generation": 0.0}, generator.predict

    def timed(self, x, step, names):
        spent["generation"] += PREDICTION * len(x)
        return predict(self, x, step, names)

    def count(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3 and module.training:
            spent["base training"] += TRAINING * inputs[0].numel()

    monkeypatch.setattr(generator, "predict", timed)
    monkeypatch.setattr(forecast, "time", type("Clock", (), {"perf_counter": lambda: sum(spent.values())}))
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield spent


def test_the_forecast_is_what_the_run_then_spends_and_changes_no_score(tmp_path, monkeypatch, clock, capsys):
    def tiny(out):
        settings = RUN | {"update.epochs": 0, "training.epochs": 2, "training.early_sides": "4"}
        return run(
            "folder", tmp_path / out, data=tmp_path, arms="unguided,dcs", seeds="0,1", settings=settings
        )

    def noted(*arguments):
        foreseen.update(forecast.forecast(*arguments))
        before.update(clock)
        return foreseen

    write_benchmark(tmp_path)
    plain, foreseen, before = tiny("short"), {}, {}
    assert "will take" not in capsys.readouterr().err
    monkeypatch.setattr(runner, "is_long", lambda *arguments: True)
    monkeypatch.setattr(runner, "forecast", noted)
    assert scores(tiny("long")) == scores(plain)
    for part in clock:
        assert foreseen[part] == pytest.approx(clock[part] - before[part], rel=0.02)
    said = capsys.readouterr().err
    assert said.index("the whole run will take") < said.index("training:") < said.index("remaining seeds")
