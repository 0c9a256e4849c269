import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.models.surgery import with_taps
from tests.tiny import LATER, TINY_BIT, TINY_VIT, pixels, randomize, randomized, run

TAPS = ("block_0/token", "block_0/avg", "block_1/max")


@pytest.fixture(scope="module")
def whole():
    return randomized(dataclasses.replace(LATER["dinov3"], depth=3))


@pytest.fixture(scope="module")
def cut(whole):
    model = with_taps(whole, TAPS)
    randomize(keras.Sequential([model.get_layer("standardization"), model.get_layer("head")]))
    return model


def test_the_head_reads_the_pooled_blocks_and_later_ones_are_gone(whole, cut, tmp_path):
    x, prefix = pixels((16, 16)), kv.metadata_of(whole).config.tokens.prefix
    first, second = run(keras.Model(whole.input, [whole.get_layer(f"block_{i}").output for i in (0, 1)]), x)
    features = np.hstack([first[:, 0], first[:, prefix:].mean(axis=1), second[:, prefix:].max(axis=1)])
    mean, scale, kernel, bias = cut.get_weights()[-4:]
    expected = kv.inference.api.probabilities((features - mean) * scale @ kernel + bias, False)
    assert [block.name for block in kv.models.blocks_of(cut)] == ["block_0", "block_1"]
    cut.save(tmp_path / "model.keras")
    np.testing.assert_allclose(run(kv.load_pretrained(tmp_path / "model.keras"), x), expected, atol=1e-5)


@pytest.mark.one_backend
def test_surgery_keeps_the_taps_and_a_backbone_loses_them(cut):
    for changed in (kv.with_lora(cut, 2), kv.with_resolution(cut, 24), kv.with_head(cut, ["a", "b"])):
        assert kv.metadata_of(changed).config.taps == TAPS
        for ours, theirs in zip(
            *(m.get_layer("standardization").weights for m in (changed, cut)), strict=True
        ):
            np.testing.assert_array_equal(ours, theirs)
            assert not ours.trainable
    assert kv.with_features(cut, [-1]).output_shape == (None, 4, 4, 32)


@pytest.mark.one_backend
def test_tokens_merge_in_a_model_with_taps():
    merged = kv.with_token_merging(with_taps(randomized(TINY_VIT), TAPS), 2)
    assert run(merged, pixels((16, 16))).shape == (2, 5)


@pytest.mark.one_backend
def test_a_resnet_is_cut_inside_a_stage():
    model = with_taps(randomized(TINY_BIT), ["stage_0_unit_0/avg"])
    assert [block.name for block in kv.models.blocks_of(model)] == ["stage_0_unit_0"]
    assert kv.models.cost(kv.metadata_of(model).config).parameters == model.count_params()


@pytest.mark.one_backend
@pytest.mark.parametrize("format", ["npz", "timm", "transformers"])
def test_other_libraries_formats_refuse_taps(format, tmp_path):
    with pytest.raises(ValueError, match=r"several blocks.*Nothing was written"):
        kv.checkpoints.save(with_taps(randomized(TINY_VIT), TAPS), tmp_path / "out", format)


@pytest.mark.one_backend
def test_unknown_taps_are_refused():
    with pytest.raises(ValueError, match="block_0/sum"):
        dataclasses.replace(TINY_VIT, taps=["block_0/sum"])
    with pytest.raises(ValueError, match="block_7"):
        kv.models.cost(dataclasses.replace(TINY_VIT, taps=["block_7/avg"]))


@pytest.mark.one_backend
def test_the_last_tap_of_a_distilled_deit_is_what_its_heads_read():
    model, x = randomized(dataclasses.replace(TINY_VIT, distillation_token=True)), pixels((16, 16))
    tapped = with_taps(model, ["block_0/avg", "pre_logits"])
    np.testing.assert_allclose(kv.embed(tapped, x)[:, 32:], kv.embed(model, x), atol=1e-5)
