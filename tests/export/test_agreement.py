import numpy as np
import pytest

from keras_vit.export.agreement import Agreement, count_changes
from keras_vit.models import ModelDescription

pytestmark = pytest.mark.one_backend
RNG = np.random.default_rng(0)
EXACT = RNG.normal(size=(60, 4))
FOUND = EXACT + 0.2 * RNG.normal(size=EXACT.shape)


def changed(output, exact=EXACT, found=FOUND, **options):
    classes = 0 if output == "features" else exact.shape[1]
    return count_changes(ModelDescription("m", None, output, classes, **options), exact, found).changed


def test_classes_and_labels_are_counted_as_scikit_learn_counts_them():
    wrong = pytest.importorskip("sklearn.metrics").zero_one_loss
    assert changed("logits") == wrong(EXACT.argmax(1), FOUND.argmax(1), normalize=False) > 0
    labels = wrong(EXACT > 0, FOUND > 0, normalize=False)
    assert changed("logits", multi_label=True) == labels > changed("logits")
    assert changed("sigmoid", *(1 / (1 + np.exp(-x)) for x in (EXACT, FOUND)), multi_label=True) == labels
    assert changed("logits", EXACT[:, :1], -EXACT[:, :1]) == 60


def test_features_agree_where_their_nearest_neighbours_do():
    search = pytest.importorskip("sklearn.neighbors").NearestNeighbors(n_neighbors=1, metric="cosine")
    exact, found = (search.fit(x).kneighbors()[1] for x in (EXACT, FOUND))
    assert changed("features") == (exact != found).sum() > 0
    assert changed("features", EXACT, -3 * EXACT[:, ::-1]) == 0
    copies = np.repeat(EXACT, 3, axis=0)
    assert changed("features", copies, copies + 1e-3 * RNG.normal(size=copies.shape)) == 0


def test_values_may_move_by_a_tenth_of_their_spread():
    found = EXACT + 0.09 * EXACT.std(axis=0)
    found[:3, 0] += 0.02 * EXACT[:, 0].std()
    found[3] = np.nan
    assert changed("values", found=found) == 4


def test_the_sentence_never_rounds_up():
    assert str(Agreement("class", 3000, 1)) == (
        "The predicted class changed for 1 of 3,000 photos, so 99.9% agree with the model."
    )
    assert "cannot be compared" in str(Agreement("neighbour", 2, 0))
