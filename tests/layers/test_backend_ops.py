"""Each backend's quick forms against the forms of the paper."""

import contextlib
import dataclasses
import re
import types

import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.layers import backend_ops
from keras_vit.layers.seeds import Seeds
from tests.tiny import TINY_VIT, pixels, randomized, run

X = pixels((16, 16))


def outputs_and_update(model):
    before, outputs = model.get_weights(), run(model, X)
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    model.train_on_batch(X, np.arange(2))
    return [outputs, *map(np.subtract, model.get_weights(), before)]


@pytest.mark.filterwarnings("error:Gradients do not exist")
@pytest.mark.parametrize(
    ("changes", "merge"),
    [
        ({"gelu": "exact"}, 3),
        ({"mlp_width": 512, "layer_scale": 0.5}, 0),  # Wide enough for GELU to be recomputed.
        pytest.param({"qkv_bias": False, "pooling": "map", "depth": 1}, 0, marks=pytest.mark.one_backend),
    ],
)
def test_outputs_and_gradients_equal_the_textbooks(changes, merge):
    results = []
    for forms in (contextlib.nullcontext, backend_ops.textbook_forms):
        with forms():
            model = kv.with_token_merging(randomized(dataclasses.replace(TINY_VIT, **changes)), merge)
            results.append(outputs_and_update(model))
    assert not np.array_equal(results[0][0], results[1][0]), "Both runs took one path."
    for quick, textbook in zip(*results, strict=True):
        np.testing.assert_allclose(quick, textbook, atol=2e-5)


@pytest.mark.backends("jax", "tensorflow")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 0.05)])
def test_the_gradients_for_cpus_hold_under_remat(dtype, tolerance):
    config = dataclasses.replace(TINY_VIT, mlp_width=512, depth=1, pooling="avg", gelu="exact")
    results = []
    for forms in (contextlib.nullcontext, backend_ops.textbook_forms):
        with forms():
            model = randomized(config, dtype=dtype)
            model.get_layer("block_0").remat = quick = not results
            assert backend_ops.on_cpu("jax", "tensorflow") == quick
            results.append(np.concatenate(outputs_and_update(model)[1:], axis=None))
    assert np.linalg.norm(results[0] - results[1]) < tolerance * np.linalg.norm(results[1])


@pytest.mark.backends("jax", "tensorflow")
def test_an_accelerator_gets_none_of_the_gradients_for_cpus(monkeypatch):
    if keras.backend.backend() == "jax":
        monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    else:
        devices = [types.SimpleNamespace(device_type=kind) for kind in ("CPU", "GPU")]
        monkeypatch.setattr("tensorflow.config.list_logical_devices", lambda: devices)
    assert not backend_ops.on_cpu("jax", "tensorflow")


@pytest.mark.backends("jax")
def test_the_padded_form_for_gpus_gives_the_same_outputs_and_gradients(monkeypatch):
    import jax

    expected, attention, lengths = (
        outputs_and_update(randomized(TINY_VIT)),
        jax.nn.dot_product_attention,
        set(),
    )

    def on_the_cpu(q, k, v, implementation, **options):
        lengths.update([q.shape[1], k.shape[1]])
        return attention(q, k, v, **options)

    monkeypatch.setattr(backend_ops, "has_fused_attention", lambda *_: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", on_the_cpu)
    for found, wanted in zip(outputs_and_update(randomized(TINY_VIT)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=2e-5)
    assert lengths == {18}


@pytest.mark.backends("jax")
@pytest.mark.parametrize(
    ("capability", "remat", "fused"), [("9.0", False, True), ("8.0", True, True), ("7.5", True, False)]
)
def test_cudnn_attention_trains_with_a_class_token_from_ampere_on(capability, remat, fused, monkeypatch):
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    model = randomized(TINY_VIT, dtype="mixed_bfloat16")
    model.get_layer("block_0").remat = remat
    weights = [variable.value for variable in model.trainable_variables]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)])
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    gradient = jax.grad(lambda weights: model.stateless_call(weights, [], X, training=True)[0].max())
    text = jax.jit(gradient).trace(weights).lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmhaSoftmaxBackward" in text) == ("__cudnn$" in text) == fused
    assert "accumulation_type" not in text  # Older GPUs lack the products that JAX's own attention asks for.
    with keras.device("cpu"):
        assert not backend_ops.has_fused_attention(keras.ops.zeros((1, 2, 1, 8), "bfloat16"))


@pytest.mark.backends("torch")
def test_the_sigmoid_form_of_gelu_is_as_exact_as_torchs_own():
    import torch

    x = torch.cat([torch.linspace(-12, 12, 10_001), torch.tensor([-1e30, 1e30])])
    exact = torch.nn.functional.gelu(x.double(), approximate="tanh")
    np.testing.assert_allclose(backend_ops.gelu(x, approximate=True), exact, rtol=2e-7, atol=3e-7)


@pytest.mark.backends("torch")
def test_dropout_draws_what_keras_would_without_reading_its_seed_from_the_device(monkeypatch):
    import torch

    ours, theirs = Seeds(7), keras.random.SeedGenerator(7)
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))
    for state in ([7, 0], [3, 40]):
        for generator in (ours, theirs):
            generator.state.assign(np.array(state, "int32"))
        for _ in range(3):
            assert torch.equal(keras.random.uniform((4,), seed=ours), keras.random.uniform((4,), seed=theirs))
        assert torch.equal(ours.state.value, theirs.state.value)
    assert len(reads) == 2


