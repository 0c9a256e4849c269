"""All that is known of older formats. Writers store every field, and readers call `upgrade` once.

Format 1 left a field out while it had its default. The tables hold those, so that today's may change.
"""

from __future__ import annotations

import contextlib
import csv
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np

from keras_vit._utils.tensors import to_numpy

FORMAT = 2
# What `finetune` and `noisy_student` held out by default, whatever the recipe. A run does not record it.
FORMER_HELD_OUT = 0.2

Values = dict[str, Any]
Kind = Literal["model", "npz", "export", "run", "checkpoint", "results"]

_PREPROCESSING = {"round_long_side": False, "pixel_max": None, "resize": None}
_HEAD = {"regression": False, "taps": []}
_CONFIGS: dict[str, Values] = {
    "efficientnet": _HEAD,
    "resnet": _HEAD | {"max_pooling": False},
    "vit": _HEAD
    | dict(joined=None, layer_scale=None, drop_edge=False, registers=0, embedding_norm=False, swiglu=False)
    | dict(projection_width=None, normalize_features=False, position_grid=None, rope_base=100.0)
    | dict(final_norm=True, tokens_to_token=None, token_width=64, performer_dropout_rate=0.1, qk_scale=None),
}
_BLOCK = {"layer_scale": None, "swiglu": False, "causal": False, "qk_scale": None}
_LAYERS: dict[str, Values] = {
    "TransformerBlock": _BLOCK,
    "MergingBlock": _BLOCK,
    "Attention": {"qk_scale": None},
    "Mlp": {"swiglu": False},
    "PatchEmbedding": {"drop_edge": False},
}
_RECIPE: Values = (
    dict(beta_2=0.999, keep_best=False, patience=None, metric="auto")
    | dict(decoder_width=512, decoder_depth=8, normalize_targets=True)
    | dict(frozen_statistics=None, tf32=None)
)
_AUGMENTATION = {"quarter_turns": False, "crop_sampler": "torchvision", "vertical_flip": False}
_RUN_FILES = {
    "train": ["model.keras", "log.csv", "split.csv"],
    "auto": ["model.keras", "report.html", "report.json", "predictions.csv"],
    "noisy_student": ["model.keras", "rounds.json"],
}
_OLD_ORIGIN = "format 1: "


class LaterFormat(ValueError):
    """A file that a later release wrote."""


def upgrade(kind: Kind, values: Values, where: object) -> Values:
    """Stored JSON values in today's shape, without their version. `where` names the file in an error."""
    key, migrate = _KINDS[kind]
    values = dict(values)
    if (version := values.pop(key)) == 1:
        return migrate(values)
    if version != FORMAT:
        raise LaterFormat(
            f"{where} is in format {version}, and this release reads up to format {FORMAT}; "
            "upgrade keras_vit."
        )
    return values


def stamped(kind: Kind, values: Values) -> Values:
    """`values` with today's version, to be stored."""
    return {_KINDS[kind][0]: FORMAT, **values}


def upgrade_layer(class_name: str, config: Values) -> Values:
    """A layer's config has no version of its own."""
    return _LAYERS.get(class_name, {}) | config


def _model(values: Values) -> Values:
    config = _CONFIGS[values["family"]] | values["config"]
    if config.get("stem"):
        config["stem"] = _CONFIGS["resnet"] | config["stem"]
    return values | {"config": config, "preprocessing": _PREPROCESSING | values["preprocessing"]}


def _npz(values: Values) -> Values:
    head = {"regression": True, "multi_label": False} if values.pop("regression", False) else {}
    return {"reads_first_patch": False, "fields": head, "recorded": {}} | values


def _export(values: Values) -> Values:
    spec = values["input"] | {"preprocessing": _PREPROCESSING | values["input"]["preprocessing"]}
    # False also stood for "not known". Only a keras_vit head, which most often has names, meant it of logits.
    if not (values["multi_label"] or (values["output"] == "logits" and values["class_names"])):
        values["multi_label"] = None
    added: Values = {"bfloat16": False, "needs_vnni": False, "tuning": None, "marks": [], "unknown": False}
    return added | values | {"input": spec}


def _run(values: Values) -> Values:
    run, settings = dict(values["run"]), dict(values.get("settings", {}))
    kind = run.pop("protocol", None) or run.pop("recipe", "train")
    for name, recipe in settings.items():
        if isinstance(recipe, dict) and "augmentation" in recipe:
            settings[name] = _RECIPE | recipe | {"augmentation": _AUGMENTATION | recipe["augmentation"]}
    if kind == "train" and "family" in (model := settings.get("model", {})):
        settings["model"] = upgrade("model", model, "The run's model")
        del settings["model"]["provenance"]
    # Whose files they are was not recorded. They are never deleted, only moved to `earlier/`.
    files = dict.fromkeys(_RUN_FILES.get(kind, ["results.json"]))
    return {"kind": kind, "run": run, "settings": settings, "files": files, "old_hashes": True}


