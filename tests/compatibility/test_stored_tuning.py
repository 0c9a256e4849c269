"""A tuned export's description, as the release that added tuning stored it. Running this file stores one."""

import dataclasses
import json
import tempfile
from pathlib import Path

import pytest

import keras_vit as kv
from keras_vit.export.agreement import Agreement
from keras_vit.export.tuning_result import Candidate, Tuning
from keras_vit.runtimes.description import Description
from tests.tiny import TINY_VIT, pixels, randomized

STORED = Path(__file__).with_name("tuned") / "description.json"


@pytest.mark.one_backend
def test_a_stored_description_of_a_tuned_export_opens_whole():
    description = Description.from_json(text := STORED.read_text("utf-8"), STORED)
    assert description.bfloat16 and description.needs_vnni and description.class_names == tuple("abcde")
    assert json.loads(description.to_json()).items() >= json.loads(text).items()
    # A program that reads the record finds the same keys in the files of later releases.
    record = Tuning(**description.tuning)
    assert record.target == 0.7 and record.chosen in record.candidates
    assert Agreement(**Candidate(**record.chosen).agreement).photos == 42


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model, photos = randomized(TINY_VIT, class_names=list("abcde")), pixels((16, 16), 56).astype("uint8")
        done = kv.export_model(model, Path(folder, "a.onnx"), tune=photos, agreement=0.7)
        # These two are stored only when set, which depends on the CPU.
        stored = dataclasses.replace(kv.load_exported(done.path).description, bfloat16=True, needs_vnni=True)
    STORED.parent.mkdir()
    STORED.write_text(stored.to_json() + "\n", "utf-8")
