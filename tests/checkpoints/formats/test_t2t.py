"""Files, logits and stem tokens that T2T-ViT's own code produced, with every weight random."""

import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.checkpoints import CheckpointError
from keras_vit.checkpoints.containers.any_file import open_container
from keras_vit.checkpoints.containers.safetensors_file import write_safetensors
from keras_vit.checkpoints.containers.tensor import zeros
from keras_vit.config import VARIANTS
from tests.checkpoints.samples import npz_arrays
from tests.tiny import run

pytestmark = pytest.mark.filterwarnings("ignore:T2T-ViT's files have no config")


@pytest.mark.parametrize("kind", ["performer", "transformer"])
def test_the_authors_files_give_their_logits_and_stem_tokens(shared_data, kind):
    expected = npz_arrays(shared_data / f"authors/t2t_{kind}_expected.npz")
    with pytest.warns(UserWarning, match=r"qk_scale=256\*\*-0.5.*a head's width.*4 attention heads"):
        model = kv.load_pretrained(shared_data / f"authors/t2t_{kind}.pth.tar", classifier_activation=None)
    both = keras.Model(model.input, [model.output, model.get_layer("patch_embedding").output])
    found = run(both, expected["pixels"].astype("float32"))
    for name, values in zip(("logits", "stem_tokens"), found, strict=True):
        print(f"largest difference in {name}: {np.abs(values - expected[name]).max():.1e}")
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-4)
    assert kv.metadata_of(model).preprocessing == kv.list_pretrained("T2TViT7")[0].preprocessing


@pytest.fixture
def tensors(shared_data):
    found = open_container(shared_data / "authors/t2t_performer.pth.tar").tensors
    return {name.removeprefix("state_dict_ema."): tensor for name, tensor in found.items()}


def read(folder, tensors):
    write_safetensors(folder / "t2t.safetensors", tensors, b"")
    return kv.checkpoints.read(folder / "t2t.safetensors")


@pytest.mark.one_backend
def test_the_averaged_weights_are_preferred(tensors, tmp_path):
    both = {f"state_dict.module.{name}": zeros(tensor.shape) for name, tensor in tensors.items()}
    both |= {f"state_dict_ema.{name}": tensor for name, tensor in tensors.items()}
    bias = read(tmp_path, both).arrays["head/dense/bias"]
    assert bias.any() and (bias == tensors["head.bias"].read()).all()


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("tokens_to_token.attention2.w", None, "missing: tokens_to_token.attention2.w"),
        ("blocks.0.attn.se_layer.fc.0.weight", (4, 256), "unexpected: blocks.0.attn.se_layer"),
        ("pos_embed", (1, 13, 256), "wrong shape: pos_embed"),
        ("tokens_to_token.project.weight", (100, 576), "100 is not a standard width"),
    ],
)
def test_another_architecture_is_refused_by_name(tensors, tmp_path, name, shape, message):
    edited = {key: tensor for key, tensor in tensors.items() if key != name}
    with pytest.raises(CheckpointError, match=message):
        read(tmp_path, edited | ({name: zeros(shape)} if shape else {}))


@pytest.mark.backends("torch")
def test_the_kind_of_stem_chooses_the_release_and_must_fit_a_file(shared_data, monkeypatch):
    path, asked = shared_data / "authors/t2t_transformer.pth.tar", []
    monkeypatch.setitem(VARIANTS, "T2TViT14", dataclasses.replace(VARIANTS["T2TViT7"], depth=2))
    monkeypatch.setattr(kv.checkpoints.reading, "download", lambda url, _: asked.append(url) or path)
    model = kv.T2TViT14(tokens_to_token="transformer", classes=["a", "b"], input_shape=(32, 48, 3))
    assert [url.rpartition("/")[2] for url in asked] == ["81.7_T2T_ViTt_14.pth.tar"]
    assert kv.metadata_of(model).provenance.tag == "transformer_imagenet"
    with pytest.raises(ValueError, match="holds the other kind of stem"):
        kv.T2TViT14(weights=path, tokens_to_token="performer")
    with pytest.raises(ValueError, match="No 'transformer_imagenet' weights were released for T2TViT7"):
        kv.T2TViT7(tokens_to_token="transformer")
    with pytest.raises(ValueError, match="cannot be fitted to 1; give it 3"):
        kv.T2TViT14(weights=path, input_shape=(64, 64, 1))
