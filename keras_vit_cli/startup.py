"""What a command sets for its whole process, before and while Keras loads."""

from __future__ import annotations

import argparse
import contextlib
import os

from keras_vit_cli import backends


def start(args: argparse.Namespace) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if args.quiet:
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if getattr(args, "trains", False):
        backends.prefer_for_training(args.run_dir)
    from keras_vit.files import cache_folder

    # isort: split
    import keras

    if keras.backend.backend() == "jax":
        _keep_compiled_programs(cache_folder())


def _keep_compiled_programs(folder: os.PathLike[str]) -> None:
    """Let JAX reuse what an earlier command compiled. Set JAX_ENABLE_COMPILATION_CACHE=0 to stop that."""
    import jax

    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", os.path.join(folder, "xla"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", 2**30)
