"""Run one of the paper's studies. The same command again continues it, and --seeds and --series may change.

python -m benchmarks.studies --study=data_size --data=cifar10.npz --transfer=cifar100.npz --run_dir=run

data_size is section 4.3, compute 4.4 and masked 4.6. The folder gets results.json, the logs and plot.png.
"""

from __future__ import annotations

import functools
import json
import os
import sys

from absl import app, flags

import keras_vit as kv
from benchmarks.studies import figures, running, tables
from keras_vit._utils.checks import check_choice
from keras_vit.devices import collectives
from keras_vit.inspection import plots
from keras_vit.storage.folder import Folder
from keras_vit.storage.run import Run
from keras_vit.training.engine import manifest
from keras_vit.training.workflows.results import Ledger


def run_study(
    study: str, runs: list[tables.Run], data: running.Data, seeds: int, run_dir: str
) -> figures.Rows:
    plots.new_figure(1, 1)  # A missing matplotlib is reported now, and not at the end.
    sets = {name: part and part.fingerprint() for name, part in vars(data).items()}
    rows: figures.Rows = [{"name": run.name, "series": run.series, "seeds": []} for run in runs]
    # A folder may hold other runs than these, but a run that it has must be the same.
    known, wanted = Run(run_dir).read().settings.get("runs", {}), {run.name: run for run in runs}
    settings = manifest.plain({"data": sets, "runs": known | wanted})
    with Ledger.at(run_dir, study, settings, added=[f"runs.{n}" for n in wanted if n not in known]) as ledger:
        # Seed by seed, so that a study cut short has whole curves.
        for seed in range(seeds):
            for run, row in zip(runs, rows, strict=True):
                key = f"{run.name}/seed_{seed}"
                row["seeds"].append(ledger.result(key, functools.partial(running.carry_out, run, data, seed)))
                print(key, row["seeds"][-1], file=sys.stderr)
        measure = "Fine-tuned accuracy" if runs[0].fine_tuning else f"Linear {runs[0].shots}-shot accuracy"
        if collectives.is_chief():
            with Folder(run_dir).writing("plot.png") as path:
                figures.plot(study, rows, measure).savefig(path, dpi=120)
    return rows


def main(_: list[str]) -> None:
    options = flags.FLAGS
    if options.layout or options.tpu:
        kv.training.distribute(options.layout or "data", tpu=options.tpu)
    runs = tables.TABLES[options.study][options.preset]()
    if options.accumulate > 1:
        runs = [tables.with_settings(run, accumulate=options.accumulate) for run in runs]
    try:
        for series in options.series:
            check_choice("--series", series, tuple(dict.fromkeys(run.series for run in runs)))
        runs = [run for run in runs if run.series in options.series or not options.series]
        train, test = running.read(options.transfer, validation=0.2)
        assert test is not None
        data = running.Data(*running.read(options.data), train, test)
        seeds = options.seeds or (3 if options.preset == "small" else 1)
        rows = run_study(options.study, runs, data, seeds, os.path.expanduser(options.run_dir))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    print(json.dumps(rows, indent=2) if options.json else figures.table(rows))


if __name__ == "__main__":
    flags.DEFINE_enum("study", None, list(tables.TABLES), "Which study.", required=True)
    flags.DEFINE_enum("preset", "small", ["small", "paper"], "32-pixel models for a CPU, or the paper's.")
    flags.DEFINE_string("data", None, "To pre-train on: an .npz, folder, CSV or TFDS name.", required=True)
    flags.DEFINE_string("transfer", None, "To score on; the paper uses imagenet2012.", required=True)
    flags.DEFINE_string("run_dir", None, "A folder or gs:// path.", required=True)
    flags.DEFINE_integer(
        "seeds", None, "Of each run; by default 3, or 1 at the paper's scale.", lower_bound=1
    )
    flags.DEFINE_list("series", [], "Run only these lines of the plot, such as ViT,BiT.")
    flags.DEFINE_integer("accumulate", 1, "Cut each batch into this many, to save memory.", lower_bound=1)
    flags.DEFINE_enum("layout", None, ["data", "sharded", "tensor"], "Use every device, in this way.")
    flags.DEFINE_string("tpu", None, "local, or the name of a TPU slice.")
    flags.DEFINE_bool("json", False, "Print JSON in place of the table.")
    app.run(main)
