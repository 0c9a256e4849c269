"""Scoring classifiers and their features."""

from keras_vit.evaluation.fewshot import FewShotCallback, few_shot, few_shot_transfer
from keras_vit.evaluation.real import real_accuracy
from keras_vit.evaluation.regression import RegressionReport
from keras_vit.evaluation.result import Report
from keras_vit.evaluation.scoring import report

__all__ = [
    "FewShotCallback",
    "RegressionReport",
    "Report",
    "few_shot",
    "few_shot_transfer",
    "real_accuracy",
    "report",
]
