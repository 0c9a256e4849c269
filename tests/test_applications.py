import dataclasses
import inspect
import pickle
import socket
import zipfile

import numpy as np
import pytest

import keras_vit as kv
from keras_vit.config import VARIANTS
from keras_vit.models.constructors import ModelArguments, construct
from tests.tiny import TINY_VIT, pixels, randomized, run

pytestmark = pytest.mark.one_backend


def test_every_variant_has_a_constructor_with_the_one_signature():
    for variant in VARIANTS:
        assert getattr(kv, variant).__name__ == variant
    ours, inner = (inspect.signature(f).parameters for f in (kv.ViTB16, construct))
    assert set(ours) == {"weights", *ModelArguments.__annotations__}
    assert all(ours[name].default == inner[name].default for name in ModelArguments.__annotations__)
    assert {name for name in vars(kv.applications) if name[0] != "_"} <= set(kv.__all__)
    assert pickle.loads(pickle.dumps(kv.T2TViT7)) is kv.T2TViT7
    with pytest.raises(TypeError, match=r"ViTB16.* 'tokens_to_token'"):
        kv.ViTB16(weights=None, tokens_to_token="performer")


def test_random_weights_need_no_network(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was opened"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    model = kv.ViTTi16(weights=None, input_shape=(32, 48, 3), classes=10, pooling="avg", name="mine")
    assert (model.name, model.input_shape, model.output_shape) == ("mine", (None, 32, 48, 3), (None, 10))
    assert not kv.metadata_of(model).config.has_class_token


def test_a_keras_file_serves_as_weights(tmp_path):
    model, x = randomized(TINY_VIT, class_names=list("abcde")), pixels((16, 16))
    model.save(tmp_path / "model.keras")
    assert kv.metadata_of(kv.load_pretrained(tmp_path)) == kv.metadata_of(model)
    backbone = kv.load_pretrained(tmp_path / "model.keras", include_top=False, pooling="token")
    np.testing.assert_allclose(run(backbone, x), kv.embed(model, x), atol=1e-5)
    with pytest.raises(ValueError, match=r"another size, not ViTB16; use keras_vit\.load_pretrained"):
        kv.ViTB16(weights=tmp_path / "model.keras")


def test_weights_without_a_head_give_features_and_one_warning(tmp_path):
    randomized(dataclasses.replace(TINY_VIT, classes=0, pre_logits=True)).save(tmp_path / "i21k.keras")
    with pytest.warns(UserWarning, match="classes= .* include_top=False") as caught:
        model = kv.load_pretrained(tmp_path / "i21k.keras", input_shape=(8, 8, 3))
    assert [warning.filename for warning in caught if "head" in str(warning.message)] == [__file__]
    assert model.layers[-1].name == "pre_logits" and model.output_shape == (None, 32)


def test_a_damaged_or_newer_file_is_refused_briefly(tmp_path):
    randomized(TINY_VIT).save(whole := tmp_path / "whole.keras")
    (tmp_path / "cut.keras").write_bytes(whole.read_bytes()[:5000])
    with pytest.raises(ValueError, match=r"cut\.keras is not a whole"):
        kv.load_pretrained(tmp_path / "cut.keras")
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(tmp_path / "newer.keras", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"format_version": 2', b'"format_version": 3'))
    with pytest.raises(ValueError, match=r"^.{0,250}format 3, .* upgrade keras_vit\.$"):
        kv.load_pretrained(tmp_path / "newer.keras")


def test_arguments_change_only_what_they_name_in_a_keras_file(tmp_path):
    options = dict(include_preprocessing=False, input_shape=(None, None, 3), dtype="mixed_bfloat16")
    for more in ({"classifier_activation": None}, {"include_top": False, "pooling": "max"}):
        (model := randomized(TINY_VIT, **options, **more)).save(tmp_path / "model.keras")
        loaded = kv.load_pretrained(tmp_path / "model.keras", name="renamed")
        assert kv.metadata_of(loaded) == kv.metadata_of(model)
        assert loaded.get_layer("block_0").compute_dtype == "bfloat16"
    assert kv.load_pretrained(tmp_path / "model.keras", classes=3).output_shape == (None, 3)
    with pytest.raises(ValueError, match="call its load_weights"):
        kv.ViTB16(weights="best.weights.h5")
