"""The few-shot probe of a released model on the first rows of an .npz whose classes are interleaved.

python benchmarks/few_shot.py --data=cifar10.npz --model=ViTB16
"""

import os
import warnings
from collections.abc import Sequence

import numpy as np
from absl import app, flags

import keras_vit as kv


def accuracies(
    data: str | os.PathLike[str], variant: str, shots: Sequence[int], test_rows: int
) -> list[float]:
    """For each count of shots `k`, the score with the first `k * classes` rows as the support set."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has no usable head")
        model = kv.loading.CONSTRUCTORS[variant](weights="i21k")
    with np.load(data) as arrays:
        classes, labels = len(arrays["class_names"]), arrays["y_train"]
        features = kv.embed(model, arrays["x_train"][: max(shots) * classes], batch_size=10)
        test = kv.embed(model, arrays["x_test"][:test_rows], batch_size=10), arrays["y_test"][:test_rows]
    return [
        kv.evaluation.few_shot(features[: k * classes], labels[: k * classes], *test, [k], 1)[k][0]
        for k in shots
    ]


def main(_: list[str]) -> None:
    options = flags.FLAGS
    shots = [int(k) for k in options.shots]
    for k, accuracy in zip(
        shots, accuracies(options.data, options.model, shots, options.test_rows), strict=True
    ):
        print(f"{options.model}, {k} a class: {accuracy:.1%} of {options.test_rows} test images")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "An .npz of {x,y}_{train,test} and class_names.", required=True)
    flags.DEFINE_enum("model", "ViTB16", list(kv.loading.CONSTRUCTORS), "Its i21k weights are used.")
    flags.DEFINE_list("shots", "1,5,10", "Images a class.")
    flags.DEFINE_integer("test_rows", 300, "", lower_bound=1)
    app.run(main)