def _checkpoint(values: Values) -> Values:
    origin = [_OLD_ORIGIN + values["progress"].get("origin", "")]
    progress = values["progress"] | {"origin": origin, "flips": True, "probe": None, "scores_seen": True}
    return {"plan": None, "best": False, "bare": False} | values | {"progress": progress}


def with_new_hashes(record: Values, wanted: Values, **inputs: Any) -> Values:
    """A run's stored settings, with the `wanted` hash wherever the old hash is that of today's inputs.

    A hash cannot be migrated, only computed again in the old way. What format 1 did not record is trusted.

    Args:
        inputs: What the hashes are of: the `teacher`, `data` sets by name, or a suite's `model` and the
            `layers` that `fingerprint.settings_of` gives for it.
    """
    stored = dict(record["settings"])
    if not record.get("old_hashes"):
        return stored
    if (teacher := inputs.get("teacher")) and stored.get("teacher") == _few_weights(teacher):
        stored["teacher"] = wanted["teacher"]
    if isinstance(model := stored.get("model"), dict):
        unrecorded = ("own_layers", "code", "layers")
        stored["model"] = model | {name: wanted["model"].get(name) for name in unrecorded}
        if "preprocessing" in model and "preprocessing" in wanted["model"]:
            old, new = model["preprocessing"], wanted["model"]["preprocessing"]
            same = {"round_long_side": new["round_long_side"], "resize": new["resize"]}
            if old["pixel_max"] is None and new["pixel_max"] in (1, 255, 65_535):  # What was assumed then.
                same["pixel_max"] = new["pixel_max"]
            stored["model"]["preprocessing"] = old | same
    elif "layers" in inputs and model == _model_hash(inputs["layers"], inputs["model"]):
        stored["model"] = wanted["model"]
    for name, dataset in inputs.get("data", {}).items():
        if (old := stored.get("data", {}).get(name)) and _is_same_data(old, dataset):
            stored["data"] = stored["data"] | {name: wanted["data"][name]}
    return stored


def kept_the_crop(record: Values, rule: Values) -> bool:
    """Whether a suite's new heads have the `rule` of its starting model, as all had in format 1."""
    model = record.get("settings", {}).get("model")
    return bool(record.get("old_hashes")) or (isinstance(model, dict) and model.get("preprocessing") == rule)


def began_with(origin: list[str], compiled: Any, is_partly_random: bool) -> bool:
    """Whether a checkpoint of format 1 may be of a run that began with these weights."""
    old = [each.removeprefix(_OLD_ORIGIN) for each in origin if each.startswith(_OLD_ORIGIN)]
    return bool(old) and (is_partly_random or old[0] in ("", _few_weights(compiled)))


def kept_split(run: Any, train: Any, val: Any) -> tuple[Any, Any]:
    """`train` and `val`, unless the run began with format 1's split, which divided near-duplicates."""
    plain, of_train = (getattr(part, "_plain_split", ()) for part in (val, train))
    old = run and run.settings.get("data", {}).get("val")
    if of_train is not plain or not plain or not old:
        return train, val
    then = plain[0].with_classes(train.class_names), plain[1].with_classes(val.class_names)
    if run.record.get("old_hashes"):
        return then if _is_same_data(old, then[1]) else (train, val)
    # It has been continued since. A few files may have been damaged.
    stored, digests = run.images().get("val", ()), (part._digests() for part in (then[1], val))
    former, present = (np.mean(each == stored) if len(each) == len(stored) else 0 for each in digests)
    return then if former > max(present, 0.5) else (train, val)


