"""`RegressionReport`: how far a model's numbers are from their labels."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_vit._utils.text import as_number, as_table, name_cell, path_cell
from keras_vit.data import Dataset, find_duplicates
from keras_vit.evaluation import pages, report_files
from keras_vit.evaluation.answers import LEVEL, Allowance, student
from keras_vit.evaluation.metrics import left_out_line, on_images

_PICTURES, _MOST_CHARTS, _MOST_POINTS, _WORST_LISTED = 12, 12, 1000, 100
Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True, eq=False)
class RegressionReport:
    """A regression's metrics on labelled images, from `report` or `fine_tune`, in the labels' units.

    Of several columns, `mae` and `r2` are the means, as in scikit-learn, and `columns` has each one's own.
    What cannot be computed is NaN: `r2` of equal labels, and an interval from fewer than three groups.

    Attributes:
        dataset: The images that were scored. Its `values` are the labels.
        predictions: The model's numbers, (images, columns).
        duplicates: A number for each image, shared by near-duplicates; `None` until they are looked for.
        allowance: What the intervals add for a score that the recipe `auto` took from its training images.
        left_out: How many more images were not scored, because they were not new to the model.

    Example:

    ```python
    images, weights = np.random.randint(256, size=(20, 32, 32, 3), dtype="uint8"), np.arange(20.0)
    data = kv.data.from_arrays(images, weights, regression=True)
    report = kv.evaluation.RegressionReport(data, weights[:, None] + 0.5)
    print(report.mae, report.mae_interval, report.r2, report.worst[:3])
    ```
    """

    dataset: Dataset
    predictions: np.ndarray = dataclasses.field(repr=False)
    duplicates: np.ndarray | None = dataclasses.field(default=None, repr=False)
    allowance: Allowance = dataclasses.field(default=Allowance(), repr=False)
    left_out: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "predictions", found := np.asarray(self.predictions, np.float64))
        if found.shape != self._labels.shape or not (found.size and np.isfinite(found).all()):
            raise ValueError(f"predictions must be finite, and shaped like the values of {self.dataset!r}.")

    @property
    def images(self) -> int:
        """The number of images that were scored."""
        return len(self.dataset)

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """A number for each image, shared within the data set's groups and by known near-duplicates."""
        found = self.dataset.with_groups(self.duplicates, keep=True).groups
        return np.arange(self.images) if found is None else np.unique(found, return_inverse=True)[1]

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """Prediction minus label, (images, columns)."""
        return self.predictions - self._labels

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return self._metrics[-1]["mae"]

    @property
    def mae_interval(self) -> Interval:
        """Its 95% interval, which allows for groups and for cross-validation."""
        return self._metrics[-1]["mae_interval"]

    @property
    def r2(self) -> float:
        """The share of the labels' variance that is explained: 1 is exact, 0 no better than their mean."""
        return self._metrics[-1]["r2"]

    @property
    def r2_interval(self) -> Interval:
        """Its 95% interval, which allows for groups and for cross-validation."""
        return self._metrics[-1]["r2_interval"]

    @property
    def columns(self) -> list[dict[str, Any]]:
        """Each column's `name`, `mae`, `r2`, `mae_interval` and `r2_interval`."""
        return [{"name": name} | x for name, x in zip(self.dataset.class_names, self._metrics, strict=False)]

    @property
    def worst(self) -> np.ndarray:
        """The images' positions, largest error first. A column's errors count in its labels' deviations."""
        deviation = self._labels.std(axis=0)
        return np.argsort(-abs(self.errors / np.where(deviation, deviation, 1)).max(axis=1), kind="stable")

    @property
    def _labels(self) -> np.ndarray:
        return np.asarray(self.dataset.values)

    @functools.cached_property
    def _metrics(self) -> list[dict[str, Any]]:
        """Of each column, and then of their mean."""
        centred = self._labels - np.median(self._labels, axis=0)
        terms = np.stack([np.ones_like(centred), abs(self.errors), self.errors**2, centred, centred**2], 1)
        np.add.at(sums := np.zeros((self.groups.max() + 1, *terms.shape[1:])), self.groups, terms)
        # The first row is of all groups, and each other lacks one.
        count, absolute, squared, first, second = np.vstack([[x := sums.sum(0)], x - sums]).swapaxes(0, 1)
        with np.errstate(all="ignore"):
            spread = np.where(second > 0, second - first**2 / count, np.nan)
            each = absolute / count, squared / spread, squared / count / spread[0]
            found = []
            for mae, rest, mse in zip(*(np.vstack([x.T, x.mean(axis=1)]) for x in each), strict=True):
                # The labels' own spread cancels much of the ratio's variance, but none that training adds.
                added = (self.allowance.variance - 1) * (len(mse) - 1) * np.log(mse[1:]).var()
                low, high = self._interval(rest, 2, np.nan_to_num(added))
                found.append({"mae": float(mae[0]), "mae_interval": self._interval(mae, 1)})
                found[-1] |= {"r2": float(1 - rest[0]), "r2_interval": (1 - high, 1 - low)}
        return found

    def _interval(self, errors: np.ndarray, power: int, added: float = 0.0) -> Interval:
        """The jackknife over groups, on the logarithm of a metric in that power of the errors."""
        if (count := len(errors) - 1) < 3 or not (errors > 0).all():
            return (np.nan, np.nan) if count < 3 or errors.any() else (0.0, 0.0)
        squares = np.square((logs := np.log(errors[1:])) - logs.mean())
        # A variance that rests on a few large errors has few degrees of freedom (Pan and Wall, 2002).
        freedom = np.nan_to_num(2 * count * squares.mean() ** 2 / squares.var(), nan=count)
        variance = (count - 1) * squares.mean() * self.allowance.variance + added
        reach = student(np.clip(freedom, 2, count - 1)) * np.sqrt(variance)
        low, high = errors[0] * np.exp([-reach - power * self.allowance.gain, reach])
        return float(low), float(high)

    def with_duplicates(self) -> RegressionReport:
        """This report with its near-duplicates known, so that the intervals treat each set as a group."""
        known = self.duplicates is not None
        return self if known else dataclasses.replace(self, duplicates=find_duplicates(self.dataset))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, with `None` for NaN."""
        counts = {"images": self.images, "groups": int(self.groups.max()) + 1, "left_out": self.left_out}
        return _plain({"regression": True, **counts, **self._metrics[-1], "columns": self.columns})

    def summary(self) -> str:
        """A table for a terminal, with a row for each column. `print` shows this too."""
        interval = f"{LEVEL:.0%} interval"
        rows: list[Sequence[str]] = [("column", "mae", interval, "r2", interval)]
        for each in self.columns:
            mae, r2 = (each["mae"], *each["mae_interval"]), (each["r2"], *each["r2_interval"])
            texts = [as_number(x, 4) for x in mae], [f"{x:.3f}" for x in r2]
            rows.append((each["name"], *(x for a, b, c in texts for x in (a, f"{b} to {c}"))))
        return f"{as_table(rows)}\n\n{left_out_line(self.left_out)}{on_images(self.groups)}"

    def __str__(self) -> str:
        return self.summary()

    def save(
        self,
        folder: str | os.PathLike[str],
        model: Any = None,
        *,
        note: str = "",
        facts: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write `report.json`, `predictions.csv` and `report.html`, after `with_duplicates`.

        Args:
            folder: It is made if need be. An earlier `save`'s files are replaced, all three together.
            model: With it, the pictures show what a crop leaves out.
            note: A sentence or two for the page, such as how the images were held out.
            facts: More JSON values for the top level of `report.json`. The page lists them too.
            overwrite: Replace files of those names that `save` did not write, or that have changed since.

        Returns:
            The path of the page, which needs no other file and no network.
        """
        output, report = report_files.claim(folder, overwrite), self.with_duplicates()
        worst = [
            {"index": index, "image": self.dataset.source(index)}
            | {"label": self._labels[index].tolist(), "prediction": self.predictions[index].tolist()}
            for index in self.worst[:_WORST_LISTED].tolist()
        ]
        values = report.to_dict() | {"interval_level": LEVEL, "note": note, "worst": worst}
        photos = pages.Pictures(self.dataset, model)
        pictures = [photos.jpeg(each["index"]) for each in worst[:_PICTURES]]
        shown = {"charts": self._charts(), "pictures": pictures, "cropped": photos.cropped}
        page = functools.partial(pages.fill, "regression.html.jinja", values, **shown)
        return report_files.write(output, values, facts or {}, self._rows(), page)

    def _charts(self) -> list[dict[str, Any]]:
        """Predicted against true, as shares of axes with round ticks. The worst images are always drawn."""
        others = np.random.default_rng(0).permutation(self.worst[_PICTURES:])[: _MOST_POINTS - _PICTURES]
        pairs, charts = np.stack([self._labels, self.predictions], -1)[[*self.worst[:_PICTURES], *others]], []
        for points in pairs.swapaxes(0, 1)[:_MOST_CHARTS]:
            least = (np.ptp(points) or abs(points).max() or 1) / 4
            step = next(x for x in 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10]) if x >= least)
            first, last = points.min() // step, -(-points.max() // step)
            ticks = step * np.arange(first, max(last, first + 1) + 1)
            charts.append({"ticks": ticks.tolist(), "points": ((points - ticks[0]) / np.ptp(ticks)).tolist()})
        return charts

    def _rows(self) -> Iterator[Sequence[object]]:
        data, ranks, kinds = self.dataset, np.argsort(self.worst) + 1, ("label", "prediction", "error")
        titles = [f"{kind}_{name}" for name in data.class_names for kind in kinds]
        yield "image", *(kinds if len(titles) == 3 else map(name_cell, titles)), "error_rank", "group"
        for index, columns in enumerate(np.stack([self._labels, self.predictions, self.errors], axis=-1)):
            cells = (x for a, b, c in columns.tolist() for x in (a, float(f"{b:.8g}"), float(f"{c:.8g}")))
            group = "" if data.groups is None else data.group_names[data.groups[index]]
            yield path_cell(data.source(index)), *cells, int(ranks[index]), name_cell(group)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value
