"""What a command sets for its whole process, before and while Keras loads."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
from collections.abc import Iterator

from absl import logging

# Keras imports these, if installed, for sound files, plots and wrappers. That takes longer than Keras itself.
_OPTIONAL = ("scipy.signal", "matplotlib", "cv2", "sklearn")


def start(args: argparse.Namespace) -> None:
    # TensorFlow and XLA log what is no error, or repeat one that they also raise.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1" if logging.level_debug() else "3")
    if args.quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if "run_dir" in args:  # The import then takes that run's backend, or one that can use the accelerator.
        os.environ["KERAS_VIT_RUN_DIR"] = "" if args.overwrite else args.run_dir
    # Imports leave little garbage. Searching their objects for it, now and at exit, would take a second.
    gc.disable()
    with _hidden(*_OPTIONAL):
        from keras_vit.storage.files import cache_folder

        # isort: split
        import keras
    gc.freeze()
    gc.enable()

    if keras.backend.backend() == "jax":
        _keep_compiled_programs(cache_folder())
    if keras.backend.backend() != "tensorflow":
        # Where a file or data set does need TensorFlow, only this stops its note on oneDNN.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        if args.command != "export":
            _keep_keras_from_tensorflow()


@contextlib.contextmanager
def _hidden(*names: str) -> Iterator[None]:
    """Inside, these modules seem not to be installed, unless they are loaded already."""
    absent = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def _keep_keras_from_tensorflow() -> None:
    """Keras imports an installed TensorFlow just to recognise its types, which takes seconds and is noisy.

    It looks once, so it is made to look while TensorFlow is hidden. Our own readers can still import it.
    """
    import keras
    import numpy as np

    with _hidden("tensorflow"):
        keras.saving.serialize_keras_object(np.zeros(1))


def _keep_compiled_programs(folder: os.PathLike[str]) -> None:
    """Let JAX reuse what an earlier command compiled. Set JAX_ENABLE_COMPILATION_CACHE=0 to stop that."""
    import jax

    with contextlib.suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", os.path.join(folder, "xla"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", 2**30)
