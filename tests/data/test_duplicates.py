import io
import types

import keras
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import keras_vit as kv
from keras_vit.data import duplicates, find_duplicates, from_arrays, from_folder, likeness, unlabelled
from keras_vit.data.leaks import Seen
from keras_vit.data.stratify import held_out
from keras_vit.storage import migrations

pytestmark = pytest.mark.one_backend


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_VIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(duplicates, "_SIGNATURES", {})
    return tmp_path / "cache"


def groups_of(images):
    return find_duplicates(unlabelled(list(images))).tolist()


def clip(seed, offsets):
    """Grainy frames of one scene, each from that far down and across."""
    (scene,), random = photos(1, 128, seed), np.random.default_rng(seed)
    frames = (scene.resize((48, 48), box=(x, y, x + 80, y + 80)) for y, x in offsets)
    return [(np.asarray(x) + random.normal(0, 3, (48, 48, 3))).clip(0, 255).astype(np.uint8) for x in frames]


def photos(count, side=96, seed=0):
    noise = np.random.default_rng(seed).integers(30, 200, (count, 12, 12, 3), np.uint8)
    return [Image.fromarray(x).resize((side, side), Image.Resampling.BICUBIC) for x in noise]


def grey(count):
    return np.array([x.convert("L") for x in photos(count, 32)])


def jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=30)
    return file.getvalue()


@pytest.mark.parametrize(
    "alter",
    [
        jpeg,
        lambda x: x.resize((50, 70)),
        lambda x: ImageEnhance.Brightness(x).enhance(0.4),
        lambda x: np.asarray(x.convert("L"), np.float32),
        lambda x: np.dstack([x.convert("L")] * 6),
        lambda x: x.crop((5, 5, 91, 91)),
        lambda x: x.crop((0, 14, 82, 96)).transpose(Image.Transpose.ROTATE_90),
        lambda x: np.asarray(x, np.uint16) * 16,
        lambda x: Image.fromarray(np.asarray(x.convert("L"), np.uint16) * 4),
        *(lambda x, way=way: jpeg(x.transpose(way)) for way in Image.Transpose),
    ],
)
@pytest.mark.filterwarnings("ignore:The images are floats")
def test_altered_copies_are_joined_and_nothing_else(alter):
    originals = photos(30)
    groups = find_duplicates(from_arrays([*originals, *map(alter, originals[:10])], [0] * 40))
    assert groups.tolist() == [*range(30), *range(10)]


def test_flat_smooth_and_unreadable_pictures_match_only_their_exact_copies():
    flat = [np.full((40, 40), level, np.uint8) for level in (0, 90, 91, 255)]
    ramps = [np.add.outer(np.arange(40) * k, np.arange(40)).astype(np.uint8) for k in range(1, 5)]
    images = [*flat, *ramps, b"no image", b"nor this", flat[1].copy(), ramps[0].copy()]
    assert find_duplicates(from_arrays(images, [0] * 12)).tolist() == [*range(10), 1, 4]


def test_any_number_of_exact_copies_is_one_group_and_tiny_sets_work():
    a, b = photos(2)
    assert find_duplicates(unlabelled([a] * 60 + [b])).tolist() == [0] * 60 + [1]
    assert find_duplicates(unlabelled([a, jpeg(a)])).tolist() == [0, 0]
    assert find_duplicates(unlabelled([a])).tolist() == [0]
    with pytest.raises(ValueError, match="unlabelled"):
        find_duplicates([a, b])


def test_parts_in_one_jig_stay_apart_but_their_copies_are_found():
    jig, *parts = grey(101)
    pictures = (0.85 * jig + 0.15 * np.array(parts)).astype(np.uint8)
    assert np.corrcoef(pictures.reshape(100, -1)).min() > 0.9
    assert groups_of([*pictures, *pictures[:5] + 9]) == [*range(100), *range(5)]


def test_plain_shapes_do_not_chain_into_their_classes():
    random, (y, x) = np.random.default_rng(0), np.mgrid[:48, :48]
    shapes = []
    for index, (down, across, radius) in enumerate(random.uniform((16, 16, 6), (32, 32, 12), (120, 3))):
        inside = (np.hypot, np.maximum)[index % 2](abs(y - down), abs(x - across)) < radius
        shapes.append((40 + 160 * inside + random.normal(0, 6, (48, 48))).astype(np.uint8))
    assert len(set(groups_of(shapes))) > 100


@pytest.mark.parametrize(
    "offsets",
    [
        np.zeros((70, 2)),
        np.linspace((0, 0), (0, 48), 150),
        np.linspace((0, 0), (48, 48), 20),
        np.repeat(np.linspace((0, 0), (0, 12), 4), 30, axis=0),
        np.random.default_rng(0).uniform(0, 6, (30, 2)),
    ],
    ids=["still", "slow pan", "quick pan", "stop and go", "hand-held burst"],
)
def test_each_clip_is_one_group(offsets):
    frames = [frame for seed in range(4) for frame in clip(seed, offsets)]
    assert groups_of(frames) == np.repeat(range(4), len(offsets)).tolist()


def test_features_suggest_a_deep_crop_but_join_no_different_pictures():
    images = photos(40)
    images += [images[0].crop((28, 28, 96, 96))]
    signatures, digests = np.array(list(map(likeness.signature, images))), np.arange(1, 42)
    features = np.random.default_rng(0).normal(size=(41, 16))
    features[40], features[2] = features[0], features[1]
    assert duplicates.duplicate_groups(digests, signatures).tolist() == [*range(41)]
    assert duplicates.duplicate_groups(digests, signatures, features).tolist() == [*range(40), 0]


