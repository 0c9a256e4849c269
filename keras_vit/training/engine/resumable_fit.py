"""Training by `model.fit` that is safe to kill: the same call again continues where it stopped."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import random
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_vit._utils.checks import check_choice, whole_number
from keras_vit.data.streams import opened
from keras_vit.devices import cluster, collectives, device
from keras_vit.devices.prefetch import Batches
from keras_vit.storage.folder import MODEL, SETTINGS, RunFolder
from keras_vit.training.engine import checkpoints as state
from keras_vit.training.engine import checks, logs
from keras_vit.training.engine.best_epoch import BestEpoch
from keras_vit.training.engine.checkpoints import Plan
from keras_vit.training.engine.loop import Diverged, Supervisor, take_averages

__all__ = ["Diverged", "run"]


def run(
    model: keras.Model,
    batches: Callable[..., Iterable[Any]],
    *,
    steps: int,
    steps_per_epoch: int,
    batch_size: int,
    validation: Callable[..., Iterable[Any]] | None = None,
    accumulate: int = 1,
    run_dir: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    files: Mapping[str, str] | None = None,
    checkpoint_every: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    result: Callable[[], keras.Model] | None = None,
    on_fresh_start: Callable[[], object] | None = None,
    tensorboard: bool = False,
    verbose: int | str = "auto",
    peak_images_per_second: float | None = None,
    best: BestEpoch | None = None,
    read_result: Callable[[RunFolder], None] | None = None,
) -> keras.callbacks.History:
    """Train a compiled model, and return a History with one entry per epoch, earlier starts included.

    Its `kept_epoch` is the index of the entry that describes the final weights.

    Args:
        batches: `batches(start_step=, shard=)` gives the batches from number `start_step` on, as
            `data.training_batches` does. A batch must depend on its number alone.
        steps: Updates of the optimiser, each from `accumulate` batches of `batch_size` images in all.
        validation: `validation(shard=)` gives the batches to evaluate after each epoch.
        run_dir: A folder or `gs://` path for `model.keras`, the settings, the log and the checkpoints.
        settings: JSON values that are stored, and must be the same for a run to continue.
        files: Texts to store beside them, by file name.
        checkpoint_every: Steps between checkpoints; `None` saves every five minutes.
        result: Gives the model to store in place of `model`. Called on every process.
        on_fresh_start: Called before the first step, on every process, unless the run is being continued.
        peak_images_per_second: The speed at the devices' peak FLOP/s, for the log's `flops_utilization`.
        best: End with the best epoch's weights, and stop early if it has a patience.
        read_result: The reverse of `result`: gives `model` the weights of the folder's `model.keras`.

    Raises:
        Diverged: The loss or the weights stopped being finite.
        SystemExit, KeyboardInterrupt: After the checkpoint that SIGTERM or Ctrl-C asks for.

    Example:
        batches = functools.partial(kv.data.training_batches, train, model, batch_size=64)
        run(model, batches, steps=1000, steps_per_epoch=len(train) // 64, batch_size=64, run_dir="run")
    """
    plan = Plan(
        whole_number("steps", steps, minimum=0),
        whole_number("steps_per_epoch", steps_per_epoch),
        whole_number("batch_size", batch_size),
        whole_number("accumulate", accumulate),
    )
    if checkpoint_every is not None:
        whole_number("checkpoint_every", checkpoint_every)
    check_choice("verbose", verbose, ("auto", 0, 1, 2))
    _prepare(model, plan)
    chief = collectives.is_chief()
    console = logs.Console(verbose if chief else 0, plan.steps)
    progress = state.Progress(seed=int(collectives.gather(random.randrange(2**31))[0]))
    folder = checkpoints = latest = log_files = None

    def history() -> keras.callbacks.History:
        found = logs.history_of(progress.rows, model)
        found.kept_epoch = best.index(logs.epoch_summaries(progress.rows)) if best else len(found.epoch) - 1
        return found

    with contextlib.ExitStack() as cleanup:
        if run_dir is not None:
            folder = RunFolder(run_dir)
            checkpoints = state.Checkpoints(folder, model, plan, best)
            cleanup.callback(folder.unlock)
            cleanup.enter_context(_noting_out_of_memory(checkpoints))
            own = {"backend": keras.backend.backend(), **dataclasses.asdict(plan)}
            latest = _open(folder, checkpoints, {"run": own, "settings": dict(settings or {})}, files or {})
            progress.origin = given = collectives.weights_fingerprint(model)
            has_model = collectives.gather(folder.has_model()).all()
            if latest:
                with collectives.together():
                    stored, has_weights = checkpoints.restore(latest)
                    if has_model and not has_weights:
                        read_result(folder) if read_result else folder.read_weights(model)
                # A run of no steps that lost its model starts again.
                progress, latest = (stored, latest) if has_weights or has_model else (progress, None)
            # No refusal: a new random start, or the model of an interrupted call, may differ too.
            if latest and given not in (progress.origin, collectives.weights_fingerprint(model)):
                warnings.warn(
                    f"The run in {folder} began from other weights than those given now, which its "
                    "checkpoint replaces. To start from these instead, choose another run_dir.",
                    stacklevel=2,
                )
            if progress.finished and has_model:
                console.say(f"{folder} holds this run, finished; nothing is left to train.")
                return history()
            log_files = logs.LogFiles(folder, tensorboard) if chief else None
        if latest:
            console.say(f"Continuing {folder} from step {progress.step}.")
        elif on_fresh_start:
            on_fresh_start()

        supervisor = Supervisor(
            model,
            plan,
            progress,
            validation,
            callbacks,
            checkpoints,
            checkpoint_every,
            log_files,
            console,
            peak_images_per_second,
            best,
        )
        with supervisor.holding_signals():
            if not progress.finished:
                _train(supervisor, batches)
            supervisor.save()
            if folder:
                folder.write_model(result() if result else model)
    model.history = history()
    return model.history


def _prepare(model: keras.Model, plan: Plan) -> None:
    if getattr(model, "optimizer", None) is None or not model.built:
        raise ValueError("The model must be built, and compiled with an optimiser, before it is trained.")
    if model.steps_per_execution != 1:
        raise ValueError(
            f"steps_per_execution must be 1, not {model.steps_per_execution}, so that a run can be saved "
            "after any step."
        )
    checks.check_batch_size(plan.batch_size, plan.accumulate)
    checks.check_model(model)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)


def _open(
    folder: RunFolder, checkpoints: state.Checkpoints, settings: dict[str, Any], files: Mapping[str, str]
) -> str | None:
    """Take the folder, and return the checkpoint to continue from, if there is one."""
    latest = None
    with collectives.together():
        if collectives.is_chief():
            folder.lock()
            if latest := checkpoints.newest():
                _continue(folder, checkpoints, settings)
            else:
                _begin(folder, settings, files)
    with collectives.together():
        visible = folder.exists(SETTINGS)
        if visible and not collectives.is_chief():
            folder.check_settings(settings)
            latest = checkpoints.newest()
    views = collectives.gather([visible, zlib.crc32(str(latest).encode())])
    if (views != views[0]).any():
        raise ValueError(
            f"The processes see different contents in {folder}. Every host must reach the same run_dir: "
            "use a gs:// path or a shared disk."
        )
    return latest


@contextlib.contextmanager
def _noting_out_of_memory(checkpoints: state.Checkpoints) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if device.is_out_of_memory(error):
            with contextlib.suppress(OSError):  # The first error is the one to report.
                checkpoints.note_out_of_memory()
        raise


def _continue(folder: RunFolder, checkpoints: state.Checkpoints, settings: dict[str, Any]) -> None:
    old, new = checkpoints.plan_out_of_memory(), settings["run"]
    size = new["batch_size"]
    if not old or size >= old.batch_size or size * new["accumulate"] > old.batch_size * old.accumulate:
        folder.check_settings(settings)
        return
    # The recipe's own steps or epochs must still be the same.
    batching = ["batch_size", "accumulate", "steps_per_epoch", "recipe.batch_size", "recipe.accumulate"]
    folder.check_settings(settings, may_differ=batching + ["steps"] * (new["steps"] > old.steps))
    folder.write_settings(settings)
    warnings.warn(
        f"The run in {folder} ran out of memory with batches of {old.batch_size}, and continues from its "
        f"checkpoint with batches of {size}. It will not equal a run that had those from its start.",
        stacklevel=4,
    )


def _begin(folder: RunFolder, settings: dict[str, Any], files: Mapping[str, str]) -> None:
    # A start that saved nothing may be replaced, say with a smaller batch. Anything else is someone's work.
    precious = [MODEL] if folder.read_settings() else [MODEL, SETTINGS, logs.LOG, *files]
    for name in filter(folder.exists, precious):
        raise ValueError(
            f"{folder.address(name)} exists, with no checkpoint to continue from, and would be overwritten. "
            "Move it or choose another run_dir."
        )
    folder.write_settings(settings)
    for name, text in files.items():
        folder.write(name, text.encode(errors="surrogateescape"))


def _train(supervisor: Supervisor, batches: Callable[..., Iterable[Any]]) -> None:
    plan, progress = supervisor.plan, supervisor.progress
    start, end = progress.step * plan.accumulate, plan.steps * plan.accumulate
    shard = cluster.current().shard

    def remaining() -> Batches:
        position = start
        with opened(batches(start_step=start, shard=shard)) as iterator:
            for batch in itertools.islice(iterator, end - start):
                position += 1
                yield batch
        if position < end:
            raise ValueError(f"The training data ended after {position} of {end} batches; it must repeat.")

    supervisor.catch_up()
    if start < end and not supervisor.is_out_of_patience():
        supervisor.fit(remaining)
    elif plan.steps:
        take_averages(supervisor.trainee)  # As fit does when it returns.
    if best := supervisor.best:
        if progress.step < plan.steps and supervisor.is_out_of_patience():
            supervisor.console.say(f"Stopping early: no better score in {best.patience} more epochs.")
        best.put_back()
    progress.finished = True
