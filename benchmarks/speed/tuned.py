"""Tuned exports against transformers, in float32 and as int8. Accuracy is on photos that tuning never saw.

python -m benchmarks.speed.tuned --data=DATA --out=results

A model is tuned on each half of the photos and scored on the other. Files in `--out` are not made again.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import keras_vit as kv
from benchmarks.speed.case import ratio
from keras_vit._utils.text import as_table
from keras_vit.runtimes.sessions import import_runtime
from keras_vit.storage.files import atomic_path

DATA = flags.DEFINE_string("data", None, "A folder with imagenet/ and tasks/clothing/.", required=True)
OUT = flags.DEFINE_string("out", None, "A folder for the exports and their scores.", required=True)
STEPS = flags.DEFINE_list("steps", "theirs,untuned,tuned,score,time,profile", "The parts to run.")
TUNINGS = flags.DEFINE_list("tunings", "0.95.xml,0.97.xml,0.95.onnx", "B/16's agreements and formats.")
CLOTHING = flags.DEFINE_string("clothing_model", None, "A DINOv2-S classifier of the clothing task.")
CLOTHING_TUNINGS = flags.DEFINE_list("clothing_tunings", "0.95.xml", "Its agreements and formats.")
TURNS = flags.DEFINE_integer("turns", 7, "Timings of each case.", lower_bound=1)
SOURCE = flags.DEFINE_string("model", "google/vit-base-patch16-224", "In the format of transformers.")
BATCH_SIZE = 8
Predict = Callable[[np.ndarray], np.ndarray]


def photos(case: str = "b16") -> list[Path]:
    if case.startswith("clothing"):
        return sorted(Path(DATA.value, "tasks/clothing/test").glob("*/*"))
    return sorted(Path(DATA.value, "imagenet").iterdir())


def pixels(paths: list[Path]) -> np.ndarray:
    return kv.prepare(kv.data.InputSpec((224, 224), 3, kv.Preprocessing()), paths)


def their_input(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((images / 127.5 - 1).transpose(0, 3, 1, 2))


@functools.cache
def their_model() -> Any:
    import transformers

    return transformers.ViTForImageClassification.from_pretrained(SOURCE.value).eval().requires_grad_(False)


def export_theirs(out: Path) -> None:
    """With each runtime's quantiser, as its guide for transformers has it."""
    import torch

    openvino, nncf, _ = map(import_runtime, ("openvino", "nncf", "onnxruntime"))
    from onnxruntime.quantization import quantize_dynamic

    if not (exact := out / "float32.onnx").exists():
        sample, batch = (torch.zeros(2, 3, 224, 224),), ({0: torch.export.Dim("batch")},)
        torch.onnx.export(their_model(), sample, dynamic_shapes=batch, verbose=False).save(exact)
    if not (path := out / "transformers_int8.onnx").exists():
        quantize_dynamic(exact, path, op_types_to_quantize=["MatMul"], per_channel=True, reduce_range=True)
    if not (path := out / "transformers_int8.xml").exists():
        samples = nncf.Dataset(list(their_input(pixels(photos()[::16]))[:, None]))
        model = openvino.Core().read_model(exact)
        openvino.save_model(nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER), path, False)


@functools.cache
def our_model(source: str) -> Any:
    return kv.load_pretrained(source)


def export_untuned(out: Path) -> None:
    """What a user gets without photos, by merging 13 tokens in each block."""
    merged = functools.cache(lambda: kv.with_token_merging(our_model(SOURCE.value), 13))
    if not (path := out / "b16_r13.keras").exists():
        merged().save(path)
    if not (path := out / "b16_r13_int8.onnx").exists():
        kv.export_model(merged(), path, "int8")


def export_tuned(out: Path) -> None:
    tasks = [("b16", SOURCE.value, name) for name in TUNINGS.value]
    if CLOTHING.value:
        tasks += [("clothing", CLOTHING.value, name) for name in CLOTHING_TUNINGS.value]
    for (task, source, name), half in itertools.product(tasks, (0, 1)):
        if not (path := out / f"{task}_half{half}_{name}").exists():
            began, images, agreement = time.perf_counter(), photos(task)[half::2], float(Path(name).stem)
            print(kv.export_model(our_model(source), path, tune=images, agreement=agreement))
            print(f"That took {time.perf_counter() - began:.0f} s.\n", flush=True)


