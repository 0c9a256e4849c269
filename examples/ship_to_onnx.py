"""From phone photos in unbalanced class folders to an ONNX file, and that file in use without Keras.

pip install ".[jax,export-jax,heic]"
python examples/ship_to_onnx.py --data=photos/ --out=shipped

The client is this file too, and it serves any ONNX export. On the machine that runs the model:

pip install onnxruntime pillow
python ship_to_onnx.py --model=shipped/model.onnx a.jpg b.jpg
"""

import argparse
import contextlib
import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

# A pixel's weight by its distance `x`, where each new pixel covers `scale` old ones.
FILTERS = {
    "area": lambda x, scale: ((scale + 1) / 2 - x).clip(0, min(scale, 1)),
    "bilinear": lambda x, _: (1 - x).clip(0),
    "bicubic": lambda x, _: np.where(x < 1, 1.5 * x**3 - 2.5 * x**2 + 1, (1 - x) * (2 - x).clip(0) ** 2 / 2),
    "lanczos": lambda x, _: np.sinc(x) * np.sinc(x / 3) * (x < 3),
}


def read(path: str | Path, channels: int, white: float | None) -> Image.Image:
    """Upright, in 8 bits, and grey or RGB. `white` is the model's `pixel_max`."""
    with Image.open(path) as stored:
        has_16_bits, image = ";16" in str(stored.tile), ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, "float32") * 255 / (white or (1 if image.mode == "F" else 65535))
        if not white and 0 < values.max() < 255 / 4:
            raise ValueError(f"{path} would be nearly black; export a model that has a pixel_max.")
        image = Image.fromarray(values.clip(0, 255).round().astype("uint8"))
    elif channels not in (1, 3) or (has_16_bits and white not in (None, 65535)):
        raise ValueError(f"Pillow cannot read all the bands or bits of {path}; use keras_vit.")
    if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
        raise ValueError(f"{path} is partly transparent; put it on a ground first.")
    return image.convert("L" if channels == 1 else "RGB")


def scaled_size(old: np.ndarray, new: np.ndarray, rule: dict[str, Any]) -> np.ndarray:
    """The photo's height and width before it is cropped or padded to `new`."""
    if rule.get("resize") == "pad":
        return (old / (old / new).max()).round().clip(1)
    new = np.floor(new / rule["crop_fraction"])
    if not rule["keep_aspect"]:
        return new
    if rule.get("round_long_side"):
        return (old.astype("float32") * (new / old).astype("float32").max()).round()
    return new * old // old.min() if new[0] == new[1] else (old / (old / new).min()).round()


def resize(image: Image.Image, size: np.ndarray, rule: dict[str, Any]) -> np.ndarray:
    kind = rule["interpolation"]
    if kind == "nearest" or (rule["antialias"] and kind != "area"):
        return np.atleast_3d(np.asarray(image.resize((size[1], size[0]), Image.Resampling[kind.upper()])))
    pixels = np.atleast_3d(np.asarray(image))
    for old, new in zip(pixels.shape[:2], size, strict=True):  # Pillow lacks these filters.
        distances = abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new)
        weights = FILTERS[kind](distances, old / new)
        pixels = np.tensordot(weights / weights.sum(axis=1, keepdims=True), pixels, 1).swapaxes(0, 1)
    return pixels.clip(0, 255)


def prepare(path: str | Path, spec: dict[str, Any]) -> np.ndarray:
    """A photo as the model wants it, by the `input` of the file's description."""
    rule, size = spec["preprocessing"], np.array(spec["size"])
    image, mean = read(path, spec["channels"], rule.get("pixel_max")), np.array(rule["mean"])
    scaled = scaled_size(np.array(image.size[::-1]), size, rule).astype(int)
    pixels = resize(image, scaled, rule)
    if rule.get("resize") == "pad":
        ground, (top, left) = np.full((*size, len(mean)), (255 * mean).round()), (size - scaled) // 2
        ground[top : top + scaled[0], left : left + scaled[1]] = pixels
        pixels = ground
    else:
        top, left = (np.round if rule["round_crop_offset"] else np.floor)((scaled - size) / 2).astype(int)
        pixels = pixels[top : top + size[0], left : left + size[1]]
    return ((pixels / 255 - mean) / rule["std"] if spec["rescale"] else pixels).astype("float32")


def answer(session: onnxruntime.InferenceSession, path: str | Path) -> Any:
    """A photo's class, its list of labels or "unknown"; of a model that is no classifier, its numbers."""
    description = json.loads(session.get_modelmeta().custom_metadata_map["keras_vit"])
    outputs = session.run(None, {"images": prepare(path, description["input"])[None]})
    if description.get("unknown") and outputs[1][0]:
        return "unknown"
    if description["output"] not in ("scores", "logits"):
        return outputs[0][0]
    scores = outputs[0][0]
    names = description["class_names"] or range(len(scores))
    if description["multi_label"] or len(scores) == 1:
        return [names[i] for i in np.flatnonzero(scores >= (0.5 if description["output"] == "scores" else 0))]
    return names[scores.argmax()]


def ship(args: argparse.Namespace) -> tuple[Path, list[Any]]:
    """Train and export. Gives the file, and a photo to try it on."""
    import keras_vit as kv

    # Photos are turned upright, broken ones are left out, and each class keeps its share on both sides.
    train, val = kv.data.from_folder(args.data, validation=0.2, on_error="skip")
    model = kv.load_pretrained(args.weights, classes=train.class_names)
    kv.training.fine_tune(model, train, val, epochs=args.epochs, class_weights="balanced", run_dir=args.out)

    kv.export_model(model, path := Path(args.out, "model.onnx"), quantize="int8", images=val)
    print(kv.evaluation.report(kv.load_exported(path), val))
    return path, [val.source(0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    start = parser.add_mutually_exclusive_group(required=True)
    start.add_argument("--data", help="a folder with one folder of photos for each class")
    start.add_argument("--model", help="an ONNX export, to run on the photos")
    parser.add_argument("photos", nargs="*")
    parser.add_argument("--out", default="shipped", help="gets the run and model.onnx")
    parser.add_argument("--weights", default="google/vit-base-patch16-224-in21k", help="a hub id or a file")
    parser.add_argument("--epochs", type=int, default=1, help="0 fits the head alone, in closed form")
    args = parser.parse_args()
    with contextlib.suppress(ImportError):  # keras_vit reads HEIC by itself, but plain Pillow must be told.
        import pillow_heif

        pillow_heif.register_heif_opener()

    model, samples = ship(args) if args.data else (args.model, [])
    session = onnxruntime.InferenceSession(model)
    for photo in args.photos or samples:
        print(photo, "is", answer(session, photo))


if __name__ == "__main__":
    main()
