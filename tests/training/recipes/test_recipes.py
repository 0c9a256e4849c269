import dataclasses
import json
import math

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.config import VARIANTS
from keras_vit.devices import precision
from keras_vit.training import (
    RECIPES,
    freeze_all_but_last,
    get_recipe,
    layer_rate_scales,
    repeat,
    sweep,
    train,
)
from keras_vit.training.engine import manifest, trainee
from tests.tiny import TINY_BIT, TINY_HYBRID, TINY_VIT, randomized
from tests.training.toys import SHALLOW, changed, classifier, colours, weights_of

SHORT = dict(steps=3, warmup_steps=1, batch_size=6, verbose=0)


@pytest.mark.one_backend
def test_the_papers_tables():
    def row(name, variant):
        r = get_recipe(name, variant)
        return r.epochs, r.learning_rate, r.decay, r.weight_decay, r.dropout_rate, r.clip_norm, r.batch_size

    assert row("jft", "ViTB32") == (7, 8e-4, "linear", 0.1, 0, None, 4096)
    assert row("jft", "ViTH14") == (14, 3e-4, "linear", 0.1, 0, None, 4096)
    assert row("jft", "R50ViTL32")[1] == 2e-4
    assert row("imagenet21k", "ViTB16") == (90, 1e-3, "linear", 0.03, 0.1, None, 4096)
    assert row("imagenet", "ViTL16") == (300, 3e-3, "cosine", 0.3, 0.1, 1, 4096)
    best = get_recipe("finetune_imagenet_polyak", "ViTH14")
    assert (best.image_size, best.polyak, best.steps, best.batch_size) == (518, 0.9999, 20_000, 512)
    assert get_recipe("plain_s16").held_out == 0.01
    assert get_recipe("jft", "ViTH14", learning_rate=1).learning_rate == 1


@pytest.mark.one_backend
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_fits_every_variant_and_can_be_stored(name):
    for variant, config in VARIANTS.items():
        recipe = get_recipe(name, variant)
        assert not recipe.config_changes(recipe.configure(config))
    optimizer = recipe.make_optimizer(recipe.total_steps(1_281_167))
    config = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    assert keras.optimizers.deserialize(config).get_config() == optimizer.get_config()
    assert json.loads(json.dumps(manifest.plain(recipe)))["name"] == name


