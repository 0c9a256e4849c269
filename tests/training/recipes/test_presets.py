import pytest

from keras_vit.training import RECIPES

pytestmark = pytest.mark.one_backend


def test_googles_recipes_crop_as_tensorflow_does_and_the_others_as_before():
    others = {name for name, recipe in RECIPES.items() if recipe.augmentation.crop_sampler != "tensorflow"}
    assert others == {"quick", "quick_zero_head", "small_images", "deit", "deit_distilled", "mae"}
