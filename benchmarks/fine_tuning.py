"""Run `keras-vit finetune` on 320 CIFAR-10 images in class folders, and score it beside its own probe.

python -m benchmarks.fine_tuning --data=cifar10.npz [-- more flags for finetune]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.class_folders import write_folders

DATA = flags.DEFINE_string("data", None, "An .npz of {x,y}_{train,test} and class_names.", required=True)
TRAIN_ROWS = flags.DEFINE_integer("train_rows", 320, "A fifth of them is held out, as by default.")
TEST_ROWS = flags.DEFINE_integer("test_rows", 300, "")


def command(*arguments: object) -> Any:
    line = [sys.executable, "-m", "keras_vit_cli", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def main(argv: list[str]) -> None:
    accuracies = {}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_folders(DATA.value, root, train=TRAIN_ROWS.value, test=TEST_ROWS.value)
        for name, more in (("fine-tuned", ["--epochs=1"]), ("probe", ["--epochs=0"])):
            began, began_cpu = time.perf_counter(), sum(os.times()[2:4])
            result = command("finetune", root / "train", "--run_dir", root / name, *argv[1:], *more)
            minutes, cpu = (time.perf_counter() - began) / 60, (sum(os.times()[2:4]) - began_cpu) / 60
            accuracies[name] = command("evaluate", root / "test", "--model", root / name)["accuracy"]
            print(
                f"{name}: {accuracies[name]:.1%} of {TEST_ROWS.value} test images, held-out loss "
                f"{result['history']['val_loss'][-1]:.3f}; took {minutes:.1f} minutes, {cpu:.1f} of CPU",
                flush=True,
            )
    if accuracies["fine-tuned"] < max(0.94, accuracies["probe"] - 0.01) - 1e-9:
        sys.exit("The target is at least 94%, and at most a point below the probe.")


if __name__ == "__main__":
    app.run(main)
