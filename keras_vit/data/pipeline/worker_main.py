"""The script that a worker process of the input pipeline starts with, in place of the user's."""

import contextlib
import importlib
import importlib.util
import os
import signal
import sys


def main() -> None:
    # Ctrl-C and a scheduler's SIGTERM reach every process, and the parent needs batches until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    os.environ.update(
        CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"
    )
    # No backend computes here, so take the one that loads fastest.
    needs = {"jax": ("jax", "scipy"), "torch": ("torch",), "tensorflow": ("tensorflow",)}
    backend = next(name for name in needs if all(map(importlib.util.find_spec, needs[name])))
    os.environ["KERAS_BACKEND"] = backend
    # Keras and grain would load these wherever they are installed, which takes seconds.
    unused = {"tensorflow", "orbax", "pandas", "matplotlib", "sklearn", "cv2"} - {backend} - set(sys.modules)
    sys.modules.update(dict.fromkeys(unused))  # type: ignore[arg-type]
    importlib.import_module("keras_vit.data.pipeline.workers")
    for name in unused:
        with contextlib.suppress(KeyError):
            del sys.modules[name]


# The name under which `multiprocessing` runs a script again.
if __name__ == "__mp_main__":
    main()
