"""From phone photos in unbalanced class folders to an ONNX file, and that file in use without Keras.

pip install ".[jax,export-jax,heic]"
python examples/ship_to_onnx.py --data=photos/ --out=shipped
"""

import contextlib
import json
from pathlib import Path

import numpy as np
import onnxruntime
from absl import app, flags, logging
from PIL import Image, ImageOps

import keras_vit as kv

DATA = flags.DEFINE_string("data", None, "A folder with one folder of photos for each class.", required=True)
OUT = flags.DEFINE_string("out", "shipped", "Gets the run and model.onnx.")
WEIGHTS = flags.DEFINE_string("weights", "google/vit-base-patch16-224-in21k", "A hub id or a checkpoint.")
EPOCHS = flags.DEFINE_integer("epochs", 1, "0 fits the head alone, in closed form.")


def name_without_keras(path: Path, photo: str) -> str:
    """The file says how to prepare a photo. This is the rule of Google's weights; see docs/export.md."""
    session = onnxruntime.InferenceSession(path)
    description = json.loads(session.get_modelmeta().custom_metadata_map["keras_vit"])
    rule, (height, width) = description["input"]["preprocessing"], description["input"]["size"]
    if rule["keep_aspect"] or rule["crop_fraction"] < 1 or description["input"]["rescale"]:
        raise ValueError(f"{path} wants a crop or rescaling; add it here, as docs/export.md describes.")
    upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    pixels = np.asarray(
        upright.resize((width, height), Image.Resampling[rule["interpolation"].upper()]), "float32"
    )
    (scores,) = session.run(None, {session.get_inputs()[0].name: pixels[None]})
    return description["class_names"][scores.argmax()]


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # absl would show every request of a download.
    with contextlib.suppress(ImportError):  # keras_vit reads HEIC by itself, but plain Pillow must be told.
        import pillow_heif

        pillow_heif.register_heif_opener()

    # Photos are turned upright, broken ones are left out, and each class keeps its share on both sides.
    train, val = kv.data.from_folder(DATA.value, validation=0.2, on_error="skip")
    model = kv.load_pretrained(WEIGHTS.value, classes=train.class_names)
    kv.training.fine_tune(model, train, val, epochs=EPOCHS.value, class_weights="balanced", run_dir=OUT.value)

    kv.export_model(model, path := Path(OUT.value, "model.onnx"), quantize="int8", images=val)
    print(kv.evaluation.report(kv.load_exported(path), val))
    print(val.source(0), "is", name_without_keras(path, val.source(0)))


if __name__ == "__main__":
    app.run(main)
