"""Ridge probes on DINOv2-S's features of CIFAR-10, beside what transformers' features gave.

python benchmarks/dinov2_probe.py --data=cifar10.npz

The exit status is 1 if a count differs by more than one image.
"""

import numpy as np
from absl import app, flags

import keras_vit as kv

DATA = flags.DEFINE_string("data", None, "CIFAR-10 as an .npz, its classes interleaved.", required=True)

TRAIN_ROWS, TEST_ROWS = (10, 50, 100), 300
# Right answers for each count of training rows, with transformers 5.27.1 and its own processor.
EXPECTED = {
    224: {"class": (167, 262, 274), "class + mean patch": (185, 265, 274)},
    112: {"class": (100, 199, 224), "class + mean patch": (106, 209, 228)},
}


def main(_: list[str]) -> int:
    with np.load(DATA.value) as arrays:
        images, labels = (
            np.concatenate([arrays[f"{kind}_train"][: max(TRAIN_ROWS)], arrays[f"{kind}_test"][:TEST_ROWS]])
            for kind in "xy"
        )
    worst = 0
    for size, expected in EXPECTED.items():
        model = kv.DINOv2S14(include_top=False, pooling="tokens", input_shape=(size, size, 3))
        tokens = model.predict(kv.prepare(model, images), batch_size=10, verbose=0)
        both = np.concatenate([tokens[:, 0], tokens[:, 1:].mean(axis=1)], axis=1)
        for name, features in zip(expected, (tokens[:, 0], both), strict=True):
            test = features[-TEST_ROWS:], labels[-TEST_ROWS:]
            scores = (
                kv.evaluation.few_shot(features[:rows], labels[:rows], *test, [rows // 10], 1)[rows // 10][0]
                for rows in TRAIN_ROWS
            )
            right = tuple(round(score * TEST_ROWS) for score in scores)
            print(f"{size} px, {name}: {right} of {TEST_ROWS}; transformers {expected[name]}")
            worst = max(worst, np.abs(np.subtract(right, expected[name])).max())
    return int(worst > 1)


if __name__ == "__main__":
    app.run(main)
