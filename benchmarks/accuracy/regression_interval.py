"""How often a regression's 95% intervals hold its MAE and R² on new images: of a test set, and of `auto`.

    OMP_NUM_THREADS=1 python -m benchmarks.accuracy regression_interval [--draws=200]

The label is linear in 64 random features, which take the place of a backbone's, plus noise.
"""

import argparse

import numpy as np

import keras_vit as kv
from keras_vit.data.leaks import Seen
from keras_vit.probes.head import targets_of
from keras_vit.training.workflows.auto import scoring
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import ValueSearch

WIDTH = 64
# The groups, the images in each, the share of the variance that can be learned, and whether it is log-normal.
TASKS = {
    "noise": (60, 1, 0.0, False),
    "few": (30, 1, 0.7, False),
    "learnable": (100, 1, 0.7, False),
    "nearly_exact": (100, 1, 0.99, False),
    "bursts": (15, 6, 0.7, False),
    "skewed": (100, 1, 0.7, True),
}


def draw(groups: int, burst: int, signal: float, skewed: bool, seed: int) -> list[bool]:
    random = np.random.default_rng(seed)
    weights = random.normal(size=WIDTH) * np.sqrt(signal / WIDTH)

    def sample(groups: int, burst: int) -> tuple[np.ndarray, kv.data.Dataset]:
        shared, ids = random.normal(size=(groups, WIDTH)), np.arange(groups).repeat(burst)
        labels = (shared @ weights + random.normal(size=groups) * np.sqrt(1 - signal))[ids]
        labels, blank = np.exp(0.7 * labels) if skewed else labels, np.zeros((len(ids), 1, 1, 3), "uint8")
        features = shared[ids] + random.normal(0, 0.05, (len(ids), WIDTH))
        return features, kv.data.from_arrays(blank, labels, groups=ids, regression=True)

    (features, data), rows = sample(groups, burst), np.arange(groups * burst)
    how = rows, targets_of(data), np.ones(len(rows)), rows // burst, False
    search = ValueSearch(np.asarray(data.values), [features], [{"a": np.arange(WIDTH)}], [[("a",)]], *how)
    reported, _ = scoring.on_training(Images(data, [], [features], rows, data, rows), search, None, 0, Seen())
    fitted = search.fit(choice := next(iter(search.compare(rows >= 0))), rows >= 0)
    truth, tested = (
        kv.evaluation.RegressionReport(new, search.predict(choice, fitted, np.arange(len(new)), [x]))
        for x, new in (sample(10_000, 1), sample(groups, burst))
    )
    intervals = ((x, name) for x in (tested, reported) for name in ("mae", "r2"))
    return [
        np.searchsorted(getattr(x, f"{name}_interval"), getattr(truth, name)) == 1 for x, name in intervals
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=200)
    draws = parser.parse_args().draws
    for name, task in TASKS.items():
        held = np.mean([draw(*task, seed) for seed in range(1000, 1000 + draws)], axis=0)
        print(
            f"{name:14}",
            "test set: mae {:.1%}, r2 {:.1%}; auto: mae {:.1%}, r2 {:.1%}".format(*held),
            flush=True,
        )
