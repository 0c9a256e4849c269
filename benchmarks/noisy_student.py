"""Noisy Student on CIFAR-10 with 2,000 labels, against its teacher and a control that trains longer on those.

python -m benchmarks.noisy_student --data=cifar10.npz --run_dir=noisy

The same line continues after a stop.
"""

import os
import time
from typing import Any

import numpy as np
from absl import app, flags

import keras_vit as kv
from benchmarks.from_scratch import DATA, PREPROCESSING, SEED, initialise_for_a_short_run

# isort: split
import keras

RUN_DIR = flags.DEFINE_string("run_dir", None, "For the runs.", required=True)
LABELS = flags.DEFINE_integer("labels", 2000, "The first training images, which keep their labels.")
STEPS = flags.DEFINE_integer("steps", 1600, "Of each student and the control. The teacher gets half.")
ROUNDS = flags.DEFINE_integer("rounds", 1, "Students.")

CONFIG = kv.ViTConfig(
    image_size=(30, 30), patch_size=6, width=64, depth=3, heads=2, mlp_width=128, classes=10
)
NO_NOISE: dict[str, Any] = {"randaugment": None, "dropout_rate": 0.0, "drop_path_rate": 0.0}


def main(_: list[str]) -> None:
    arrays, run_dir, steps = dict(np.load(DATA.value)), RUN_DIR.value, STEPS.value
    labelled, pool = np.split(arrays["x_train"], [LABELS.value])
    train = kv.data.from_arrays(labelled, arrays["y_train"][: LABELS.value])
    recipe = kv.training.get_recipe("small_images", steps=steps, batch_size=64, learning_rate=2e-3)
    keras.utils.set_random_seed(SEED.value)
    start = kv.VisionTransformer(recipe.configure(CONFIG), preprocessing=PREPROCESSING)
    initialise_for_a_short_run(start, arrays["x_train"])
    options: dict[str, Any] = {"seed": SEED.value, "validate_every": steps, "verbose": 2}

    def on_labels(name: str, **changes: Any) -> keras.Model:
        model = kv.with_config(start)
        kv.training.train(
            model, train, None, recipe, run_dir=os.path.join(run_dir, name), **options, **changes
        )
        return model

    models = {"Teacher": on_labels("teacher", steps=steps // 2)}
    options_of_rounds = {"teacher": models["Teacher"], "rounds": ROUNDS.value, **options}
    for name, noise in (("students", {}), ("students_without_noise", NO_NOISE)):
        folder = os.path.join(run_dir, name)
        rounds = kv.training.noisy_student(
            start, train, pool, None, recipe, run_dir=folder, **options_of_rounds, **noise
        )
        for number, count in enumerate(rounds.pseudo_labelled[1:], 1):
            title = f"Student {number}{' without noise' * bool(noise)}, {count:,} unlabelled images"
            models[title] = kv.load_pretrained(os.path.join(folder, f"round_{number}"))
    models["Control"] = on_labels("longer")

    truth = arrays["y_test"].ravel()
    right = {name: kv.predict(m, arrays["x_test"], 250).argmax(1) == truth for name, m in models.items()}
    print(f"{start.count_params():,} parameters; {time.process_time():.0f} s of CPU since this start")
    print("| Model | Accuracy, % | Minus the teacher's | Minus the control's |\n|---|---|---|---|")
    for name, hits in right.items():
        gains = (hits.astype(int) - other for other in (right["Teacher"], right["Control"]))
        print(f"| {name} | {' | '.join(map(with_standard_error, (hits, *gains)))} |")


def with_standard_error(values: np.ndarray) -> str:
    """The mean over the test images, in percent. For a difference the images are paired."""
    return f"{100 * values.mean():.1f} ± {100 * values.std(ddof=1) / len(values) ** 0.5:.1f}"


if __name__ == "__main__":
    app.run(main)
