"""Turn a folder of class folders into a saved classifier.

python examples/fine_tune_folder.py --data=parts/ --run_dir=run
"""

import os

from absl import app, flags, logging

import keras_vit as kv

DATA = flags.DEFINE_string("data", None, "A folder with one folder of images for each class.", required=True)
RUN_DIR = flags.DEFINE_string("run_dir", "run", "Gets model.keras, the settings, the split and the log.")
WEIGHTS = flags.DEFINE_string("weights", "google/vit-base-patch16-224-in21k", "A hub id or a checkpoint.")
EPOCHS = flags.DEFINE_integer("epochs", 1, "0 fits the head alone, in closed form.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # absl would show every request of a download.
    train, val = kv.data.from_folder(DATA.value, validation=0.2, seed=0)
    model = kv.load_pretrained(WEIGHTS.value, classes=train.class_names)
    print(kv.training.fine_tune(model, train, val, epochs=EPOCHS.value, run_dir=RUN_DIR.value).report)

    # The file alone knows its class names and how to prepare a photo.
    saved = kv.load_pretrained(os.path.join(RUN_DIR.value, "model.keras"))
    (result,) = kv.classify(saved, val.source(0), top=1)
    print(f"{result.source} is {result.top[0][1]}")


if __name__ == "__main__":
    app.run(main)
