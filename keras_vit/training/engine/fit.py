"""Training by `model.fit` that is safe to kill: the same call again continues where it stopped."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_vit.data.streams import opened
from keras_vit.devices import cluster, collectives
from keras_vit.devices.prefetch import Batches
from keras_vit.training.engine import checks, logs
from keras_vit.training.engine.checkpoints import Checkpoints, Plan, Progress
from keras_vit.training.engine.feed import Feed
from keras_vit.training.engine.loop import Monitoring, Supervisor
from keras_vit.training.engine.manifest import Manifest
from keras_vit.training.engine.result import Result, report_files
from keras_vit.training.engine.trainee import Trainee
from keras_vit.training.engine.validation import take_averages


def fit(
    trainee: Trainee, feed: Feed, plan: Plan, monitoring: Monitoring, manifest: Manifest | None = None
) -> Result:
    """Train, and return the result of all the run's starts. Without a `manifest`, no files are kept."""
    model, run = trainee.compiled, manifest and manifest.run
    checks.check_batch_size(plan.batch_size, plan.accumulate)
    checks.check_model(model)
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    console = logs.Console(monitoring.verbose if collectives.is_chief() else 0, plan.steps)
    checkpoints = Checkpoints(run, model, plan, trainee.best) if run else None
    stored = _stored_progress(manifest, checkpoints, plan) if manifest and checkpoints else None
    progress = stored or Progress(seed=int(collectives.gather(random.randrange(2**31))[0]))
    if not stored:
        progress.origin = [manifest.origin.exact, manifest.origin.given] if manifest else []
        progress.scores_seen = feed.score_seen
    feed.begin(progress)

    was_done = bool(run and progress.finished and collectives.gather(run.is_complete).all())
    if run and monitoring.report and not was_done:
        run.expect_report()
    with _leaving_the_model_usable(trainee, manifest, checkpoints):
        if was_done:
            console.say(f"{run} holds this run, finished; nothing is left to train.")
            with collectives.together():
                if run and collectives.is_chief():
                    logs.complete(run, progress.rows)
        else:
            if stored:
                console.say(f"Continuing {run} from step {progress.step}.")
            else:
                feed.prepare(trainee, progress)
            files = logs.LogFiles(run, monitoring.tensorboard) if run and collectives.is_chief() else None
            supervisor = Supervisor(
                trainee, plan, progress, feed.validation, monitoring, checkpoints, files, console
            )
            with supervisor.holding_signals():
                if not progress.finished:
                    _train(supervisor, functools.partial(feed.batches, flips=progress.flips))
                supervisor.save()
    epochs = logs.epoch_summaries(progress.rows)
    result = Result(trainee.result(), epochs, trainee.best.index(epochs), progress.probe)
    if monitoring.unknown:
        feed.learn_what_is_familiar(result.model, has_trained=bool(plan.steps and not progress.probe))
    result.report = feed.report(result.model) if monitoring.report else None
    changed = feed.learning.record(result.model)
    if run and not was_done:
        chose = result.kept_probe or trainee.best.keeps_best
        note = "These images chose which weights were kept, so new ones may score a little lower." * chose
        with collectives.together():
            beside = report_files(result.report, result.model, note, run)
            beside |= feed.learning.file(changed, run) if collectives.is_chief() else {}
        run.publish(result.model, beside, run.settings)
    return result


def _stored_progress(manifest: Manifest, checkpoints: Checkpoints, plan: Plan) -> Progress | None:
    """Take the folder and, if it holds this run, give the model its state."""
    if not (latest := manifest.take_folder(checkpoints, plan)):
        return None
    has_model = collectives.gather(manifest.run.is_complete).all()
    with collectives.together():
        progress, has_weights = checkpoints.restore(latest)
        if has_model and not has_weights:
            manifest.run.read_weights(manifest.trainee.model)
            manifest.trainee.load()
    # A run of no steps that lost its model starts again.
    return progress if has_weights or has_model else None


@contextlib.contextmanager
def _leaving_the_model_usable(
    trainee: Trainee, manifest: Manifest | None, checkpoints: Checkpoints | None
) -> Iterator[None]:
    """After the block the user's model has what it learned, and the same call with it continues the run."""

    def hand_back(weights: bool) -> None:
        if weights:
            trainee.commit()
        if manifest:
            manifest.origin.pass_on(trainee.model, manifest.run.address(""))

    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            if checkpoints and isinstance(error, Exception):
                checkpoints.note(error)
            if collectives.rank_and_count()[1] == 1:  # Other processes may not take part any more.
                hand_back(weights=isinstance(error, KeyboardInterrupt))
        raise
    hand_back(weights=True)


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
        take_averages(supervisor.compiled)  # As fit does when it returns.
    if progress.step < plan.steps and supervisor.is_out_of_patience():
        supervisor.console.say(f"Stopping early: no better score in {supervisor.best.patience} more epochs.")
    supervisor.keep_the_best()
    progress.finished = True
