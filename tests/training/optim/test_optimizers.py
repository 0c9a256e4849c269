import keras
import numpy as np
import pytest

from keras_vit.training.objectives.losses import SigmoidCrossEntropy, SoftmaxCrossEntropy, accuracy_metric
from keras_vit.training.optim.optimizers import AdamW, Momentum
from keras_vit.training.optim.schedules import WarmupDecay

STEPS = 20
SCHEDULES = {
    "cosine": dict(warmup_steps=5),
    "linear": dict(warmup_steps=5, decay="linear", end_rate=1e-5),
    "floored": dict(warmup_steps=3, start_rate=1e-3, end_rate=1e-2),
    "constant": dict(warmup_steps=4, decay="constant"),
    "no warm-up": dict(),
}


def optax_schedule(optax, name, peak):
    rise = optax.linear_schedule(0, peak, 5)
    return {
        "cosine": optax.warmup_cosine_decay_schedule(0, peak, 5, STEPS),
        "linear": optax.join_schedules([rise, optax.linear_schedule(peak, 1e-5, STEPS - 5)], [5]),
        "floored": optax.warmup_cosine_decay_schedule(1e-3, peak, 3, STEPS, end_value=1e-2),
        "constant": optax.warmup_constant_schedule(0, peak, 4),
        "no warm-up": optax.cosine_decay_schedule(peak, STEPS),
    }[name]


def small_model():
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(8, "tanh", name="low"), keras.layers.Dense(3, name="top")]
    )
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=w.shape).astype("float32") for w in model.weights])
    return model


def examples(count):
    rng = np.random.default_rng(1)
    return rng.normal(size=(count, 6)).astype("float32"), np.eye(3, dtype="float32")[
        rng.integers(3, size=count)
    ]


def fitted(optimizer, batch_size, count=12 * STEPS):
    model = small_model()
    model.compile(optimizer, SoftmaxCrossEntropy())
    model.fit(*examples(count), batch_size=batch_size, shuffle=False, verbose=0)
    return model


def assert_same(ours, theirs, tolerance=1e-5):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule_equals_optax(name):
    theirs = optax_schedule(pytest.importorskip("optax"), name, 0.1)
    ours = WarmupDecay.from_config(WarmupDecay(0.1, STEPS, **SCHEDULES[name]).get_config())
    steps = np.arange(STEPS + 3)
    np.testing.assert_allclose(keras.ops.convert_to_numpy(ours(steps)), theirs(steps), atol=1e-7)


@pytest.mark.parametrize(
    ("kind", "schedule", "polyak"),
    [(AdamW, "linear", None), (AdamW, "cosine", 0.9), (Momentum, "cosine", None), (Momentum, "linear", 0.9)],
)
def test_twenty_steps_of_fit_equal_optax(kind, schedule, polyak):
    optax, jax = pytest.importorskip("optax"), pytest.importorskip("jax")
    rate, kernels = optax_schedule(optax, schedule, 0.05), [True, False, True, False]
    if kind is AdamW:
        rule, decay = optax.adamw(rate, weight_decay=0.1, mask=kernels), 0.1
    else:
        rule, decay = optax.sgd(rate, momentum=0.9), 0.0
    rule, averaging = optax.chain(optax.clip_by_global_norm(1.0), rule), optax.ema(polyak or 0.0)

    def loss(w, x, y):
        return optax.softmax_cross_entropy(jax.numpy.tanh(x @ w[0] + w[1]) @ w[2] + w[3], y).mean()

    @jax.jit
    def step(weights, state, average_state, x, y):
        updates, state = rule.update(jax.grad(loss)(weights, x, y), state, weights)
        weights = optax.apply_updates(weights, updates)
        return weights, state, *averaging.update(weights, average_state)

    start = weights = small_model().get_weights()
    state, average_state = rule.init(weights), averaging.init(weights)
    for x, y in zip(*(np.split(part, STEPS) for part in examples(12 * STEPS)), strict=True):
        weights, state, average, average_state = step(weights, state, average_state, x, y)

    ours = kind(
        WarmupDecay(0.05, STEPS, **SCHEDULES[schedule]), weight_decay=decay, clip_norm=1, polyak=polyak
    )
    assert_same(fitted(ours, 12).get_weights(), average)
    assert np.abs(average[0] - start[0]).max() > 0.02


