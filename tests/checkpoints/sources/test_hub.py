"""Hub downloads, with huggingface-hub's own client against a local stand-in for the hub."""

import dataclasses
import hashlib

import pytest
from huggingface_hub import constants

from keras_vit.checkpoints import CheckpointError, read
from keras_vit.checkpoints.reading import read_release
from keras_vit.checkpoints.sources import catalog
from keras_vit.config import VARIANTS
from keras_vit.labels import imagenet_names
from keras_vit.text import zero_shot
from tests.checkpoints.samples import VIT, assert_same_arrays, edit_json, random_checkpoint, save_quietly

pytestmark = pytest.mark.one_backend

NAME, FIRST, SECOND = "someone/vit", "1" * 40, "2" * 40


@pytest.fixture
def publish(server, tmp_path):
    """Commits a folder to the repository's main branch, and gives the hash of its weights."""

    def commit(revision, config=VIT, format="transformers", edit=lambda folder: None):
        folder = save_quietly(random_checkpoint(config), tmp_path / revision, format)
        sha256 = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
        edit(folder)
        for file in folder.iterdir():
            body = file.read_bytes()
            in_git = hashlib.new("sha1" if len(revision) == 40 else "sha256", b"blob %d\0" % len(body) + body)
            etag = (in_git if file.suffix == ".json" else hashlib.sha256(body)).hexdigest()
            for path in (f"/{NAME}/resolve/{name}/{file.name}" for name in ("main", revision)):
                server.files[path] = body
                server.headers[path] = {"X-Repo-Commit": revision, "ETag": f'"{etag}"'}
        server.missing = lambda path: (404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": revision})
        return sha256

    return commit


@pytest.fixture(params=["links", "no links, as on Windows"])
def either_cache(request, monkeypatch):
    if request.param != "links":
        monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_, **__: False)


@pytest.mark.parametrize(("format", "commit"), [("timm", FIRST), ("transformers", FIRST), ("timm", "3" * 64)])
def test_a_cached_repository_needs_no_request(server, publish, either_cache, format, commit):
    publish(commit, format=format)
    first = read(NAME)
    assert (first.provenance.source, first.provenance.revision) == (NAME, commit)
    server.requests.clear()
    assert_same_arrays(read(NAME).arrays, random_checkpoint(VIT).arrays)
    assert read(f"{NAME}@{commit}").config == first.config
    assert server.requests == []


def test_absent_files_are_remembered_too(server, publish):
    def as_one_shard(folder):
        (folder / "preprocessor_config.json").unlink()
        (folder / "model.safetensors").rename(folder / "part.safetensors")
        (folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "part.safetensors"}}')

    publish(FIRST, edit=as_one_shard)
    for _ in range(2):
        server.requests.clear()
        with pytest.warns(UserWarning, match="no preprocessor_config.json"):
            assert read(NAME).config.width == VIT.width
    assert server.requests == []


def test_a_mirrors_plain_404_means_that_an_optional_file_is_absent(server, publish):
    publish(FIRST)
    server.missing = lambda path: (404, {})
    assert read(NAME).config.width == VIT.width
    server.requests.clear()
    assert read(NAME).config.width == VIT.width and server.requests == []
    with pytest.raises(OSError, match=r"cannot be fetched .*404"):
        read("someone/else")


def test_a_named_branch_is_looked_up_again(publish, monkeypatch):
    publish(FIRST)
    read(NAME)
    publish(SECOND, dataclasses.replace(VIT, classes=7))
    assert read(NAME).config.classes == 5
    assert read(f"{NAME}@main").config.classes == read(NAME).config.classes == 7
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (read(f"{NAME}@main").config.classes, read(f"{NAME}@{FIRST}").config.classes) == (7, 5)


def test_a_damaged_download_is_fetched_again(server, publish, either_cache):
    publish(FIRST)
    path = f"/{NAME}/resolve/{FIRST}/model.safetensors"
    server.faults[path] = lambda stream, body: stream.write(body[:-4] + b"oops")
    assert_same_arrays(read(NAME).arrays, random_checkpoint(VIT).arrays)
    assert server.requests.count(("GET", path)) == 2


