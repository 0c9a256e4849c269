"""The job of `commands.py`, as a user of transformers would write it."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import transformers


def classify(photos: str) -> list[object]:
    paths = sorted(map(str, Path(photos).iterdir())) if Path(photos).is_dir() else [photos]
    pipeline = transformers.pipeline("image-classification", "google/vit-base-patch16-224")
    indices = pipeline.model.config.label2id
    return [
        {"source": path, "top": [{"index": indices[each["label"]]} for each in top]}
        for path, top in zip(paths, pipeline(paths, batch_size=8), strict=True)
    ]


if __name__ == "__main__":
    print(json.dumps(classify(sys.argv[1])))