def test_a_model_quantised_by_keras_saves_and_reloads(tmp_path):
    exact, model = run(randomized(TINY_VIT), X), randomized(TINY_VIT)
    model.quantize("int8")
    quantised = run(model, X)
    assert 1e-5 < np.abs(quantised - exact).max() < 0.05
    model.save(tmp_path / "int8.keras")
    loaded = kv.load_pretrained(tmp_path / "int8.keras")
    assert loaded.get_layer("block_1").attention.key.quantization_mode == "int8"
    np.testing.assert_array_equal(run(loaded, X), quantised)


@pytest.mark.backends("tensorflow")
def test_xla_is_on_for_all_but_tiny_vits(tmp_path):
    with kv.layers.initializers.blank_weights():
        large = kv.VisionTransformer(dataclasses.replace(TINY_VIT, image_size=224, depth=1, pooling="avg"))
    assert large.jit_compile and not randomized(TINY_VIT).jit_compile
    large.save(tmp_path / "large.keras")
    assert kv.load_pretrained(tmp_path / "large.keras").jit_compile


@pytest.mark.backends("torch")
@pytest.mark.parametrize("positions", ["sincos2d", "rope"])
def test_a_step_on_torch_sends_nothing_to_the_device_that_it_would_wait_for(positions, monkeypatch):
    import torch

    model = randomized(dataclasses.replace(TINY_VIT, positions=positions), classifier_activation=None)
    loss, images, targets = kv.training.SoftmaxCrossEntropy(), torch.tensor(X), torch.eye(2, 5)
    weights, as_tensor = torch.tensor([0.5, 2.0]), torch.as_tensor
    expected = keras.losses.Loss.__call__(loss, targets, model(images), weights)
    monkeypatch.setattr(
        torch, "as_tensor", lambda x, **kw: as_tensor(x, **kw) if torch.is_tensor(x) else pytest.fail(repr(x))
    )
    assert torch.equal(loss(targets, model(images, training=True), weights), expected)


@pytest.mark.backends("jax")
def test_a_step_on_jax_updates_the_kernels_without_copying_them():
    import jax

    block, x = kv.layers.TransformerBlock(32, 4, 48), np.ones((2, 5, 32), "float32")
    block.build(x.shape)

    def loss(weights, x):
        return (block.stateless_call(weights, [], x, training=True)[0] ** 2).sum()

    def step(weights, x):
        gradients, onward = jax.grad(loss, (0, 1))(weights, x)
        return jax.tree.map(lambda w, g: w - g, weights, gradients), onward

    weights = [variable.value for variable in block.trainable_variables]
    text = jax.jit(step, donate_argnums=0).lower(weights, x).compile().as_text()
    assert "f32[32,48]" in text and not re.search(r"f32\[(32,48|48,32)\]\S* copy\(%weights", text)


@pytest.mark.backends("torch")
def test_prediction_on_torch_skips_keras_inside_blocks_but_not_hooks_dropout_or_checks(monkeypatch):
    import torch

    model, called, usual = randomized(TINY_VIT), [], keras.layers.Layer.__call__
    expected, block = model(X).detach(), model.get_layer("block_0")
    dropping = randomized(dataclasses.replace(TINY_VIT, drop_path_rate=0.5))
    monkeypatch.setattr(
        keras.layers.Layer, "__call__", lambda self, *a, **k: called.append(self) or usual(self, *a, **k)
    )
    np.testing.assert_allclose(model.predict_on_batch(X), expected, atol=1e-6)
    assert model in called and not {block, block.mlp, block.mlp_norm} & set(called)
    hooked = []
    for layer in (block, block.mlp, block.mlp_norm):
        layer.register_forward_hook(lambda layer, *_: hooked.append(layer))
    model.predict_on_batch(X)
    assert hooked == [block.mlp_norm, block.mlp, block]
    with torch.no_grad():
        assert not torch.equal(dropping(X, training=True), dropping(X))
        with pytest.raises(ValueError, match="incompatible"):
            model.get_layer("block_1")(torch.ones(2, 5, 7))


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("kind", "waits"), [("mps", True), ("cuda", False)])
def test_only_cuda_gets_a_constant_without_waiting(kind, waits, monkeypatch):
    import torch

    monkeypatch.setattr(keras.ops, "zeros", lambda _: types.SimpleNamespace(device=torch.device(kind)))
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: (device.type, not non_blocking))
    assert backend_ops.constant([1.0]) == (kind, waits)


@pytest.mark.backends("jax")
def test_bfloat16_on_a_cpu_asks_xla_for_the_products_that_it_has_kernels_for():
    import jax

    model = randomized(TINY_VIT, include_top=False, dtype="mixed_bfloat16")
    x = pixels((16, 16))
    with backend_ops.textbook_forms():
        expected = np.asarray(model(x), "float32")
    np.testing.assert_allclose(np.asarray(model(x), "float32"), expected, atol=0.1)
    text = jax.jit(model.get_layer("block_0")).lower(np.ones((2, 17, 32), "float32")).as_text()
    results = re.findall(r"dot_general.*xbf16>\) -> tensor<.*x(\w+)>", text)
    assert results == ["f32"] * 8
