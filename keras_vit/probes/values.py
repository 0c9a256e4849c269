"""A ridge regression as a head that predicts numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_vit.probes import calibration
from keras_vit.probes.ridge import Values, fit_ridge, mean_and_deviation

# For each standardised feature. They span more than a classifier's, since numbers may be exact or noisy.
PENALTIES = (0.003, 0.03, 0.3, 1.5, 10.0)
# Undoing more of the penalty than this would rest on a few images.
_MAX_SLOPE = 2.0


def value_head(
    features: np.ndarray,
    values: np.ndarray,
    groups: np.ndarray | None,
    penalties: Sequence[float] = PENALTIES,
    min_deviation: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel (width, columns) and bias (columns,), in the units of `values`, at the best penalty."""
    calibration.check_finite(features)
    deviation, mean, weights = mean_and_deviation(features)[1], values.mean(axis=0), np.ones(len(values))
    least = calibration.least_deviation(deviation) if min_deviation is None else min_deviation
    groups, fits = calibration.distinct_groups(groups, weights), []
    for penalty in penalties:
        ridge = fit_ridge(
            features, Values(values - mean), weights, least, None, penalty * len(deviation), groups
        )
        error, slopes = scaled_error(ridge.left_out, values - mean, groups)
        fits.append((error.mean(), slopes * ridge.kernel, slopes * ridge.bias + mean))
    return min(fits, key=lambda fit: fit[0])[1:]


def scaled_error(
    left_out: np.ndarray, values: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's squared error in units of the variance, and each column's best scale for `left_out`.

    Only what the features add to the other groups' mean is scaled, so a column that they know nothing of
    gets that mean.
    """
    inside = np.stack([np.bincount(groups, column) for column in values.T], axis=1)[groups]
    base = (values.sum(axis=0) - inside) / (len(values) - np.bincount(groups)[groups, None]).clip(1)
    evidence, wanted = left_out - base, values - base
    slopes = (evidence * wanted).sum(axis=0) / np.square(evidence).sum(axis=0).clip(1e-300)
    # A head of zeros would count as one that was never trained.
    slopes = slopes.clip(1e-3, _MAX_SLOPE)
    errors = np.square(wanted - slopes * evidence) / np.square(wanted).mean(axis=0).clip(1e-300)
    return errors.mean(axis=1), slopes
