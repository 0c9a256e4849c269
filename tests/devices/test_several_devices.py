"""Several devices and processes against one device. See worker.py for what each set-up does."""

import dataclasses
import json

import keras
import numpy as np
import pytest

import keras_vit as kv
from tests.devices import worker
from tests.systems import slashed
from tests.tiny import pixels, randomized, run
from tests.training import jobs
from tests.training.launch import launch

BACKEND = keras.backend.backend()
FOUR_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
KERNELS = ("block_0/attention/query/kernel", "block_0/mlp/out/kernel", "head/dense/kernel")
WHOLE = [[32, 32], [64, 32], [32, 5]]
HALVED = [[16, 32], [32, 32], [16, 5]]
PAIRED = [[32, 16], [32, 32], [32, 5]]


@dataclasses.dataclass
class SetUp:
    processes: int
    devices: int
    kernels: dict  # By layout: the part of KERNELS on one device.
    environment: dict = dataclasses.field(default_factory=dict)


SET_UPS = {
    "jax": {
        "4 devices": SetUp(
            1, 4, dict(data=WHOLE, tensor=PAIRED, sharded=[[8, 32], [16, 32], [8, 5]]), FOUR_DEVICES
        ),
        "2 processes": SetUp(2, 2, dict(data=WHOLE, sharded=HALVED)),
    },
    "torch": {"2 processes": SetUp(2, 2, dict(data=WHOLE, tensor=PAIRED, sharded=HALVED))},
    "tensorflow": {"mirrored": SetUp(1, 2, dict(data=WHOLE))},
}[BACKEND]


@pytest.fixture(scope="module")
def one_device():
    model = jobs.vit()
    start = jobs.weights(model)
    history = jobs.train_vit(model).history
    assert np.abs(jobs.weights(model) - start).max() > 1e-2
    return model, history


@pytest.fixture(scope="module", params=SET_UPS)
def ran(request, tmp_path_factory):
    set_up, folder = SET_UPS[request.param], tmp_path_factory.mktemp("devices")
    if (BACKEND, set_up.processes) == ("jax", 2):
        pytest.importorskip("orbax.checkpoint")
    jobs.write_photos(folder / "photos")
    flags = (
        "--data=photos --model=ViTTi16 --weights=none --recipe=quick --image_size=32 --batch_size=4 --steps=2"
    )
    layouts = list(set_up.kernels)
    arguments = ["-m", worker.__name__, ",".join(layouts), *flags.split(), f"--layout={layouts[-1]}"]
    output = launch(arguments, folder, set_up.processes, **set_up.environment)
    seen = [json.loads((folder / f"seen_{rank}.json").read_text()) for rank in range(set_up.processes)]
    return set_up, folder, seen, output


def each_layout(ran):
    set_up, _, seen, _ = ran
    return [(layout, process[layout]) for process in seen for layout in set_up.kernels]


def test_weights_and_losses_equal_one_devices(ran, one_device):
    model, history = one_device
    for layout, seen in each_layout(ran):
        np.testing.assert_allclose(seen["weights"], jobs.weights(model), atol=1e-5, rtol=0, err_msg=layout)
        for name in ("loss", "accuracy"):
            np.testing.assert_allclose(seen["history"][name], history[name], atol=1e-5, err_msg=layout)
        saved = keras.saving.load_model(ran[1] / layout / "model.keras")
        np.testing.assert_array_equal(jobs.weights(saved), np.float32(seen["weights"]))


def test_weights_and_the_optimisers_state_are_split_as_the_layout_says(ran):
    set_up = ran[0]
    for layout, seen in each_layout(ran):
        assert seen["report"].startswith(f"{BACKEND} on {set_up.devices} CPU devices")
        for kernel, part in zip(KERNELS, set_up.kernels[layout], strict=True):
            shapes = [shape for path, shape in seen["shapes"].items() if kernel.replace("/", "_") in path]
            assert [seen["shapes"][kernel], *shapes] == [part] * 5, (layout, kernel)


@pytest.mark.backends("jax", "torch")
def test_the_later_families_options_split_and_equal_one_device(ran):
    for seen in ran[2] if "tensor" in ran[0].kernels else ():
        later = seen["tensor"]["later"]
        assert later["gate"] == [32, 32]
        np.testing.assert_allclose(later["weights"], jobs.weights(jobs.later_family()), atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def batch_normed():
    return jobs.weights(jobs.batch_normed())


def test_batch_norm_sees_the_whole_batch_on_every_process(ran, batch_normed):
    for seen in ran[2]:
        np.testing.assert_allclose(seen["batch_normed"], batch_normed, atol=1e-4, rtol=0)


def test_nine_samples_evaluate_and_predict_exactly(ran, one_device):
    model, _ = one_device
    nine = jobs.images(9, 2)
    logits = run(model, np.stack([nine.image(i) for i in range(9)]).astype("float32"))
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(9), nine.labels])
    for layout, seen in each_layout(ran):
        assert seen["history"]["val_loss"][-1] == pytest.approx(loss, abs=1e-5), layout
        assert seen["history"]["val_accuracy"][-1] == pytest.approx(np.mean(logits.argmax(1) == nine.labels))
        np.testing.assert_allclose(seen["predictions"], run(model, pixels((16, 16), 9)), atol=1e-5)
        if ran[0].processes == 1:
            scores = [result.top[0][2] for result in kv.classify(model, pixels((16, 16), 9))]
            np.testing.assert_allclose(seen["classified"], scores, atol=1e-5)


