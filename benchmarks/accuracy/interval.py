"""How often the 95% interval of `auto` holds the saved classifier's accuracy on new images.

    OMP_NUM_THREADS=1 python -m benchmarks.accuracy interval [--draws=200] [TASK ...]

Features are drawn around a random centre for each class, and take the place of a backbone's.
"""

import argparse
from dataclasses import dataclass

import numpy as np

import keras_vit as kv
from keras_vit.data.leaks import Seen
from keras_vit.probes.head import targets_of
from keras_vit.training.workflows.auto import scoring
from keras_vit.training.workflows.auto.images import Images
from keras_vit.training.workflows.auto.search import Search, evening_weights

WIDTH, NEW_IMAGES = 64, 4000
# The larger tasks choose only the penalty, to save time.
ONE_SET = (("a", "b"),)


@dataclass(frozen=True)
class Task:
    """Each class's number of groups, the centres' deviation, a group's images, and the taps to compare."""

    groups: list[int]
    signal: float
    burst: int = 1
    multi_label: bool = False
    sets: tuple[tuple[str, ...], ...] = (("a",), ("a", "b"))
    joined: bool = False  # Each tap is a backbone, so the choice is of either or both.

    def sample(
        self, random: np.random.Generator, centres: np.ndarray, times: int, burst: int
    ) -> tuple[np.ndarray, ...]:
        """Features, targets and groups. A tenth of the noise's variance lies within a group."""
        labels = np.tile(np.arange(len(self.groups)).repeat(self.groups), times)
        targets: np.ndarray = np.eye(len(centres))[labels]
        groups = np.arange(len(labels)).repeat(burst)
        if self.multi_label:
            targets = 1.0 * (random.random(targets.shape) < 0.3)
        shared = targets @ centres + random.normal(0, 0.9**0.5, (len(labels), WIDTH))
        return shared[groups] + random.normal(0, 0.1**0.5, (len(groups), WIDTH)), targets[groups], groups


TASKS = {
    "noise": Task([50, 50], 0),
    "learnable": Task([50, 50], 0.2),
    "joined": Task([50, 50], 0.2, joined=True),
    "bursts": Task([5, 5], 0.3, burst=30, sets=ONE_SET),
    "bursts_of_noise": Task([5, 5], 0, burst=30, sets=ONE_SET),
    "100x2": Task([2] * 100, 0.55, sets=ONE_SET),
    "100x3": Task([3] * 100, 0.55, sets=ONE_SET),
    "10x2": Task([2] * 10, 0.45),
    "long_tail": Task([30, 15, 8, 5, 4, 3, 3] + [2] * 8 + [1] * 10, 0.5),
    "four_groups": Task([2, 2], 0.5, burst=30),
    "multi_label": Task([30] * 3, 0.45, multi_label=True),
}


def draw(task: Task, seed: int) -> tuple[float, ...]:
    """The accuracy on new images, the reported one, and the ends of its interval."""
    random = np.random.default_rng(seed)
    centres = random.normal(0, task.signal, (len(task.groups), WIDTH))
    features, targets, groups = task.sample(random, centres, 1, task.burst)
    new, wanted, _ = task.sample(random, centres, NEW_IMAGES // sum(task.groups), 1)
    rows, blank = np.arange(len(groups)), np.zeros((len(groups), 1, 1, 3), "uint8")
    labels = targets.astype(int) if task.multi_label else targets.argmax(1)
    data = kv.data.from_arrays(blank, labels, groups=groups)
    first, second = np.split(np.arange(WIDTH), 2)
    weights = np.ones(len(rows)) if task.multi_label else evening_weights(labels)
    how = targets_of(data), weights, groups, task.multi_label
    if task.joined:
        columns, sets = [{"a": first}, {"b": second}], [[("a",)], [("b",)]]
        search = Search([features] * 2, columns, sets, rows, *how, costs=[3, 1], pairs=[(0, 1)])
    else:
        search = Search([features], [{"a": first, "b": second}], [task.sets], rows, *how)
    report, _ = scoring.on_training(Images(data, [], [features], rows, data, rows), search, None, 0, Seen())
    choice = next(iter(search.compare(rows >= 0)))
    answers = search.predict(choice, search.fit(choice, rows >= 0), np.arange(len(new)), [new] * 2)
    right = ((answers >= 0.5) == wanted).all(1) if task.multi_label else answers.argmax(1) == wanted.argmax(1)
    return right.mean(), report.accuracy, *report.interval


def measure(task: Task, draws: int) -> dict[str, float]:
    truth, reported, low, high = np.transpose([draw(task, seed) for seed in range(draws)])
    figures = {"true": truth, "reported": reported, "held": (low <= truth) & (truth <= high)}
    return {name: float(each.mean()) for name, each in (figures | {"width": high - low}).items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--draws", type=int, default=200)
    args = parser.parse_args()
    for name in args.tasks:
        figures = measure(TASKS[name], args.draws)
        print(f"{name:16}", *(f"{key} {value:6.1%} " for key, value in figures.items()), flush=True)
