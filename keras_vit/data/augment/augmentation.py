"""The settings of augmentation, and the part of it that works on one image."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from random import Random
from typing import Any, Literal

import numpy as np
from PIL import Image

from keras_vit._utils.checks import Count, Flag, Fraction, Whole, check_choice, check_fields, check_number
from keras_vit._utils.options import option
from keras_vit.config.preprocessing import Interpolation
from keras_vit.data.augment.randaugment import RandAugment, randaugment
from keras_vit.data.images.decode import Pixels, size_of, to_array, to_pil
from keras_vit.data.images.preprocess import fit
from keras_vit.data.images.resize import Box, crop, gives_floats, pad, resize
from keras_vit.models.graph.input_spec import InputSpec

_CROP_ASPECT = 4 / 3
_ERASED_AREA, _ERASED_ASPECT = (0.02, 1 / 3), 1 / 0.3
_TURNS = (Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """What happens to training images, in the order of the fields. The default is a crop and a flip.

    Args:
        quarter_turns: Turn each image by 0, 90, 180 or 270 degrees, for subjects that have no upright.
        crop: `True` or `"inception"` takes `min_crop_area` to 100% of the area at an aspect of 3:4 to 4:3.
            `"resize"` (BiT) squashes to the input size plus `crop_margin`, then crops. `"pad"` (CIFAR)
            adds half the margin of black on each side, then crops. `False` prepares as for evaluation.
        min_crop_area: The smallest share of the image that an Inception crop keeps.
        crop_sampler: Whose rule chooses the Inception crop: `"torchvision"`, or `"tensorflow"`, which the
            paper uses and which takes smaller parts. With `"proportional"` the aspect is relative to the
            photo's own, which suits a model that sees whole photos of any shape.
        crop_margin: How far the other two crops can move, in pixels. `None` is 32 for `"resize"` and a
            quarter of the side for `"pad"`.
        interpolation: An antialiased filter in place of the model's own.
        flip: Mirror half of the images left to right. With `None`, `train` does so if the linear probe's
            answers survive mirroring, and nothing else does.
        vertical_flip: Mirror half of the images top to bottom.
        randaugment: A `RandAugment`, for images of 1 or 3 channels.
        erasing: The probability of filling a rectangle with noise.
        mixup: The alpha of mixup, which blends two images and their labels; 0 is off.
        cutmix: The alpha of CutMix, which pastes a part of another image; 0 is off. With mixup too, each
            batch gets one of the two.
        layers: Keras or keras-cv augmentation layers, which get batches of 0..255.
        repeats: Show each image this many times in its batch, augmented differently.

    Example:

    ```python
    kv.data.Augmentation(crop=False, flip=False)  # for text, or parts whose handedness matters
    kv.data.Augmentation(quarter_turns=True)  # for cells, or photos from above
    ```
    """

    quarter_turns: Flag = False
    crop: bool | Literal["inception", "resize", "pad"] = True
    min_crop_area: Fraction = 0.05
    crop_sampler: Literal["torchvision", "tensorflow", "proportional"] = "torchvision"
    crop_margin: Whole | None = None
    interpolation: Interpolation | None = None
    flip: Flag | None = True
    vertical_flip: Flag = False
    randaugment: RandAugment | None = None
    erasing: Fraction = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    layers: tuple[Any, ...] = ()
    repeats: Count = 1

    def __post_init__(self) -> None:
        check_choice("crop", self.crop, (True, False, "inception", "resize", "pad"))
        for name in ("mixup", "cutmix"):
            check_number(name, getattr(self, name), most=100)
        if not isinstance(self.randaugment, RandAugment | None):
            raise ValueError(
                f"{option('randaugment', self.randaugment)} must be None or a RandAugment(layers, magnitude)."
            )
        if not isinstance(self.layers, tuple | list) or not all(map(callable, self.layers)):
            raise ValueError(f"{option('layers', self.layers)} must be a list of Keras layers.")
        check_fields(self)


def training_spec(spec: InputSpec, augmentation: Augmentation) -> InputSpec:
    """`spec` with the augmentation's filter, once it is clear that the two go together."""
    if augmentation.randaugment and spec.channels not in (1, 3):
        raise ValueError(
            f"RandAugment needs 1 or 3 channels and the model takes {spec.channels}; "
            f"pass {option('randaugment', None)}."
        )
    if augmentation.interpolation is None:
        return spec
    rule = dataclasses.replace(spec.preprocessing, interpolation=augmentation.interpolation, antialias=True)
    return dataclasses.replace(spec, preprocessing=rule)


