import dataclasses

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.training import AdamW, MaskedAutoencoder, get_recipe, train
from tests.tiny import LATER, pixels, randomize, randomized, run
from tests.training import jobs
from tests.training.launch import ROOT
from tests.training.toys import SHALLOW, changed, classifier, colours, weights_of

SMALL = dict(decoder_width=32, decoder_depth=1)
BLOCK = {
    "attention_norm": "layernorm_before",
    "mlp_norm": "layernorm_after",
    "mlp/hidden": "mlp.fc1",
    "mlp/out": "mlp.fc2",
    **{f"attention/{name}": f"attention.{name[0]}_proj" for name in ("query", "key", "value", "out")},
}


def assert_equals_transformers(peer, backbone, images, tolerance):
    from tests.checkpoints.peers import run_torch, torch

    config, theirs = peer.config, {k: v.numpy() for k, v in peer.decoder.state_dict().items()}
    decoder = config.decoder_hidden_size, config.decoder_num_hidden_layers
    ours = MaskedAutoencoder(backbone, config.mask_ratio, *decoder, config.norm_pix_loss)
    ours.mask_token.assign(theirs["mask_token"][0, 0])
    names = {
        "decoder_embedding": "decoder_embed",
        "decoder_norm": "decoder_norm",
        "pixel_head": "decoder_pred",
    }
    names |= {
        f"block_{i}/{a}": f"decoder_layers.{i}.{b}" for i in range(decoder[1]) for a, b in BLOCK.items()
    }
    for variable in (*ours.decoder_embedding.weights, *ours.decoder.weights):
        layer = names[variable.path.removeprefix("decoder/").rpartition("/")[0]]
        variable.assign(theirs[f"{layer}.{'bias' if variable.name in ('bias', 'beta') else 'weight'}"].T)

    outputs, rule = run(ours, images), kv.metadata_of(backbone).preprocessing
    # It keeps the patches with the least noise.
    expected = run_torch(
        peer, images, rule.mean, rule.std, noise=torch.from_numpy(outputs["selected"].copy())
    )
    np.testing.assert_array_equal(outputs["selected"], expected.mask)
    np.testing.assert_allclose(outputs["pixels"], expected.logits, atol=tolerance)
    assert float(ours.compute_loss(y_pred=outputs)) == pytest.approx(float(expected.loss), rel=1e-5)


@pytest.mark.filterwarnings("ignore:The checkpoint has no preprocessor_config")
@pytest.mark.parametrize("norm_pix_loss", [True, pytest.param(False, marks=pytest.mark.backends("torch"))])
def test_the_loss_equals_transformers(norm_pix_loss, tmp_path):
    from tests.checkpoints import peers

    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=48)
    sizes |= dict(decoder_hidden_size=64, decoder_num_hidden_layers=2, decoder_num_attention_heads=2)
    config = peers.transformers.ViTMAEConfig(
        image_size=20, patch_size=4, decoder_intermediate_size=256, norm_pix_loss=norm_pix_loss, **sizes
    )
    peer = peers.randomize(peers.transformers.ViTMAEForPreTraining(config))
    peer.decoder.decoder_pos_embed = type(peer.decoder)(config, 25).decoder_pos_embed  # The fixed table.
    peer.save_pretrained(tmp_path)
    assert_equals_transformers(peer, kv.load_pretrained(tmp_path, include_top=False), pixels((20, 20)), 1e-4)


@pytest.mark.real_weights
@pytest.mark.one_backend
def test_the_loss_equals_transformers_on_the_released_weights():
    from tests.checkpoints.peers import transformers

    backbone = kv.load_pretrained("facebook/vit-mae-base", include_top=False)
    revision = kv.metadata_of(backbone).provenance.revision
    peer = transformers.ViTMAEForPreTraining.from_pretrained("facebook/vit-mae-base", revision=revision)
    assert_equals_transformers(peer, backbone, kv.prepare(backbone, ROOT / "examples/cat.jpg"), 1e-3)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("family", LATER)
