"""An EfficientNet that JAX stored. `python -m tests.compatibility.test_stored_efficientnet` wrote it."""

import json
from pathlib import Path

import keras_vit as kv
from tests.compatibility.stored import NAMES, facts
from tests.compatibility.test_promises import assert_whole
from tests.tiny import randomized

MODEL = Path(__file__).parent / "format_1" / "efficientnet.keras"
EXPECTED = MODEL.with_suffix(".json")


def test_it_opens_whole_on_every_backend():
    assert_whole(facts(kv.load_pretrained(MODEL)), json.loads(EXPECTED.read_text("utf-8")))


if __name__ == "__main__":
    config = kv.EfficientNetConfig(image_size=16, width_factor=0.02, depth_factor=0.5, stages=2, classes=3)
    model = randomized(config, class_names=NAMES, drop_path_rate=0.1)
    model.get_layer("stage_1_unit_0").expand.norm.trainable = False
    model.save(MODEL)
    EXPECTED.write_text(json.dumps(facts(model), indent=1) + "\n", "utf-8")