@pytest.mark.parametrize("kind", [AdamW, Momentum])
def test_three_batches_of_four_equal_one_of_twelve(kind):
    options = dict(weight_decay=0.1, clip_norm=1.5, polyak=0.8, rate_scales={"low": 0.5})
    whole = fitted(kind(WarmupDecay(0.05, STEPS, 5), **options), 12)
    split = fitted(kind(WarmupDecay(0.05, STEPS, 5), accumulate=3, **options), 4)
    assert_same(split.get_weights(), whole.get_weights())
    assert int(keras.ops.convert_to_numpy(split.optimizer.iterations)) == STEPS


@pytest.mark.one_backend
def test_rate_scales_multiply_the_step_of_the_named_layers():
    start = small_model().get_weights()
    plain = fitted(Momentum(0.1), 12, count=12).get_weights()
    scaled = fitted(Momentum(0.1, rate_scales={"low": 0.25}), 12, count=12).get_weights()
    assert_same(scaled, [s + f * (p - s) for s, p, f in zip(start, plain, [0.25, 0.25, 1, 1], strict=True)])
    with pytest.raises(ValueError, match="names no trainable layer"):
        Momentum(rate_scales={"lwo": 0.25}).build(small_model().trainable_variables)


def test_a_saved_model_goes_on_from_the_middle_of_an_accumulation(tmp_path):
    model, loss = small_model(), SigmoidCrossEntropy(label_smoothing=0.1)
    optimizer = AdamW(
        WarmupDecay(0.05, 9, 1), weight_decay=0.1, accumulate=3, polyak=0.5, rate_scales={"low": 2}
    )
    model.compile(optimizer, loss, weighted_metrics=[accuracy_metric(multi_label=True)])
    model.fit(*examples(32), batch_size=4, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(*examples(16), batch_size=4, shuffle=False, verbose=0)
    assert loaded.optimizer.get_config() == optimizer.get_config()
    assert_same(loaded.get_weights(), model.get_weights(), 1e-6)


@pytest.mark.one_backend
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AdamW(global_clipnorm=1), "use clip_norm="),
        (lambda: Momentum(accumulate=0), "accumulate=0"),
        (lambda: Momentum(polyak=1), "polyak=1"),
        (lambda: AdamW().exclude_from_weight_decay(var_names=["bias"]), "decayed="),
        (lambda: WarmupDecay(0.1, 10, 11), "warmup_steps=11"),
        (lambda: WarmupDecay(-0.1, 10), "peak_rate"),
        (lambda: SoftmaxCrossEntropy()(np.arange(3), np.zeros((3, 3))), "to_categorical"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_losses_equal_optax_even_on_extreme_logits():
    optax = pytest.importorskip("optax")
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(4, 7)) * [[1], [10], [100], [0]]).astype("float32")
    targets = rng.dirichlet(np.ones(7), size=4).astype("float32")
    smooth = optax.smooth_labels(targets, 0.1)
    for kind, expected in [
        (SoftmaxCrossEntropy, optax.softmax_cross_entropy(logits, smooth)),
        (SigmoidCrossEntropy, optax.sigmoid_binary_cross_entropy(logits, smooth).sum(-1)),
    ]:
        ours = kind(label_smoothing=0.1, reduction=None)(targets, logits)
        np.testing.assert_allclose(keras.ops.convert_to_numpy(ours), expected, rtol=1e-5)


def test_the_sigmoid_loss_has_the_right_slope_at_a_zero_head():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(Momentum(1.0), SigmoidCrossEntropy())
    model.train_on_batch(np.zeros((1, 1)), np.array([[1.0, 0.0]]))
    np.testing.assert_allclose(model.get_weights()[1], [0.5, -0.5])
