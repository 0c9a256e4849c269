import json
from pathlib import Path

import pytest
from PIL import Image

import keras_vit as kv
from tests.cli.test_training_commands import command  # noqa: F401
from tests.systems import slashed
from tests.tiny import randomized
from tests.training import jobs
from tests.training.toys import NAMES, colour_images

pytestmark = pytest.mark.backends("torch")  # It compiles nothing.


def test_noisy_student_saves_a_student_that_then_teaches_with_and_without_labels(command):  # noqa: F811
    Path("pool").mkdir()
    for index, image in enumerate(colour_images(9, seed=3)[0]):
        Image.fromarray(image).save(f"pool/{index}.png")
    line = "noisy_student photos --run_dir run --model tiny.keras --rounds 1 --set dropout_rate=0.2"
    assert "--unlabelled" in command(line)[2]
    status, out, errors = command(f"{line} --unlabelled pool --epochs 0")
    assert status == 0 and "9 of the 9 unlabelled images" in errors
    last = slashed(out).splitlines()[-3:]
    assert last == ["First teacher: 100.0%", "Student 1: 100.0%", "Saved run/model.keras"]
    assert "on 6 images" in out
    rounds = [json.loads(Path(f"run/round_{n}/settings.json").read_text())["settings"] for n in (0, 1)]
    assert [each["recipe"]["dropout_rate"] for each in rounds] == [None, 0.2]
    assert kv.classify(kv.load_pretrained("run"), "pool/2.png")[0].top[0][1] == "red"

    line = "--model tiny.keras --recipe quick_zero_head --steps 1 --json"
    assert "needs a --teacher" in command(f"pretrain photos {line} --run_dir a --unlabelled pool")[2]
    for name, data, images in (
        ("joined", "pretrain photos --unlabelled pool", 33),
        ("flat", "pretrain pool", 9),
        ("nested", "pretrain photos --unlabelled photos/", 30),
    ):
        result = json.loads(command(f"{data} {line} --run_dir {name} --teacher run")[1])
        assert (result["train_images"], result["class_names"]) == (images, list(NAMES))


def test_an_efficientnet_trains_on_single_images_by_the_flag_that_its_refusal_names(command):  # noqa: F811
    randomized(jobs.BATCH_NORMED).save("net.keras")
    line = "finetune photos --run_dir run --model net.keras --steps 1 --batch_size 1"
    assert "--frozen_statistics" in command(line)[2]
    assert command(f"{line} --frozen_statistics")[0] == 0