@pytest.mark.one_backend
def test_overrides():
    recipe = get_recipe("deit", steps=50, warmup_steps=5, flip=False)
    assert (recipe.epochs, recipe.warmup_fraction, recipe.total_steps(10**6)) == (None, None, 50)
    assert recipe.augmentation == dataclasses.replace(RECIPES["deit"].augmentation, flip=False)
    with pytest.warns(UserWarning, match="cut to 4"):
        assert get_recipe("jft").make_schedule(20).warmup_steps == 4
    for overrides, message in [
        (dict(steps=1, epochs=1), "one of steps and epochs"),
        (dict(accumulate=3), "must divide batch_size"),
        (dict(learning_rate="fast"), "learning_rate"),
        (dict(architecture={"prelogits": True}), "prelogits"),
        (dict(architecture=None), "must be a dict"),
        (dict(remat="no"), 'remat="no"'),
        (dict(clip_norm="off"), 'clip_norm="off" must be a number above 0'),
        (dict(layer_decay=75), "at most 1"),
        (dict(weight_decay=math.inf), "weight_decay=inf must be a number of at least 0"),
        (dict(precision="half"), "mixed_float16"),
        (dict(patience=0), "at least 1"),
        (dict(temperature=None), "temperature=None"),
        (dict(distillation_weight=2), "from 0 to 1"),
        (dict(image_size="big"), "image_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            get_recipe("deit", **overrides)
    with pytest.raises(ValueError, match="finetune_cifar"):
        get_recipe("cifar")


@pytest.mark.one_backend
def test_adapt_gives_the_model_that_a_recipe_was_written_for():
    model, recipe = classifier(), get_recipe("imagenet21k", image_size=24)
    with pytest.warns(UserWarning, match=r"recipe.adapt\(model\)"):
        train(model, colours(6), None, recipe, steps=1, batch_size=2, warmup_steps=0, verbose=0)
    adapted = recipe.adapt(model)
    assert adapted.input_shape == (None, 24, 24, 3)
    assert "pre_logits/dense/kernel" in weights_of(adapted)
    np.testing.assert_array_equal(weights_of(adapted)["head/dense/bias"], -10)
    assert recipe.adapt(adapted) is adapted


@pytest.mark.one_backend
@pytest.mark.parametrize(("family", "name"), [("vit", "deit"), ("hybrid", "augreg_medium1"), ("bit", "jft")])
def test_pretraining_recipes_train_every_weight_of_each_family(family, name):
    recipe = get_recipe(name)
    config = dataclasses.replace(recipe.configure(SHALLOW[family]), dropout_rate=0, drop_path_rate=0)
    model = classifier(config, new_head=False)
    before = weights_of(model)
    assert np.isfinite(train(model, colours(12), None, recipe, **SHORT).history["loss"]).all()
    # A key's bias shifts all of a query's logits alike, so its gradient is zero but for rounding.
    assert changed(before, model) >= {name for name in before if not name.endswith("key/bias")}


def test_accumulation_and_rematerialisation_change_no_weight():
    options = dict(SHORT, polyak=0.5, weight_decay=0.1, layer_decay=0.5, mixup=0, class_weights=[1, 2, 3])
    plain, frugal = classifier(new_head=False), classifier(new_head=False)
    start = weights_of(plain)
    train(plain, colours(18), None, "quick_zero_head", crop=False, flip=False, **options)
    train(
        frugal,
        colours(18),
        None,
        "quick_zero_head",
        crop=False,
        flip=False,
        accumulate=3,
        remat=True,
        **options,
    )
    for name, value in weights_of(plain).items():
        np.testing.assert_allclose(weights_of(frugal)[name], value, atol=1e-5)
    assert np.abs(weights_of(plain)["head/dense/kernel"] - start["head/dense/kernel"]).max() > 1e-3
    assert not kv.models.blocks_of(frugal)[0].remat


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("family", "adapted"),
    [
        ("vit", {"block_0/attention/query/kernel", "block_0/attention/value/kernel"}),
        ("bit", {f"stage_0_unit_0/conv{n}/kernel" for n in (1, 2, 3)}),
    ],
)
def test_lora_is_merged_into_the_users_model_also_when_the_run_was_finished(family, adapted, tmp_path):
    model, again = (classifier(SHALLOW[family], new_head=False) for _ in range(2))
    before = weights_of(model)
    for each in (model, again):
        train(each, colours(12), None, "quick_zero_head", lora_rank=2, run_dir=tmp_path, **SHORT)
    assert changed(before, model) == adapted | {"head/dense/kernel", "head/dense/bias"}
    assert not changed(weights_of(model), again)
    assert not changed(weights_of(model), keras.saving.load_model(tmp_path / "model.keras"))
    with pytest.raises(ValueError, match="data"):
        train(model, colours(12, seed=1), None, "quick_zero_head", lora_rank=2, run_dir=tmp_path, **SHORT)


def test_only_the_last_blocks_move():
    model = classifier(TINY_VIT, new_head=False)
    before = weights_of(model)
    train(model, colours(12), None, "quick_zero_head", last_blocks=1, **SHORT)
    assert {name.split("/")[0] for name in changed(before, model)} == {"block_1", "encoder_norm", "head"}


@pytest.mark.one_backend
def test_depth_is_counted_from_the_head():
    hybrid, bit = randomized(TINY_HYBRID), randomized(TINY_BIT)
    scales = layer_rate_scales(hybrid, 0.5)
    assert [scales[n] for n in ("head", "encoder_norm", "block_1", "block_0")] == [1, 1, 0.5, 0.25]
    assert {scales[n] for n in ("class_token", "patch_embedding", "stage_1_unit_0", "root")} == {0.125}
    assert list(layer_rate_scales(bit, 0.5).values()) == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 1]
    freeze_all_but_last(bit, 1)
    assert {v.path.split("/")[0] for v in bit.trainable_weights} == {"stage_1_unit_0", "final_norm", "head"}


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_learns_and_warns_on_a_cpu_without_it(policy, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : fma avx2 f16c")
    monkeypatch.setattr(precision, "_CPU_INFO", tmp_path / "cpuinfo")
    model, views, real = classifier(), [], trainee.view_for
    monkeypatch.setattr(trainee, "view_for", lambda *given: views.append(real(*given)) or views[0])
    with pytest.warns(UserWarning, match="slower than float32"):
        history = train(model, colours(12), None, "quick_zero_head", precision=policy, epochs=12, verbose=0)
    assert history.history["loss"][-1] < 0.8 * math.log(3)
    assert kv.models.blocks_of(views[0])[0].dtype_policy.name == policy
    assert weights_of(model)["head/dense/kernel"].any()


@pytest.mark.one_backend
@pytest.mark.filterwarnings("error")
def test_no_warning_on_a_cpu_with_bfloat16(monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("flags : avx2 avx512_bf16")
    monkeypatch.setattr(precision, "_CPU_INFO", tmp_path / "cpuinfo")
    precision.warn_if_slower("bfloat16")
    with pytest.raises(UserWarning, match="no float16"):
        precision.warn_if_slower("float16")


@pytest.mark.one_backend
def test_the_sweep_picks_the_rate_that_learns_and_runs_are_averaged(tmp_path):
    options = dict(steps=12, warmup_steps=0, batch_size=6, image_size=20, last_blocks=0, verbose=0)
    with pytest.warns(UserWarning, match="diverged at the learning rate 1e\\+38"):
        found = sweep(classifier, colours(30), "finetune_pets", rates=[0, 0.03, 1e38], **options)
    assert found.best_rate == 0.03
    assert list(found.accuracies.values()) == pytest.approx([1 / 3, 1, math.nan], nan_ok=True)

    faint, test = colours(30, strength=4), colours(60, seed=1, strength=4)
    runs = repeat(classifier, faint, test, "finetune_pets", runs=2, run_dir=tmp_path, **options)
    saved = [kv.load_pretrained(tmp_path / f"seed_{seed}") for seed in (0, 1)]
    assert saved[0].input_shape == (None, 20, 20, 3)
    assert changed(weights_of(saved[0]), saved[1])
    assert runs.accuracies[1] == pytest.approx(kv.evaluation.report(saved[1], test).accuracy)
    assert (runs.mean, runs.std) == pytest.approx((np.mean(runs.accuracies), np.std(runs.accuracies, ddof=1)))