def data_hash(dataset: Any, sizes: Sequence[str] = ()) -> tuple[str, int]:
    """Format 1's hash of a data set if its files had these `sizes`, and how many have another."""
    known, _ = dataset._parts()
    digest = hashlib.sha256(json.dumps([known.class_names, known.multi_label, known.labelled]).encode())
    rows = np.arange(len(known)) if known._rows is None else known._rows
    for values in (known._labels.offsets, known._labels.values, rows):
        digest.update(values.astype("<i8").tobytes())
    changed = 0
    with ThreadPoolExecutor(64) as pool:
        sampled = rows[:: max(-(-len(rows) // 1024), 1)].tolist()
        signatures = pool.map(functools.partial(_signature, known.store), sampled)
        for signature, size in zip(signatures, [*sizes, *[""] * 1024], strict=False):
            then = signature.rpartition(b":")[0] + f":{size}".encode() if size else signature
            changed += then != signature
            digest.update(then)
    found = digest.hexdigest()
    return found if known is dataset else _sha256(found + dataset.note), changed


def pseudo_label_note(pool: Any, teacher: Any, selection: Any) -> str:
    """What format 1 hashed, beside the labelled images, of a data set with pseudo-labels."""
    note = f"{data_hash(pool)[0]} {_few_weights(teacher)} {selection.soft} {selection.threshold}"
    if selection.balance or selection.per_class or selection.labelled_share:
        note += f" {selection.balance} {selection.per_class} {selection.labelled_share}"
    return note


def remove_old_cache(root: Path, pictures_only: bool) -> None:
    """Version 0.1.0 cached a thumbnail of every photo, and features that anyone could read."""
    digit = "[0-9a-f]"
    for folder in ("thumbnails_32_32_*", *[digit * 32] * (not pictures_only)):
        for name in (f"{digit * 32}.npy", f".{digit * 32}.{digit * 8}.partial.npy"):
            for path in list(root.glob(f"{folder}/{name}")):
                with contextlib.suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()  # Only if it is empty.


def has_labels_of(stored: Values, dataset: Any) -> bool:
    """Whether a run's record of a split is of this data set. Format 1's script always read the labels."""
    if "fingerprint" in stored:
        return _is_same_data(stored, dataset)
    return bool(stored["labels"] == dataset._labels_hash())


def training_files(folder: Any) -> list[str]:
    """Format 1 kept no hashes, but it listed the images by name. These are those that are still there."""
    try:
        with folder.open("settings.json") as file:
            record = json.load(file)
        # The predictions of `auto` are of its training images if it had no validation set.
        name = "predictions.csv" if record["run"].get("recipe") == "auto" else "split.csv"
        with folder.open(name) as file:
            rows = list(csv.DictReader(file.read().decode("utf-8-sig", "surrogateescape").splitlines()))
        settings = record["settings"]
        if name == "split.csv" and settings["recipe"]["objective"] == "labels":
            rows = [row for row in rows if row["split"] == "train"]
        elif len(rows) != settings["training_images"]:
            return []
        return [row["image"] for row in rows if os.path.isfile(row["image"])]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []


def _is_same_data(old: Values, dataset: Any) -> bool:
    if dataset is None:
        return old["fingerprint"] == "a pipeline"
    sizes = old.get("file_sizes", "").split()
    found, changed = data_hash(dataset, sizes)
    # A run went on, and kept the first sizes, if a few files were damaged or mended.
    return found == old["fingerprint"] and changed <= min(max(2, len(sizes) // 100), len(sizes) // 2)


def _signature(store: Any, row: int) -> bytes:
    image = store.signature(row) if hasattr(store, "signature") else store[row]
    if isinstance(image, str | os.PathLike):
        size = os.path.getsize(image) if os.path.exists(image) else None
        return os.fsencode(f"{os.path.basename(image)}:{size}")
    return bytes(image) if isinstance(image, bytes | bytearray) else _bytes_of([image])


def _model_hash(layers: Iterable[Any], model: Any) -> str:
    steps = []
    defaults: Values = {}
    for each in _with_predictions(layers):
        if isinstance(each, str):
            defaults = _LAYERS.get(each, defaults if each.endswith("float16") else {})
        elif isinstance(each, dict) and (metadata := each.get("metadata")):
            config = _without(metadata["config"], _CONFIGS[metadata["family"]])
            if config.get("stem"):
                config["stem"] = _without(config["stem"], _CONFIGS["resnet"])
            rule = metadata["preprocessing"] | {"round_long_side": False, "resize": None}
            rule = _without(rule, _PREPROCESSING)
            each = each | {"metadata": metadata | dict(format_version=1, config=config, preprocessing=rule)}
        elif isinstance(each, dict):
            each = _without(each, defaults)
        steps.append(each)
    digest = hashlib.sha256(json.dumps(steps, default=lambda x: type(x).__name__).encode())
    for variable in model.weights:
        digest.update(_bytes_of([variable]))
    return digest.hexdigest()


def _with_predictions(layers: Iterable[Any]) -> Iterator[Any]:
    """Format 1's heads gave logits. Layers after them averaged two heads and applied the activation."""
    steps, name = list(layers), None
    if "DistillationHead" in steps and "ClassifierHead" in steps:  # Both poolings came before both heads.
        first, second = steps.index("ClassifierHead"), steps.index("DistillationHead")
        steps[first:second] = steps[first + 2 : second] + steps[first : first + 2]
    for each in steps:
        name = each if isinstance(each, str) else name
        if isinstance(each, dict) and name in ("ClassifierHead", "DistillationHead"):
            yield {key: x for key, x in each.items() if key not in ("activation", "class_names", "familiar")}
            if each["activation"]:
                yield from ("Average", {"dtype": each["dtype"]}) if name == "DistillationHead" else ()
                yield from ("Predictions", {key: each[key] for key in ("dtype", "activation")})
        else:
            yield each


def _without(values: Values, defaults: Values) -> Values:
    return {name: x for name, x in values.items() if name not in defaults or x != defaults[name]}


def _few_weights(model: Any) -> str:
    return _sha256(_bytes_of([*model.weights[:4], *model.weights[-4:]]))


def _bytes_of(tensors: list[Any]) -> bytes:
    return b"".join(to_numpy(each).tobytes() for each in tensors)


def _sha256(content: str | bytes) -> str:
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


_KINDS: dict[Kind, tuple[str, Callable[[Values], Values]]] = {
    "model": ("format_version", _model),
    "npz": ("keras_vit", _npz),
    "export": ("format_version", _export),
    "run": ("format", _run),
    "checkpoint": ("format", _checkpoint),
    "results": ("format", dict),
}
