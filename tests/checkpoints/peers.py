"""Running timm's and transformers' models beside ours. Importing this skips the test without them."""

import numpy as np
import pytest

from tests.tiny import run

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

TOLERANCE = 1e-4


def randomize(module, seed=0):
    """Give every parameter a random value: zero biases and unit scales hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, value in module.named_parameters():
            is_weight = name.endswith("weight")
            scale = value[0].numel() ** -0.5 if is_weight and value.ndim > 1 else 0.2
            value.copy_(
                torch.randn(value.shape, generator=generator) * scale + (is_weight and value.ndim == 1)
            )
        for name, value in module.named_buffers():
            if ".running_" in name:
                noise = torch.randn(value.shape, generator=generator) * 0.2
                value.copy_(noise.exp() if name.endswith("var") else noise)
    return module.eval()


def run_torch(module, images, mean=0.5, std=0.5, **options):
    """The module's output for 0..255 channels-last images."""
    x = (images / 255 - np.float32(mean)) / np.float32(std)
    with torch.no_grad():
        return module.eval()(torch.from_numpy(x).permute(0, 3, 1, 2), **options)


def assert_agree(model, images, expected):
    """Compare our model with a peer's output, and return ours."""
    expected, actual = expected.numpy(), run(model, images)
    # Outputs that ignored the image would prove little.
    assert np.abs(expected[0] - expected[1]).max() > 100 * TOLERANCE
    print(f"largest difference: {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)
    return actual
