"""Pick an installed backend when the user has chosen none. Then import Keras, and check its version."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path

from keras_vit._utils.accelerators import backend_for_training, release


def _configured_backend() -> object:
    home = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras")).expanduser()
    try:
        return json.loads((home / "keras.json").read_text())["backend"]
    except (OSError, ValueError, KeyError, TypeError):
        return "tensorflow"


def choose_backend() -> None:
    """Set `KERAS_BACKEND` only where Keras would otherwise die looking for TensorFlow."""
    if "keras" in sys.modules or os.environ.get("KERAS_BACKEND"):
        return
    # Keras writes "tensorflow" into keras.json by itself, so that value is no sign of a choice.
    if _configured_backend() != "tensorflow":
        return
    run_dir = os.environ.get("KERAS_VIT_RUN_DIR")  # A program that trains sets it.
    preferred = None if run_dir is None else backend_for_training(run_dir)
    for backend in sorted(("tensorflow", "jax", "torch"), key=lambda name: name != preferred):
        if importlib.util.find_spec(backend):
            os.environ["KERAS_BACKEND"] = backend
            return
    raise ImportError(
        'keras_vit needs a backend. In its clone, run pip install ".[jax]", ".[tensorflow]" or ".[torch]".'
    )


def check_keras() -> None:
    """pip upgrades the files, but not a Keras that a notebook has imported already."""
    import keras

    if release(keras.__version__) < (3, 15):
        raise ImportError(
            f"keras_vit needs Keras 3.15 or later, and this program has loaded {keras.__version__}. "
            'Run pip install "keras>=3.15,<3.17"; in a notebook, then restart the runtime.'
        )


choose_backend()
check_keras()
