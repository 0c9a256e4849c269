"""Time prediction and the train step on each backend, beside transformers, timm, keras-hub and kimm.

python -m benchmarks.speed --out=results --peer_python=PYTHON_WITH_KERAS_HUB_AND_KIMM
"""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.speed import figures, report, turns
from benchmarks.speed.case import BACKENDS, KERAS_PEERS, OURS, TORCH_PEERS, Case

_LIBRARIES = (*TORCH_PEERS, OURS, *KERAS_PEERS)
OUT = flags.DEFINE_string("out", None, "A folder for the JSON and the plots.", required=True)
MODELS = flags.DEFINE_list("models", "ViTB16", "Variants.")
SIZES = flags.DEFINE_list("sizes", "224", "Sides of the image; with several, speed is plotted against them.")
WORK = flags.DEFINE_list("work", "predict,train", "Either or both.")
BACKEND_NAMES = flags.DEFINE_list("backends", list(BACKENDS), "Of the Keras libraries.")
LIBRARIES = flags.DEFINE_list(
    "libraries", None, "By default all; keras_hub and kimm only with --peer_python."
)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 8, "In prediction.", lower_bound=1)
TRAIN_BATCH_SIZE = flags.DEFINE_integer("train_batch_size", 4, "In training.", lower_bound=1)
PRECISION = flags.DEFINE_enum(
    "precision", "float32", ["float32", "mixed_bfloat16", "mixed_float16"], "Policy."
)
BATCHES = flags.DEFINE_integer(
    "batches", None, "In one timed call; by default 1, and 30 with an accelerator."
)
TORCH_COMPILE = flags.DEFINE_bool("torch_compile", False, "Use torch.compile in every case on torch.")
CPU_TIME = flags.DEFINE_bool("cpu_time", False, "Count CPU time, on a busy machine; use with taskset -c 0.")
for _flag, _known in ((WORK, ("predict", "train")), (BACKEND_NAMES, BACKENDS), (LIBRARIES, _LIBRARIES)):
    flags.register_validator(
        _flag.name, lambda names, known=_known: set(names or ()) <= set(known), f"use {', '.join(_known)}"
    )
flags.register_validator("sizes", lambda sizes: all(map(str.isdigit, sizes)), "use whole numbers")

_PEERS_HAVE = {
    "vit": _LIBRARIES,
    "bit": (*TORCH_PEERS, OURS),
    "hybrid": ("timm", OURS),
    "dinov2": ("transformers", OURS),
}


def cases_of(family: str, work: str, **shared: Any) -> list[Case]:
    """Peers come first, so that theirs are the outputs to match."""
    asked = LIBRARIES.value or (_LIBRARIES if turns.PEER_PYTHON.value else (*TORCH_PEERS, OURS))
    batch_size = TRAIN_BATCH_SIZE.value if work == "train" else BATCH_SIZE.value
    shared |= {"batch_size": batch_size, "precision": PRECISION.value, "torch_compile": TORCH_COMPILE.value}
    shared |= {"batches": BATCHES.value or (30 if turns.has_accelerator() else 1), "cpu_time": CPU_TIME.value}
    return [
        Case(library, backend, work, **shared)
        for library in _PEERS_HAVE[family]
        if library in asked
        for backend in (["torch"] if library in TORCH_PEERS else BACKEND_NAMES.value)
    ]


def main(_: list[str]) -> None:
    out, rows = Path(OUT.value), []
    for model, size in itertools.product(MODELS.value, map(int, SIZES.value)):
        with tempfile.TemporaryDirectory() as folder:
            facts = turns.write_weights(Path(folder), BACKEND_NAMES.value[0], model, size)
            for work in WORK.value:
                if not (cases := cases_of(facts["family"], work, model=model, size=size, folder=folder)):
                    raise app.UsageError(f"None of --libraries has {model}.")
                report.print_table(table := report.summarize(turns.measure(cases, facts["bytes"]), facts))
                rows += table
                report.write_json(rows, out / "speed.json")
    figures.bars(rows, out / "speed.png")
    if len(SIZES.value) > 1:
        figures.against_resolution(rows, out / "resolution.png")


if __name__ == "__main__":
    app.run(main)
