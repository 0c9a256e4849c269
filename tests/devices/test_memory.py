"""The estimate of a step's memory, and the settings that follow from the device."""

import dataclasses
import random

import keras
import pytest

import keras_vit as kv
from keras_vit.config import VARIANTS
from keras_vit.devices import cluster, device
from keras_vit.devices.device import Device
from keras_vit.training import get_recipe
from keras_vit.training.workflows import defaults, memory

pytestmark = pytest.mark.one_backend

GIB = 2**30
H100 = Device("gpu", "NVIDIA H100 80GB HBM3", 59 * GIB, 9)
T4 = Device("gpu", "Tesla T4", 11 * GIB, 7)
V3 = Device("tpu", "TPU v3", 15 * GIB)


@pytest.fixture
def settle(monkeypatch):
    """The recipe for a variant, as the script settles it on stand-in devices."""

    def call(found, variant="ViTB16", count=1, layout="data", stored=None, teacher=None, **given):
        where = cluster.Cluster("jax", found.platform, layout, count, count, 0, 1)
        monkeypatch.setattr(cluster, "current", lambda: where)
        monkeypatch.setattr(device, "current", lambda: found)
        recipe = get_recipe("finetune_cifar", variant, **given)
        config = recipe.configure(VARIANTS[variant])
        return defaults.for_device(recipe, config, given=given, stored=stored, teacher=teacher)

    return call


# In float32 and without remat: on a CPU, XLA saves nothing by either.
@pytest.mark.parametrize(
    ("config", "margin"),
    [
        (kv.ViTConfig(image_size=96, patch_size=8, width=64, depth=3, heads=2, mlp_width=256), 3),
        (
            kv.ViTConfig(
                image_size=32, patch_size=8, width=64, depth=3, heads=2, mlp_width=1024, swiglu=True
            ),
            3,
        ),
        (kv.ResNetConfig(image_size=96, units=(2, 1)), 5),
    ],
)
def test_the_estimate_for_an_image_is_above_what_xla_allocates(config, margin):
    jax = pytest.importorskip("jax")
    model = (kv.VisionTransformer if isinstance(config, kv.ViTConfig) else kv.BiT)(config)

    def loss(weights, images):
        return keras.ops.sum(model.stateless_call(weights, [], images, training=True)[0] ** 2)

    images = jax.ShapeDtypeStruct((64, *model.input_shape[1:]), "float32")
    step = jax.jit(jax.grad(loss)).lower([each.value for each in model.trainable_variables], images)
    allocated = step.compile().memory_analysis().temp_size_in_bytes / 64
    assert 1 <= memory.footprint(config, get_recipe("quick")).per_image / allocated < margin


@pytest.mark.parametrize(
    ("found", "precision", "tf32"),
    [
        (H100, "mixed_bfloat16", True),
        (V3, "mixed_bfloat16", None),
        (T4, None, None),
        (Device("cpu"), None, None),
        (Device("mps"), None, None),
    ],
)
def test_bfloat16_and_tf32_are_taken_where_the_device_has_them(settle, found, precision, tf32):
    recipe = settle(found)
    assert (recipe.precision, recipe.tf32) == (precision, tf32)


def test_what_the_user_or_a_stored_run_set_stays(settle):
    given = settle(H100, precision="float32", tf32=False, accumulate=512)
    assert (given.precision, given.tf32, given.accumulate) == ("float32", False, 512)
    first_release = {"batch_size": 512, "accumulate": 64, "precision": None}
    assert settle(H100, stored=first_release) == get_recipe("finetune_cifar", accumulate=64)
    began = settle(H100)
    assert settle(T4, stored=dataclasses.asdict(began)) == began
    assert settle(H100, stored=first_release, batch_size=6).accumulate == 1


def test_the_batch_follows_the_model_the_precision_and_the_memory(settle):
    def images(*arguments, **options):
        recipe = settle(*arguments, **options)
        return recipe.batch_size // recipe.accumulate

    assert images(H100) >= 64 and images(T4) <= 8
    assert images(H100, "ViTTi16") > images(H100) > images(H100, "ViTL16")
    assert images(H100, remat=True) > images(H100) > images(H100, precision="float32")
    assert images(T4, last_blocks=1) > images(T4)
    huge = dict(variant="ViTH14", count=8, remat=True)
    with pytest.warns(UserWarning, match='One image at a time may need .* layout="sharded"'):
        assert images(V3, **huge, optimizer="adamw") == 8
    assert images(V3, **huge, optimizer="adamw", layout="sharded") >= 64


def test_the_optimiser_and_a_teacher_take_room():
    config, recipe = VARIANTS["ViTB16"], get_recipe("quick")
    plain, weights = memory.footprint(config, recipe), 4 * 86_567_656
    assert memory.footprint(config, recipe.replace(optimizer="adamw")).fixed - plain.fixed == weights
    taught = memory.footprint(config, recipe, teacher=config)
    assert taught.fixed - plain.fixed == weights and taught.per_image > plain.per_image


def test_mae_counts_the_kept_patches_and_the_decoder():
    config, recipe = VARIANTS["ViTL16"], get_recipe("mae")
    encoder, decoder = memory.trained_parts(config, recipe)
    assert (encoder.tokens.count, decoder.tokens.count) == (50, 197)
    whole = memory.footprint(config, recipe.replace(objective="labels"))
    assert memory.footprint(config, recipe).per_image < whole.per_image / 2
    assert memory.footprint(config, recipe).fixed > whole.fixed + 4 * 4 * 25e6


def test_a_step_is_cut_evenly_into_the_fewest_batches_that_fit():
    rng = random.Random(0)
    for _ in range(300):
        replicas, share, images = rng.choice([1, 2, 8]), rng.randint(1, 600), rng.randint(1, 300)
        largest = max(size for size in range(1, images + 1) if share % size == 0)
        assert memory.fewest_batches(share * replicas, replicas, images) == share // largest


@pytest.mark.parametrize(
    ("count", "size", "batch_size", "expected"),
    [(8, 384, 512, 8), (1, 384, 512, 64), (1, 32, 1024, 1), (32, 224, 4096, 8), (2, 2000, 14, 7)],
)
def test_a_device_of_unknown_memory_gets_googles_eight_images(settle, count, size, batch_size, expected):
    assert (
        settle(Device("cpu", "CPU"), count=count, image_size=size, batch_size=batch_size).accumulate
        == expected
    )
