import pytest

from keras_vit.training import RECIPES, get_recipe

pytestmark = pytest.mark.one_backend


def test_googles_recipes_crop_as_tensorflow_does_and_the_others_as_before():
    others = {name for name, recipe in RECIPES.items() if recipe.augmentation.crop_sampler != "tensorflow"}
    assert others == {"quick", "quick_zero_head", "small_images", "deit", "deit_distilled", "mae", "t2t"}


def test_t2t_has_its_authors_rate_and_decay_for_each_variant():
    recipes = [get_recipe("t2t", f"T2TViT{depth}") for depth in (7, 10, 12, 14, 19, 24)]
    found = [(recipe.learning_rate, recipe.weight_decay) for recipe in recipes]
    assert found == [(1e-3, 0.03)] * 3 + [(5e-4, 0.05)] + [(5e-4, 0.065)] * 2
    recipe = recipes[0]
    assert (recipe.batch_size, recipe.make_schedule(310).warmup_steps, recipe.augmentation.repeats) == (
        512,
        10,
        1,
    )
