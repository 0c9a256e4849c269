"""The optimisers on torch, where every operation is a launch and reading a flag stalls the device."""

import keras
import numpy as np
import pytest

from keras_vit._utils.tensors import to_numpy
from keras_vit.training.optim.optimizers import AdamW, LossScaling, Momentum
from keras_vit.training.optim.schedules import WarmupDecay
from tests.training.jobs import torch_operations

pytestmark = pytest.mark.backends("torch")


@pytest.fixture(autouse=True)
def no_gradients():
    import torch

    with torch.no_grad():
        yield


def built(kind, count, wrapper=None, **options):
    rng, variables = np.random.default_rng(0), []
    for index in range(count):
        with keras.name_scope(f"block_{index % 12}"):
            name = ("kernel", "bias")[index // 12 % 2]
            variables.append(keras.Variable(rng.normal(size=(3, 5)).astype("float32"), name=name))
    scales = {f"block_{index}": 0.9**index for index in range(12)}
    options = dict(weight_decay=0.1, clip_norm=10, polyak=0.9, rate_scales=scales) | options
    optimizer = kind(WarmupDecay(0.05, 9, 2), **options)
    optimizer = wrapper(optimizer, initial_scale=4.0, dynamic_growth_steps=3) if wrapper else optimizer
    optimizer.build(variables)
    return optimizer, variables


def gradients(count, seed):
    """Transposed, as a convolution's are."""
    arrays = np.random.default_rng(seed).normal(size=(count, 5, 3)).astype("float32")
    return [keras.ops.convert_to_tensor(array).T for array in arrays]


@pytest.mark.parametrize("wrapper", [None, LossScaling])
@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("kind", [AdamW, Momentum])
def test_two_hundred_variables_take_under_700_operations_and_no_sync(kind, accumulate, wrapper):
    optimizer, variables = built(kind, 200, wrapper, accumulate=accumulate)
    grads = gradients(200, 0)
    with torch_operations() as seen:
        for _ in range(accumulate):
            optimizer.apply(grads, variables)
    assert 20 < len(seen) / accumulate <= 700
    assert not {"_local_scalar_dense", "lift_fresh"} & set(seen)
    assert int(to_numpy(optimizer.iterations)) == 1


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    "options", [dict(accumulate=3), dict(accumulate=2, clip_norm=None), {}, dict(clip_norm=None, polyak=None)]
)
@pytest.mark.parametrize("kind", [AdamW, Momentum])
def test_every_variable_equals_the_unfused_one_under_keras_own_loss_scaling(kind, options, scaled):
    ours, weights = built(kind, 14, LossScaling if scaled else None, **options)
    plain, theirs = built(kind, 14, keras.optimizers.LossScaleOptimizer if scaled else None, **options)
    getattr(plain, "inner_optimizer", plain)._apply_fused = lambda *_: None
    for batch in range(11):
        grads = gradients(14, batch)
        if scaled and batch in (2, 7):
            grads[3][0, 0] = (np.inf, np.nan)[batch % 2]
        grads = [grad.contiguous() for grad in grads] if batch % 2 else grads
        before = [to_numpy(grad).copy() for grad in grads]
        ours.apply(grads, weights)
        np.testing.assert_array_equal([to_numpy(grad) for grad in grads], before)
        plain.apply(grads, theirs)
    for a, b in zip([*weights, *ours.variables], [*theirs, *plain.variables], strict=True):
        assert a.name == b.name
        np.testing.assert_allclose(to_numpy(a), to_numpy(b), atol=1e-5, rtol=1e-5, equal_nan=False)


def test_a_stateless_update_changes_no_variable():
    optimizer, variables = built(AdamW, 2)
    optimizer.apply(gradients(2, 0), variables)
    before = [to_numpy(v).copy() for v in variables]
    state = [v.value for v in optimizer.variables]
    new, _ = optimizer.stateless_apply(state, gradients(2, 1), [v.value for v in variables])
    np.testing.assert_array_equal([to_numpy(v) for v in variables], before)
    assert (to_numpy(new[0]) != before[0]).all()
