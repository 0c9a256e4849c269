"""Zero-shot accuracy on the first test rows of an .npz, with the time and memory that making the model takes.

python benchmarks/zero_shot.py --data=cifar10.npz
"""

import resource
import time

import numpy as np
from absl import app, flags

import keras_vit as kv
from keras_vit.text.classifier import DEFAULT_SOURCE


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts KiB.


def main(_: list[str]) -> None:
    options = flags.FLAGS
    with np.load(options.data) as arrays:
        names = arrays["class_names"]
        images, labels = arrays["x_test"][: options.test_rows], arrays["y_test"][: options.test_rows]
    before, start = peak_megabytes(), time.perf_counter()
    model = kv.zero_shot(options.model, names, options.template, classifier_activation=None)
    print(
        f"{len(names)} classes took {time.perf_counter() - start:.1f} s and {peak_megabytes() - before:.0f} "
        f"MB at the peak; the classifier's weights take {4e-6 * model.count_params():.0f} MB."
    )
    logits = kv.predict(model, images, batch_size=10)
    print(f"{np.sum(logits.argmax(axis=1) == labels)} of {len(labels)} right; row 0 begins {logits[0, :3]}")


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "An .npz of x_test, y_test and class_names.", required=True)
    flags.DEFINE_string("model", DEFAULT_SOURCE, "A SigLIP or CLIP in transformers' format.")
    flags.DEFINE_multi_string("template", None, "A sentence with {} for the name.")
    flags.DEFINE_integer("test_rows", 100, "", lower_bound=1)
    app.run(main)