def test_sigterm_to_one_process_saves_and_stops_them_all(ran):
    for layout, seen in each_layout(ran):
        assert seen["sigterm"] == "SystemExit: 143"
        orbax = BACKEND == "jax" and ran[0].processes > 1 and layout != "data"
        # The third step was saved before its validation.
        assert seen["saved"] == [f"0000000{n}.{kind}" for n in (3, 4) for kind in ("npz", *["orbax"] * orbax)]


@pytest.mark.backends("jax", "torch")
def test_processes_talk_only_in_logged_steps_and_save_at_the_next_after_sigterm(ran):
    for seen in ran[2] if ran[0].processes > 1 else ():
        assert seen["quiet"] == {"stop": "SystemExit: 143", "talking": [0, 4, 8], "saved": ["00000008.npz"]}


@pytest.mark.backends("tensorflow")
def test_no_iterator_outlives_its_run_to_stall_a_later_one(ran):
    assert ran[2][0]["data"]["iterators"] == 0


@pytest.mark.backends("torch")
def test_loss_scaling_with_split_weights_equals_one_device(ran, one_device):
    for layout in ("sharded", "tensor"):
        np.testing.assert_allclose(ran[2][0][layout]["scaled"], jobs.weights(one_device[0]), atol=1e-5)


@pytest.mark.backends("tensorflow", "torch")
def test_replicas_drop_different_units_and_still_resume_bit_for_bit(ran):
    for seen in ran[2]:
        first, second = seen["dropout"]["seeds"]
        assert first != second and seen["dropout"]["equal"]


@pytest.mark.backends("torch")
def test_attention_is_right_when_kernels_dwarf_the_activations(ran):
    expected = run(randomized(worker.WIDE), pixels((16, 16)))
    for layout in ("sharded", "tensor"):
        np.testing.assert_allclose(ran[2][0][layout]["wide"], expected, atol=1e-5, err_msg=layout)
        # Attention dropout takes the plain products, here with a rate too low to drop anything.
        np.testing.assert_allclose(ran[2][0][layout]["dropping"], expected, atol=1e-5, err_msg=layout)


def test_what_would_train_wrongly_is_refused_on_every_process(ran):
    set_up, _, seen, _ = ran
    expected = {}
    if (BACKEND, set_up.processes) != ("jax", 2):
        expected["built_early"] = "distribute() first"
    if set_up.processes > 1:
        expected |= dict(own_folders="Every host must reach the same run_dir", chief_fails="Not a directory")
    if BACKEND == "torch":
        expected["convolutions"] = 'use layout="data"'
    if BACKEND == "tensorflow":
        expected |= dict(global_clipnorm="with clip_norm=", gradient_accumulation_steps="with accumulate")
    for process in seen:
        assert (
            f"use a multiple of {2 * set_up.devices}" in process["data"]["odd_batch"]
        )  # It accumulates two.
        for name, way_out in expected.items():
            assert way_out in process["refusals"][name]


def test_a_stopped_run_continues_on_one_device(ran, one_device):
    expected = jobs.weights(one_device[0])
    for layout in ran[0].kernels:
        jobs.train_vit(model := jobs.vit(), run_dir=ran[1] / f"{layout}_stopped", on_fresh_start=pytest.fail)
        np.testing.assert_allclose(jobs.weights(model), expected, atol=1e-5, rtol=0, err_msg=layout)


def test_train_tpu_runs_and_its_model_loads_on_one_device(ran):
    set_up, folder, _, output = ran
    assert output.count(f"Training with {BACKEND} on {set_up.devices} CPU devices") == len(set_up.kernels) + 1
    assert slashed(output).endswith("The model is runs/vit/model.keras\n")
    assert jobs.log_of(folder / "runs" / "vit")[-1]["step"] == 2
    model = keras.saving.load_model(folder / "runs" / "vit" / "model.keras")
    assert kv.metadata_of(model).class_names == ("cat", "dog")
    scores = run(model, pixels((32, 32)))
    assert np.isfinite(scores).all() and np.abs(scores - 0.5).max() > 1e-4
