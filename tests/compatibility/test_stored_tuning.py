"""A tuned export's description, as the release that added tuning stored it."""

import dataclasses
import json
from pathlib import Path

import pytest

import keras_vit as kv
from keras_vit.data import InputSpec
from keras_vit.export.agreement import Agreement
from keras_vit.export.tuning_result import Candidate, Tuning
from keras_vit.runtimes.description import Description

STORED = Path(__file__).with_name("tuned") / "description.json"


@pytest.mark.one_backend
def test_a_stored_description_of_a_tuned_export_opens_whole():
    description = Description.from_json(STORED.read_text("utf-8"), STORED)
    assert description.input == InputSpec((16, 16), 3, kv.Preprocessing(), rescale=False)
    assert description.bfloat16 and description.needs_vnni and description.class_names == tuple("abcde")
    # A program that reads the record finds the same keys in the files that today's tuning writes.
    chosen = Candidate("float32", (6, 0), 6748.554754919958, Agreement("class", 42, 1), qualifies=True)
    today = json.loads(json.dumps(dataclasses.asdict(Tuning(0.7, 14, 8, (chosen,), chosen))))
    stored = description.tuning | {"candidates": description.tuning["candidates"][4:5]}
    assert stored.pop("enough_photos") and stored.pop("close_calls")  # Today neither can be lacking.
    assert {key: today.get(key) for key in stored} == stored