def test_the_encoder_sees_the_kept_patches_alone_and_in_their_places(family):
    config = dataclasses.replace(LATER[family], depth=1)
    autoencoder = randomize(MaskedAutoencoder(randomized(config, include_top=False), **SMALL))
    image, other = (pixels(config.image_size, 1, seed=seed) for seed in (0, 1))
    first = run(autoencoder, image)
    hidden = np.ones((*config.image_size, 1), bool)
    hidden[:16, :16, 0] = np.kron(first["selected"].reshape(4, 4), np.ones((4, 4)))
    second, third = (run(autoencoder, np.where(where, other, image)) for where in (hidden, ~hidden))
    assert first["selected"].sum() == 12
    np.testing.assert_allclose(second["pixels"], first["pixels"], atol=1e-5)
    assert np.abs(third["pixels"] - first["pixels"]).max() > 0.01

    # The whole image, with the hidden patches barred from the attention, gives the kept ones the same values.
    block, prefix = autoencoder.backbone.get_layer("block_0"), config.tokens.prefix
    barred, inner = np.pad(first["selected"][0], (prefix, 0)) > 0, autoencoder.decoder_embedding
    _, tokens, *rotation = autoencoder.embedding(image)
    bias = keras.ops.convert_to_tensor(-1e4 * barred[None, None, None], "float32")
    whole = block.feed_forward(block.attend(tokens, {}, bias, *rotation)[0], {})
    expected = keras.ops.convert_to_numpy(autoencoder.backbone.get_layer("encoder_norm")(whole))[0, ~barred]
    seen, call = [], inner.call
    vars(inner)["call"] = lambda z, **_: seen.append(keras.ops.convert_to_numpy(z)[0]) or call(z)
    autoencoder(image)
    np.testing.assert_allclose(np.sort(seen[-1], axis=0), np.sort(expected, axis=0), atol=1e-5)


def test_plain_fit_learns_hidden_pixels_from_the_others_and_reloads(tmp_path):
    keras.utils.set_random_seed(0)
    images = np.tile(255 * np.eye(3, dtype="float32")[:, None, None], (8, 16, 16, 1))
    backbone = randomized(dataclasses.replace(LATER["dinov3"], depth=1), include_top=False)
    before, autoencoder = weights_of(backbone), MaskedAutoencoder(backbone, **SMALL)
    autoencoder.compile(AdamW(0.01))
    losses = autoencoder.fit(images, epochs=40, verbose=0).history["loss"]
    # Without the kept patches, the best guess is the mean colour, at a loss of 1.
    assert losses[0] > 1 and losses[-1] < 0.2
    assert changed(before, backbone) == set(before)
    autoencoder.save(tmp_path / "mae.keras")
    loaded = keras.saving.load_model(tmp_path / "mae.keras")
    for ours, theirs in zip(autoencoder.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert autoencoder.seed_generator.state.numpy()[1] >= 40  # Each step drew a new mask.


@pytest.mark.backends("torch")
def test_the_recipe_trains_a_classifiers_encoder_and_resumes_bit_for_bit(tmp_path):
    config, images = dataclasses.replace(LATER["siglip_clip"], depth=1), kv.data.unlabelled(colours(12))
    options = dict(steps=4, batch_size=6, remat=True, precision="mixed_bfloat16", verbose=0, **SMALL)
    whole, resumed = classifier(config), classifier(config)
    before = weights_of(whole)
    train(whole, images, None, "mae", **options)
    later = {name for name in before if name.startswith(("pooling/", "projection/", "head/"))}
    assert changed(before, whole) == set(before) - later

    stop = jobs.after_batches(2, jobs.terminate)
    with pytest.raises(SystemExit):
        train(resumed, images, None, "mae", run_dir=tmp_path, callbacks=[stop], **options)
    resumed = classifier(config)
    train(resumed, images, None, "mae", run_dir=tmp_path, **options)
    assert not changed(weights_of(whole), resumed)
    assert not changed(weights_of(whole), kv.load_pretrained(tmp_path))


@pytest.mark.one_backend
def test_the_recipe_has_the_authors_settings_and_layer_decay_spares_the_decoder():
    recipe = get_recipe("mae", layer_decay=0.5)
    autoencoder = MaskedAutoencoder(randomized(LATER["dinov2"], include_top=False), **SMALL)
    optimizer = recipe.make_optimizer(800, autoencoder.backbone)
    assert (optimizer.beta_1, optimizer.beta_2, optimizer.decay_rate) == (0.9, 0.95, 0.05)
    assert float(recipe.make_schedule(800)(40)) == pytest.approx(1.5e-4 * 4096 / 256)
    optimizer.build(autoencoder.trainable_variables)
    scales = dict(zip((v.path for v in autoencoder.trainable_variables), optimizer._scales, strict=True))
    assert (scales["block_0/mlp/out/kernel"], scales["decoder/block_0/mlp/out/kernel"]) == (0.25, 1)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (SHALLOW["hybrid"], {}, 'a hybrid.*use the recipe "masked_patches"'),
        (SHALLOW["bit"], {}, "a BiT ResNet"),
        (dataclasses.replace(SHALLOW["vit"], patch_size=16), {}, "two patches or more"),
        (SHALLOW["vit"], dict(mask_rate=0), "mask_rate=0 must be above 0"),
        (SHALLOW["vit"], dict(decoder_width=48), "decoder_width=48 must be a multiple of 32"),
        (SHALLOW["vit"], dict(patch_dropout_rate=0.5), "leave out patch_dropout_rate"),
    ],
)
def test_what_cannot_be_trained_is_refused(config, options, message):
    with pytest.raises(ValueError, match=message):
        train(classifier(config), colours(6), None, "mae", steps=1, batch_size=6, **options)
