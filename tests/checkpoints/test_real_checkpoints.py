"""The released files themselves."""

import shutil

import pytest
import safetensors.numpy
from huggingface_hub import hf_hub_download

from keras_vit.checkpoints import CheckpointError, list_pretrained, read
from keras_vit.checkpoints.reading import read_release
from keras_vit.config import variant_of
from tests.checkpoints.samples import save_quietly

pytestmark = [pytest.mark.one_backend, pytest.mark.real_weights]


@pytest.mark.parametrize("release", [r for r in list_pretrained() if r.verified], ids=lambda r: r.source)
def test_verified_entries_describe_their_files(release):
    checkpoint = read_release(release.variant, release.tag)
    config = checkpoint.config
    assert (variant_of(config), config.image_size[0]) == (release.variant, release.image_size)
    assert (config.classes, config.pre_logits) == (release.classes, release.tag == "i21k")
    assert checkpoint.preprocessing == release.preprocessing
    assert read(release.source).provenance == checkpoint.provenance


def test_b16_goes_through_every_format_bit_for_bit(tmp_path):
    checkpoint = read_release("ViTB16", "imagenet")
    original = hf_hub_download(
        checkpoint.provenance.source, "model.safetensors", revision=checkpoint.provenance.revision
    )
    for format in ("npz", "timm", "transformers"):
        checkpoint = read(save_quietly(checkpoint, tmp_path / format, format))
    ours = safetensors.numpy.load_file(tmp_path / "transformers" / "model.safetensors")
    theirs = safetensors.numpy.load_file(original)
    assert len(theirs) == 200 and ours.keys() == theirs.keys()
    for name, array in theirs.items():
        assert ours[name].shape == array.shape and ours[name].tobytes() == array.tobytes(), name
    shutil.rmtree(tmp_path)


def test_other_architectures_are_refused():
    with pytest.raises(CheckpointError, match="Cannot read microsoft/resnet-50: it is a 'resnet' model"):
        read("microsoft/resnet-50")
