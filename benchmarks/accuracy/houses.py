"""Regression by `auto` on the prices of houses, beside scikit-learn's ridge.

    python -m benchmarks.accuracy houses --data="Houses Dataset"

The data is Ahmed and Moustafa's (2016). Each photo of a front or a kitchen is priced on its own, and a
quarter of the houses are held out.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn import linear_model, model_selection, pipeline, preprocessing

import keras_vit as kv


def main(folder: Path) -> None:
    prices = np.loadtxt(folder / "HousesInfo.txt")[:, -1]
    owners = np.arange(len(prices)).repeat(2)
    paths = [folder / f"{i + 1}_{room}.jpg" for i in range(len(prices)) for room in ("frontal", "kitchen")]
    data = kv.data.from_arrays(paths, prices[owners], regression=True, class_names=["price"], groups=owners)
    train, test = data.split(0.25)
    model = kv.with_head(kv.DINOv2S14(), data.class_names, regression=True)
    print(f"Reported:\n{kv.training.fine_tune(model, train, None, 'auto', verbose=0).report}", flush=True)
    tested = kv.training.fine_tune(model, train, test, "auto", verbose=0)
    print(f"Test, {tested.choice}:\n{tested.report}", flush=True)

    test, backbone = tested.report.dataset, kv.DINOv2S14(resize="squash")
    x, x_test = kv.embed(backbone, train), kv.embed(backbone, test)
    folds = list(model_selection.GroupKFold(10).split(x, groups=train.groups))
    ridge = linear_model.RidgeCV(np.logspace(0, 5, 11), cv=folds, scoring="neg_mean_squared_error")
    found = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge).fit(x, train.values).predict(x_test)
    mean = np.full(len(test), np.mean(np.asarray(train.values)))
    for title, answers in {"scikit-learn's ridge on the final features": found, "The mean": mean}.items():
        report = kv.evaluation.RegressionReport(test, answers.reshape(-1, 1), tested.report.duplicates)
        print(f"{title}:\n{report}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    main(parser.parse_args().data)