def test_a_large_set_is_compared_in_cells(monkeypatch):
    monkeypatch.setattr(duplicates, "_CELL", 128)
    pictures = grey(1500)
    copies = np.rot90(pictures[:200], axes=(1, 2)) + np.random.default_rng(0).integers(
        0, 8, (200, 32, 32), "u1"
    )
    sizes, compare = [], duplicates._compared
    monkeypatch.setattr(duplicates, "_compared", lambda x: sizes.append(x.shape[1]) or compare(x))
    found = groups_of([*pictures, *copies, *clip(9, np.linspace((0, 0), (0, 48), 300))])
    assert found == [*range(1500), *range(200), *[1500] * 300]
    assert max(sizes) <= 128


def test_past_the_limit_only_exact_copies_are_found(monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_DECODED", 3)
    a, b = photos(2)
    assert groups_of([a, b, jpeg(a), b.copy()]) == [0, 1, 2, 1]


@pytest.mark.parametrize("seed", range(3))
def test_splits_and_folds_divide_neither_near_duplicates_nor_groups(seed):
    originals = photos(20)
    images = [*originals, *map(jpeg, originals), *map(ImageOps.mirror, originals)]
    data = from_arrays(images, np.arange(60) % 2, groups=[*np.arange(20) // 2, *range(20, 60)])
    family = np.arange(60) % 20 // 2
    train, val = data.split(0.3, seed)
    assert len(val) == 18 and not set(family[train._rows]) & set(family[val._rows])
    assert len(set(zip(family, data.folds(5, seed), strict=True))) == 10
    train, val = data.split(0.3, seed, group_duplicates=False)
    assert set(family[train._rows]) & set(family[val._rows])


def test_without_near_duplicates_the_split_is_the_plain_one_and_with_nothing_else_there_is_none():
    data = from_arrays(photos(30), np.arange(30) % 3)
    assert data.split(0.2, 1)[1]._rows.tolist() == np.flatnonzero(held_out(data._labels, 0.2, 1)).tolist()
    with pytest.raises(ValueError, match="too few different images"):
        from_arrays(photos(2) * 5, [0, 1] * 5, validation=0.2)
    assert len(from_arrays(photos(1) * 10, [0, 1] * 5).split(0.2)[1]) == 2


def test_what_was_seen_covers_copies_frames_and_groups_and_survives_a_file():
    images, frames = photos(24), clip(5, np.linspace((0, 0), (0, 48), 40))
    flat = np.full((9, 9, 3), 7, np.uint8)
    first = from_arrays(images[:10], [0] * 10, groups=["Ann", *range(9)])
    seen = Seen() | Seen.of(first) | Seen.of(unlabelled([*images[8:20], flat, *frames[:10]]))
    np.savez(file := io.BytesIO(), **seen.to_arrays())
    stored = Seen.from_arrays(np.load(io.BytesIO(file.getvalue())))
    new = [images[20], images[21], flat + 1, images[22], flat, jpeg(images[7].rotate(90)), images[15]]
    test = from_arrays(new + frames[10:], [0] * 37, groups=[*"abc", "ann ", *range(100, 133)])
    assert stored.covers(test).tolist() == seen.covers(test).tolist() == [False] * 3 + [True] * 34
    assert not Seen.from_arrays(Seen().to_arrays()).covers(test).any()


def test_unchanged_files_are_not_decoded_again_and_the_cache_holds_no_picture(tmp_path, monkeypatch, cache):
    for index, image in enumerate(photos(20)):
        (folder := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index}.png"), image.save(folder / f"{index}.jpg")

    def start():
        train, val = from_folder(tmp_path / "data", validation=0.2)
        return val.fingerprint(), Seen.of(train).covers(val).any()

    before = start()
    duplicates._SIGNATURES.clear()
    monkeypatch.setattr(likeness, "signature", None)
    assert start() == before and not before[1]
    assert sum(path.stat().st_size for path in cache.rglob("*.entries")) < 40 * 64


def test_a_run_that_began_with_near_duplicates_divided_keeps_its_split(tmp_path):
    originals = photos(24)
    data = from_arrays([*map(np.asarray, originals), *map(jpeg, originals[:6])], np.arange(30) % 2)
    then, now = data.split(0.4, group_duplicates=False), data.split(0.4)
    assert then[1].fingerprint() != now[1].fingerprint()
    for began in (then, now):
        settings = {"data": {"val": {"fingerprint": migrations.data_hash(began[1])[0]}}}
        old = types.SimpleNamespace(settings=settings, record={"old_hashes": True})
        assert [x.fingerprint() for x in migrations.kept_split(old, *now)] == [x.fingerprint() for x in began]

    def start(parts):
        config = kv.ViTConfig(image_size=8, patch_size=4, width=8, depth=1, heads=1, mlp_width=8)
        keras.utils.set_random_seed(0)
        model = kv.VisionTransformer(config, classes=2)
        return kv.training.fine_tune(model, *parts, "quick", epochs=0, run_dir=tmp_path / "run", verbose=0)

    assert start(then).history == start(now).history
    with pytest.raises(ValueError, match="holds"):
        start(data.split(0.4, seed=1))