def open_case(path: Path) -> Predict:
    if path.name == "transformers":
        import torch

        return lambda x: their_model()(torch.from_numpy(their_input(x))).logits.numpy()
    if path.name == "transformers_int8.xml":  # OpenVINO chooses bfloat16 for the rest, if the CPU has it.
        compiled = import_runtime("openvino").compile_model(path, "CPU")
        return lambda x: compiled(their_input(x))[0]
    if path.name == "transformers_int8.onnx":
        session = import_runtime("onnxruntime").InferenceSession(path)
        return lambda x: session.run(None, {session.get_inputs()[0].name: their_input(x)})[0]
    return (kv.load_pretrained if path.suffix == ".keras" else kv.load_exported)(path).predict_on_batch


def answers(path: Path) -> list[int]:
    """A case's class for each photo that it is scored on, computed once."""
    if not (stored := path.with_name(f"{path.name}.json")).exists():
        if path.name.startswith("clothing"):
            model = kv.load_exported(path) if path.exists() else our_model(CLOTHING.value)
            scores = kv.predict(model, photos(path.name)[unseen(path)], BATCH_SIZE)
        else:
            images, predict = pixels(photos()[unseen(path)]), open_case(path)
            scores = np.vstack(
                [predict(images[i : i + BATCH_SIZE]) for i in range(0, len(images), BATCH_SIZE)]
            )
        with atomic_path(stored) as partial:
            partial.write_text(json.dumps(scores.argmax(axis=1).tolist()))
    return json.loads(stored.read_text())


def unseen(path: Path) -> slice:
    return slice(1 - int(path.name.partition("_half")[2][0]), None, 2) if "half" in path.name else slice(None)


def score(path: Path) -> list[str]:
    if path.name.startswith("clothing"):
        classes = sorted({photo.parent.name for photo in photos(path.name)})
        truth = [classes.index(photo.parent.name) for photo in photos(path.name)[unseen(path)]]
        exact = answers(path.with_name("clothing"))[unseen(path)]
    else:
        truth = [int(photo.name.split("_")[0]) for photo in photos()[unseen(path)]]
        exact = answers(path.with_name("transformers"))[unseen(path)]
    pairs = (answers(path), truth), (exact, truth), (answers(path), exact)
    return [str(len(truth)), *(str(np.equal(*pair).sum()) for pair in pairs)]


def timings(paths: list[Path]) -> list[list[str]]:
    batch, cases = pixels(photos()[:BATCH_SIZE]), [open_case(path) for path in paths]
    rates: list[dict[int, float]] = [{} for _ in cases]
    for turn in range(-1, TURNS.value):
        for index in random.Random(turn).sample(range(len(cases)), len(cases)):
            time.sleep(0.1)  # The last runtime's threads spin for a while.
            began = time.perf_counter()
            cases[index](batch)
            if turn >= 0:
                rates[index][turn] = BATCH_SIZE / (time.perf_counter() - began)
    return [[f"{statistics.median(each.values()):.1f}", f"{ratio(each, rates[0]):.2f}"] for each in rates]


def profile(path: Path) -> str:
    """Where OpenVINO spends the time of one of our files, by its own counters."""
    settings: dict[str, Any] = {"PERF_COUNT": True}
    if not kv.load_exported(path).description.bfloat16:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = import_runtime("openvino").compile_model(path, "CPU", settings).create_infer_request()
    batch, seconds = pixels(photos()[:BATCH_SIZE]), collections.defaultdict[str, float](float)
    for _ in range(5):
        request.infer(batch)
    for node in request.profiling_info:
        kind = node.node_type + " in int8" * node.exec_type.lower().endswith("8")
        seconds[kind] += node.real_time.total_seconds()
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:8]
    shares = (f"{kind} {seconds[kind] / sum(seconds.values()):.0%}" for kind in longest)
    return f"{path.name}: {', '.join(shares)}"


def main(_: list[str]) -> None:
    (out := Path(OUT.value)).mkdir(parents=True, exist_ok=True)
    for step, export in {"theirs": export_theirs, "untuned": export_untuned, "tuned": export_tuned}.items():
        if step in STEPS.value:
            export(out)
    files = (path for path in out.glob("*_*") if path.suffix in (".xml", ".onnx", ".keras"))
    paths = [out / "transformers", *sorted(files)]
    if "score" in STEPS.value:
        header = ["Case", "Photos", "Right", "Exact model right", "Same answer"]
        print(as_table([header, *([path.name, *score(path)] for path in paths)]), flush=True)
    if "time" in STEPS.value:
        rows = ([path.name, *row] for path, row in zip(paths, timings(paths), strict=True))
        print(as_table([["Case", "Images/s", "To transformers"], *rows]), flush=True)
    if "profile" in STEPS.value:
        for path in paths:
            if path.suffix == ".xml" and not path.name.startswith("transformers"):
                print(profile(path))


if __name__ == "__main__":
    app.run(main)
