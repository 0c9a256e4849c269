"""Finding a TFDS data set, and preparing it once, however many processes and hosts ask for it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from typing import Any

from keras_vit._utils.extras import how_to_install, import_tensorflow, require
from keras_vit._utils.options import option
from keras_vit.data.readers.tfds_index import filesystem
from keras_vit.storage.locks import run_once

Name = str | os.PathLike[str]


def is_prepared_folder(path: Name) -> bool:
    return os.path.isfile(os.path.join(os.path.expanduser(path), "dataset_info.json"))


def open_builder(name: Name, data_dir: Name | None = None, download: bool = True) -> Any:
    """TFDS's builder for `name`, with its files prepared."""
    purpose = f"{os.fspath(name)!r} is no local folder of images or CSV file, and reading it from TFDS"
    tfds = require("tensorflow_datasets", "tfds", purpose)
    if sys.modules.get("tensorflow"):  # Reading does not load it, but Keras may have.
        import_tensorflow("TFDS", "tfds")
    name = os.path.expanduser(name)
    if is_prepared_folder(name) or "://" in name:
        return tfds.builder_from_directory(name if "://" in name else os.path.abspath(name))
    data_dir = data_dir and (
        os.fspath(data_dir) if "://" in os.fspath(data_dir) else os.path.abspath(os.path.expanduser(data_dir))
    )
    builder = _builder(name, data_dir)
    if not builder.is_prepared():
        _check_manual_files(builder, name)
        if not download:
            raise FileNotFoundError(
                f"{builder.data_dir} does not hold {name!r}; pass {option('data_dir')}, or download=True."
            )
    elif "://" not in builder.data_dir:
        return builder

    def prepared() -> bool:
        if bucket:
            bucket.invalidate_cache()
        return builder.is_prepared()

    # One lock for all of a data set's configs, since they share its downloads.
    lock = f"{builder.data_dir_root}/.{builder.name}.lock"
    bucket = filesystem(lock) if "://" in lock else None
    run_once(lambda: _prepare(builder, name, data_dir), prepared, lock, f"prepare {name!r}", bucket)
    return _builder(name, data_dir)


def _builder(name: str, data_dir: Name | None, **options: Any) -> Any:
    import tensorflow_datasets as tfds

    try:
        # With a version, TFDS looks at the files first, and so accepts what an older release prepared.
        return tfds.builder(name if ":" in name else f"{name}:*.*.*", data_dir=data_dir, **options)
    except (tfds.core.DatasetNotFoundError, ValueError, AssertionError) as error:
        # For a known data set, TFDS lists the configs or versions that it has.
        known = not isinstance(error, tfds.core.DatasetNotFoundError)
        raise FileNotFoundError(
            f"{name!r} is no folder, CSV file or TFDS data set; check its spelling and TFDS_DATA_DIR."
            + f" TFDS says: {' '.join(str(error).split())[:300]}" * known
        ) from error


def _prepare(builder: Any, name: str, data_dir: Name | None) -> None:
    import tensorflow_datasets as tfds

    with contextlib.suppress(ImportError):  # Some builders do without it.
        import_tensorflow("TFDS", "tfds")
    try:
        # TFDS brings ArrayRecord on Linux only. It needs a disk, and TFDS's own prepared copies are TFRecord.
        can_write = importlib.util.find_spec("array_record") and "://" not in builder.data_dir
        plain = not can_write or tfds.core.utils.gcs_utils.is_dataset_on_gcs(builder.info.full_name)
        writer = _builder(name, data_dir, file_format="tfrecord" if plain else "array_record")
        with contextlib.redirect_stdout(sys.stderr):
            writer.download_and_prepare()
    except ImportError as error:
        raise ImportError(
            f"TFDS needs another package to prepare {name!r} ({error}). The `tfds` extra has TensorFlow, "
            f"SciPy and OpenCV for this step: {how_to_install('tfds')}."
        ) from error
    except Exception as error:  # Each builder runs its own code, with its own errors.
        detail = " ".join(str(error).split())
        if builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
            detail += f" It needs a manual download. {_manual_steps(builder)}"
        raise OSError(f"TFDS could not prepare {name!r} in {builder.data_dir}: {detail}") from error


def _check_manual_files(builder: Any, name: str) -> None:
    steps, folder = builder.MANUAL_DOWNLOAD_INSTRUCTIONS, builder.data_dir_root / "downloads" / "manual"
    if steps and not (folder.exists() and any(folder.iterdir())):
        raise FileNotFoundError(f"{name!r} needs a manual download. {_manual_steps(builder)}")


def _manual_steps(builder: Any) -> str:
    steps = " ".join(builder.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
    return f"With {builder.data_dir_root / 'downloads' / 'manual'} as manual_dir, TFDS says: {steps}"