def keeps_8_bits(spec: InputSpec, augmentation: Augmentation) -> bool:
    """Whether uint8 images reach the model as whole numbers from 0 to 255."""
    if spec.rescale or augmentation.erasing or augmentation.mixup or augmentation.layers:
        return False
    rule = spec.preprocessing
    return bool(augmentation.randaugment) or not gives_floats(rule.interpolation, rule.antialias)


def side_needed(spec: InputSpec, augmentation: Augmentation) -> int | None:
    """A short side at which even the smallest random crop has the model's resolution.

    Decoding a phone's JPEG at no more than this is several times faster. `None` asks for every pixel.
    """
    if augmentation.crop not in (True, "inception") or not augmentation.min_crop_area:
        return None
    return math.ceil(max(spec.size) * math.sqrt(_CROP_ASPECT / augmentation.min_crop_area))


def augment_image(pixels: Pixels, spec: InputSpec, augmentation: Augmentation, rng: Random) -> np.ndarray:
    """Turn, crop, flip, RandAugment and erase: (height, width, channels) at the model's size."""
    # Before the crop, which gives a turned image the shape of an input that is not square.
    if augmentation.quarter_turns and (turn := rng.choice((None, *_TURNS))):
        pixels = _transposed(pixels, turn)
    pixels = _random_crop(pixels, spec, augmentation, rng)
    if augmentation.flip and rng.random() < 0.5:
        pixels = _transposed(pixels, Image.Transpose.FLIP_LEFT_RIGHT)
    if augmentation.vertical_flip and rng.random() < 0.5:
        pixels = _transposed(pixels, Image.Transpose.FLIP_TOP_BOTTOM)
    if augmentation.randaugment:
        pixels = randaugment(to_pil(pixels), augmentation.randaugment, spec.preprocessing.mean, rng)
    if augmentation.erasing and rng.random() < augmentation.erasing:
        return _erase(to_array(pixels).astype(np.float32), spec, rng)
    return to_array(pixels)


def _transposed(pixels: Pixels, how: Image.Transpose) -> Pixels:
    if isinstance(pixels, Image.Image):
        return pixels.transpose(how)
    if how in _TURNS:
        return np.rot90(pixels, _TURNS.index(how) + 1)
    return pixels[:, ::-1] if how == Image.Transpose.FLIP_LEFT_RIGHT else pixels[::-1]


