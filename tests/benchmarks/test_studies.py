import dataclasses

import numpy as np
import pytest

import keras_vit as kv
from benchmarks.studies import figures, running, tables
from benchmarks.studies.__main__ import run_study
from tests.tiny import TINY_VIT, pixels


@pytest.mark.one_backend
def test_the_paper_scale_runs_cost_what_table_6_says():
    cost = {
        run.name: kv.models.cost(run.config).training_flops(303e6 * run.pretraining.epochs) / 1e18
        for run in tables.TABLES["compute"]["paper"]()
    }
    assert len(cost) == 18
    printed = {"ViTB16-7": 224, "ViTH14-14": 4262, "R50ViTL32-7": 246, "BiTR200x3-14": 3306}
    assert {name: cost[name] for name in printed} == pytest.approx(printed, rel=0.04)
    for presets in tables.TABLES.values():
        for runs in (table() for table in presets.values()):
            assert len({run.name for run in runs}) == len(runs)
            assert all((run.pretraining or run.fine_tuning).configure(run.config) for run in runs)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("study", list(tables.TABLES))
def test_a_study_ends_in_its_plot_and_is_not_run_twice(study, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    data = running.Data(
        *(kv.data.from_arrays(pixels((16, 16), 20, seed=x), np.arange(20) % 2) for x in range(4))
    )
    runs = [
        dataclasses.replace(
            tables.with_settings(run, epochs=1, batch_size=10), config=TINY_VIT, evaluations=1
        )
        for run in tables.TABLES[study]["small"]()[:3]
    ]
    first = run_study(study, runs[:2], data, 1, str(tmp_path))  # As before the study got another model.
    rows = run_study(study, runs, data, 1, str(tmp_path))
    sizes = {"data_size": [1, 2, 6], "compute": [20, 20, 20], "masked": [0, 20, 20]}
    assert [row["seeds"][0]["images"] for row in rows] == sizes[study]
    assert (tmp_path / "plot.png").read_bytes()[1:4] == b"PNG" and runs[0].name in figures.table(rows)
    monkeypatch.setattr(running, "carry_out", lambda *_: pytest.fail("A finished run was repeated."))
    assert run_study(study, runs[:2], data, 1, str(tmp_path)) == first == rows[:2]
    assert run_study(study, runs, data, 1, str(tmp_path)) == rows
    with pytest.raises(ValueError, match="holds a run with other settings"):
        run_study(study, [dataclasses.replace(runs[2], shots=3)], data, 1, str(tmp_path))
