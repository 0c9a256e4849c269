"""Arrays as a user would hold them: a folder of PNG files for each class."""

from pathlib import Path

import numpy as np
from PIL import Image


def write_folders(data: str, root: Path, **rows: int) -> None:
    """The first `rows` of each part of an `.npz`, such as `train=320`, under `root/<part>/<class>/`."""
    arrays = np.load(data)
    for part, count in rows.items():
        names = arrays["class_names"][arrays[f"y_{part}"]]
        for row, (image, name) in enumerate(zip(arrays[f"x_{part}"][:count], names, strict=False)):
            (root / part / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / part / name / f"{row:05}.png")