def inception_box(size: tuple[int, int], min_area: float, rng: Random) -> Box:
    """A random box by torchvision's rule, which falls back on the largest central one."""
    if box := _random_box(size, (min_area, 1), _CROP_ASPECT, rng):
        return box
    height, width = min(size[0], round(size[1] * _CROP_ASPECT)), min(size[1], round(size[0] * _CROP_ASPECT))
    return Box((size[0] - height) // 2, (size[1] - width) // 2, height, width)


def proportional_box(size: tuple[int, int], min_area: float, rng: Random) -> Box:
    """A random box of about the photo's shape. Of a long photo, torchvision's rule only takes the middle."""
    return _random_box(size, (min_area, 1), _CROP_ASPECT, rng, size[1] / size[0]) or Box(0, 0, *size)


def tensorflow_inception_box(size: tuple[int, int], min_area: float, rng: Random) -> Box:
    """A random box with the distribution of `tf.image.sample_distorted_bounding_box`, as vit_jax calls it.

    The aspect is uniform, and then the height, where torchvision's rule has a uniform area and log aspect.
    """
    least = max(min_area * size[0] * size[1], 1)
    for _ in range(100):
        aspect = rng.uniform(0.75, 1.33)
        tallest = min(size[0], int((size[1] + 0.5) / aspect))
        shortest = min(round(math.sqrt(least / aspect)), tallest)
        height = shortest + int(rng.random() * (tallest - shortest + 1))
        # Rounding may have left the smallest box a little too small.
        height += height * round(height * aspect) < least
        width = round(height * aspect)
        if height * width >= least and height <= size[0] and width <= size[1]:
            # TensorFlow never picks the last row or column of places.
            return _placed((height, width), (max(size[0] - 1, height), max(size[1] - 1, width)), rng)
    return Box(0, 0, *size)


def _random_box(
    size: tuple[int, int], areas: tuple[float, float], max_aspect: float, rng: Random, shape: float = 1.0
) -> Box | None:
    for _ in range(10):
        area, aspect = rng.uniform(*areas) * size[0] * size[1], shape * max_aspect ** rng.uniform(-1, 1)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= size[0] and 0 < width <= size[1]:
            return _placed((height, width), size, rng)
    return None


def _placed(size: tuple[int, int], within: tuple[int, int], rng: Random) -> Box:
    # Unlike randint, this picks the same place whatever scale a JPEG was decoded at.
    top, left = (int(rng.random() * (outer - inner + 1)) for inner, outer in zip(size, within, strict=True))
    return Box(top, left, *size)


def _random_crop(pixels: Pixels, spec: InputSpec, augmentation: Augmentation, rng: Random) -> Pixels:
    rule, (height, width), margin = spec.preprocessing, spec.size, augmentation.crop_margin
    if not augmentation.crop:
        return fit(pixels, spec)
    if augmentation.crop == "resize":
        margin = 32 if margin is None else margin
        pixels = _whole(pixels, dataclasses.replace(spec, size=(height + margin, width + margin)))
        return crop(pixels, _placed(spec.size, size_of(pixels), rng))
    if augmentation.crop == "pad":
        margin = min(spec.size) // 4 if margin is None else margin
        ground = Box(-(margin // 2), -(margin // 2), height + margin, width + margin)
        pixels = pad(fit(pixels, spec), ground, 0)
        return crop(pixels, _placed(spec.size, size_of(pixels), rng))
    sample = tensorflow_inception_box if augmentation.crop_sampler == "tensorflow" else inception_box
    # A model that crops photos never sees them out of proportion.
    if augmentation.crop_sampler == "proportional" and (rule.resize == "pad" or not rule.keep_aspect):
        sample = proportional_box
    return _whole(crop(pixels, sample(size_of(pixels), augmentation.min_crop_area, rng)), spec)


def _whole(pixels: Pixels, spec: InputSpec) -> Pixels:
    """All of the image at the model's size: padded if the model pads, or else squashed."""
    rule = spec.preprocessing
    if rule.resize == "pad":
        return fit(pixels, spec)
    return resize(pixels, spec.size, rule.interpolation, rule.antialias)


def _erase(image: np.ndarray, spec: InputSpec, rng: Random) -> np.ndarray:
    """Fill a box with noise that is standard normal once the model has rescaled it, as timm does."""
    if box := _random_box(spec.size, _ERASED_AREA, _ERASED_ASPECT, rng):
        patch = to_array(crop(image, box))
        noise = np.random.default_rng(rng.getrandbits(64)).standard_normal(patch.shape, np.float32)
        mean, std = (255 * np.array(x, np.float32) for x in (spec.preprocessing.mean, spec.preprocessing.std))
        patch[...] = mean + std * noise
    return image