def test_nothing_is_deleted_from_the_shared_cache(server, publish, either_cache, tmp_path, monkeypatch):
    sha256 = publish(FIRST)
    path = f"/{NAME}/resolve/{FIRST}/model.safetensors"
    whole, server.files[path] = server.files[path], server.files[path][:-4] + b"oops"
    with pytest.raises(CheckpointError, match=f"does not have the SHA-256 hash {sha256}"):
        read(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="is damaged in the cache"):
        read(NAME)
    (cached,) = (tmp_path / "hub").glob("models*/snapshots/*/model.safetensors")
    assert cached.read_bytes() == server.files[path]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    server.files[path] = whole
    assert_same_arrays(read(NAME).arrays, random_checkpoint(VIT).arrays)


def test_a_release_is_read_at_its_pinned_revision_and_hash(server, publish, monkeypatch):
    config = dataclasses.replace(VIT, classes=1000)
    sha256 = publish(FIRST, config)
    publish(SECOND)
    release = dataclasses.replace(
        catalog.find_release("ViTB16", "imagenet"), source=NAME, revision=FIRST, sha256=sha256
    )
    monkeypatch.setitem(catalog._CATALOG["ViTB16"], "imagenet", release)
    with pytest.raises(CheckpointError, match="should hold a ViTB16"):
        read_release("ViTB16", "imagenet")

    monkeypatch.setitem(VARIANTS, "ViTB16", config)
    checkpoint = read_release("ViTB16", "imagenet")
    assert dataclasses.astuple(checkpoint.provenance) == (NAME, FIRST, sha256, "apache-2.0", "imagenet")
    assert checkpoint.class_names == imagenet_names()
    assert all(FIRST in path for _, path in server.requests)

    monkeypatch.setitem(catalog._CATALOG["ViTB16"], "imagenet", dataclasses.replace(release, sha256="0" * 64))
    with pytest.raises(CheckpointError, match="does not have the SHA-256"):
        read_release("ViTB16", "imagenet")


def test_another_architecture_is_refused_before_its_weights_are_fetched(server, publish):
    publish(FIRST, edit=lambda folder: edit_json(folder / "config.json", model_type="resnet"))
    with pytest.raises(CheckpointError, match=f"Cannot read {NAME}: it is a 'resnet' model"):
        read(NAME)
    assert all(path.endswith("config.json") for _, path in server.requests)


@pytest.mark.parametrize(
    ("status", "code", "kind", "cause"),
    [
        (404, "RepoNotFound", FileNotFoundError, "neither a path here nor a repository"),
        (403, "GatedRepo", PermissionError, "is gated"),
        (404, "RevisionNotFound", FileNotFoundError, "no revision 'v2'"),
        (404, "EntryNotFound", CheckpointError, "has no model.safetensors"),
        (403, "", OSError, "cannot be fetched .*403"),
    ],
)
def test_refusals_of_the_hub_are_explained(server, status, code, kind, cause):
    server.missing = lambda path: (status, {"X-Error-Code": code})
    with pytest.raises(kind, match=cause):
        read(f"{NAME}@v2")


def test_offline_with_an_empty_cache(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match=r"google/vit-base-patch16-224-in21k .*not in the cache.*Go online"):
        read_release("ViTB16", "i21k")
    assert server.requests == []


def test_a_refused_optional_file_is_not_taken_for_an_absent_one(server, publish):
    publish(FIRST)
    for path in [path for path in server.files if path.endswith("preprocessor_config.json")]:
        del server.files[path]
    missing = server.missing
    server.missing = lambda path: (403, {}) if path.endswith("preprocessor_config.json") else missing(path)
    with pytest.raises(OSError, match=r"preprocessor_config\.json of someone/vit cannot be fetched"):
        read(NAME)


@pytest.mark.parametrize(("kind", "cause"), [("siglip", "has no tokenizer.json"), ("vit", "no text tower")])
def test_zero_shot_asks_for_the_text_side_before_the_weights(server, publish, monkeypatch, kind, cause):
    monkeypatch.setattr("keras_vit.text.classifier.tokenizers_library", lambda: None)
    publish(FIRST, edit=lambda folder: edit_json(folder / "config.json", model_type=kind))
    with pytest.raises(CheckpointError, match=cause):
        zero_shot(NAME, ["cat", "dog"])
    assert not any("safetensors" in path for _, path in server.requests)
