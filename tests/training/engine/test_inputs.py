"""Training from users' own pipelines, and what reaches the device."""

import signal

import grain
import keras
import numpy as np
import pytest

import keras_vit as kv
from keras_vit.devices import prefetch
from keras_vit.inference import loop
from keras_vit.training import fine_tune
from tests.tiny import T2T
from tests.training import jobs
from tests.training.toys import changed, classifier, colour_images, colours, weights_of


def pipeline(kind, count):
    images, labels = colour_images(count)
    if kind == "tf.data":
        return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((images, labels)).batch(5)
    if kind == "torch":
        torch = pytest.importorskip("torch")
        pairs = torch.utils.data.TensorDataset(torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels))
        return torch.utils.data.DataLoader(pairs, batch_size=5)
    return grain.MapDataset.source(list(zip(images, labels, strict=True))).batch(5)


def test_a_pipeline_is_probed_trained_validated_and_continued_bit_for_bit(tmp_path):
    kind = {"jax": "grain", "tensorflow": "tf.data", "torch": "torch"}[keras.backend.backend()]
    sets, options = (pipeline(kind, 30), pipeline(kind, 7)), dict(epochs=2, batch_size=8, verbose=0)
    whole, resumed = classifier(), classifier()
    history = fine_tune(whole, *sets, **options).history
    assert history["val_accuracy"] == [1, 1]
    logits = keras.ops.convert_to_numpy(kv.training.logits_of(whole)(colour_images(7)[0]))
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(7), np.arange(7) % 3]
    assert history["val_loss"][-1] == pytest.approx(losses.mean(), abs=1e-5)
    with pytest.raises(SystemExit):
        fine_tune(
            resumed, *sets, run_dir=tmp_path, callbacks=[jobs.after_batches(5, jobs.terminate)], **options
        )
    fine_tune(resumed := classifier(), *sets, run_dir=tmp_path, **options)
    assert not changed(weights_of(whole), resumed)
    assert jobs.log_of(tmp_path)[-1]["step"] == 8


@pytest.mark.one_backend
def test_what_a_pipeline_cannot_do_is_refused():
    model, batches = classifier(), pipeline("grain", 10)
    tags = batches.map(lambda batch: (batch[0], np.ones((5, 3))))
    for arguments, options, message in [
        ((batches.repeat(),), {}, "pass steps"),
        ((batches, batches.repeat()), {}, "val never ends"),
        ((batches,), {"mixup": 0.2}, "mixup=0.2 has no effect"),
        ((batches,), {"class_weights": "balanced"}, r"\(images, labels, weights\)"),
        ((batches.map(lambda batch: batch[0]),), {}, "train has no labels"),
        ((tags,), {}, "sigmoid"),
    ]:
        with pytest.raises(ValueError, match=message):
            fine_tune(model, *arguments, **options)


def test_batches_reach_the_step_as_uint8_and_the_peak_is_logged(monkeypatch):
    monkeypatch.setattr("keras_vit.devices.precision.peak_flops", lambda dtype: 1e12)
    model, seen, real = classifier(), [], prefetch._Reader.take
    monkeypatch.setattr(prefetch._Reader, "take", lambda self: seen.append(real(self)) or seen[-1])
    history = fine_tune(
        model, colours(6), colours(3), probe=False, steps=1, score_seen=True, verbose=0
    ).history
    images = [keras.tree.flatten(batch)[0] for batch in seen]
    assert len(images) == 2 and all("uint8" in str(each.dtype) for each in images)
    assert keras.backend.backend() != "jax" or not any(isinstance(each, np.ndarray) for each in images)
    flops = 3 * kv.models.cost(kv.metadata_of(model).config).flops
    assert history["flops_utilization"][0] == pytest.approx(history["images_per_second"][0] * flops / 1e12)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("config", [T2T["performer"], jobs.BATCH_NORMED], ids=["t2t", "efficientnet"])
def test_fixed_tables_and_statistics_do_not_count_as_frozen_for_the_peak(config, monkeypatch):
    monkeypatch.setattr("keras_vit.devices.precision.peak_flops", lambda dtype: 1e12)
    for last_blocks in (None, 1):
        run = fine_tune(
            classifier(config), colours(6), probe=False, steps=1, last_blocks=last_blocks, verbose=0
        )
        assert ("flops_utilization" in run.history) == (last_blocks is None)


def test_ctrl_c_in_the_probe_or_a_step_leaves_the_model_and_what_it_learned(monkeypatch):
    model, real = classifier(), loop.forward
    before = weights_of(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "forward", lambda *a, **k: (real(*a, **k), signal.raise_signal(signal.SIGINT)))
        fine_tune(model, colours(6), epochs=1, verbose=0)
    assert not changed(before, model)
    press = jobs.after_batches(2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):  # The dropout makes it train a copy.
        fine_tune(model, colours(6), probe=False, steps=9, dropout_rate=0.1, callbacks=[press], verbose=0)
    assert changed(before, model) and len(kv.classify(model, colour_images(2)[0])) == 2
