import functools
import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import keras_vit as kv
from keras_vit._utils.text import shell_word
from keras_vit.models.weights import snapshot
from keras_vit.text import tower
from keras_vit.text.classifier import DEFAULT_SOURCE, _release_of
from keras_vit.text.tokenizer import Tokenizer
from keras_vit_cli.main import build_parser, execute
from tests.checkpoints.peers import assert_agree, torch, transformers
from tests.text import two_towers
from tests.tiny import TINY_VIT, pixels, randomized, run

NAMES = ["cat", "Golden Retriever", "T-shirt/top", "<b> {0}", "Café 猫"]
IMAGES = pixels((16, 16), 4)
one_backend = pytest.mark.one_backend


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, *two_towers.write(kind, folder)

    return write


@pytest.fixture
def siglip(written, tmp_path):
    return shutil.copytree(written("siglip")[0], tmp_path / "siglip")


def their_output(model, ids, ours, images=IMAGES):
    rule = kv.metadata_of(ours).preprocessing
    x = (images / 255 - np.float32(rule.mean)) / np.float32(rule.std)
    with torch.no_grad():
        return model(input_ids=ids, pixel_values=torch.from_numpy(x).permute(0, 3, 1, 2))


@pytest.mark.parametrize("kind", two_towers.KINDS)
def test_logits_equal_transformers(kind, written, monkeypatch):
    folder, theirs, tokenize = written(kind)
    # Several batches, the last of them short, and several reads of the table.
    monkeypatch.setattr(tower, "_BATCH_TOKENS", 2 * two_towers.LENGTH)
    monkeypatch.setattr(tower, "_TABLE_ROWS", 50)
    model = kv.zero_shot(folder, NAMES, classifier_activation=None)
    ids = tokenize([f"a photo of a {name}." for name in NAMES]).input_ids
    assert_agree(model, IMAGES, their_output(theirs, ids, model).logits_per_image)
    assert kv.metadata_of(model).class_names == tuple(NAMES)


@one_backend
@pytest.mark.parametrize("kind", two_towers.KINDS)
def test_token_ids_equal_transformers_and_special_tokens_stay_text(kind, written):
    folder, _, tokenize = written(kind)
    ours, rng = Tokenizer(folder / "tokenizer.json", kind.rstrip("2")), np.random.default_rng(0)
    words = ["A", "photo", "CAT.", "dog's", "É", "42", "a/b", "<i>", "(x)", "🐈", "Straße"]
    prompts = [" ".join(rng.choice(words, 3)) for _ in range(50)]
    padded = [ids + [ours.pad] * (two_towers.LENGTH - len(ids)) for ids in ours.encode(prompts)]
    assert padded == tokenize(prompts).input_ids.tolist()
    (ids,) = ours.encode(["a </s> <eos> <|endoftext|> <pad> cat"])
    assert not {ids[-1], ours.pad} & set(ids[:-1])


@one_backend
@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_a_folder_with_only_a_slow_tokenizers_files(kind, written, tmp_path):
    folder, theirs, tokenize = written(kind)
    folder = shutil.copytree(folder, tmp_path / kind)
    if kind == "clip":
        two_towers.tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    names = [*NAMES, "dog's 42"]
    model = kv.zero_shot(folder, names, classifier_activation=None)
    ids = tokenize([f"a photo of a {name}." for name in names]).input_ids
    assert_agree(model, IMAGES, their_output(theirs, ids, model).logits_per_image)


@one_backend
def test_templates_are_averaged_at_length_one_and_sigmoid_is_siglips_own_score(written):
    folder, theirs, tokenize = written("siglip")
    templates, names = ["a photo of a {}.", "{}", "a drawing of the {}"], ["cat", "dog"]
    model = kv.zero_shot(folder, names, templates, classifier_activation="sigmoid")
    output = their_output(theirs, tokenize([t.format(n) for n in names for t in templates]).input_ids, model)
    texts = torch.nn.functional.normalize(output.text_embeds.reshape(2, 3, -1).mean(1))
    logits = output.image_embeds @ texts.T * theirs.logit_scale.exp() + theirs.logit_bias
    np.testing.assert_allclose(run(model, IMAGES), logits.sigmoid().detach(), atol=1e-5)
    assert kv.metadata_of(model).config.multi_label


@one_backend
def test_an_early_clip_in_a_pytorch_file(tmp_path):
    # Its scale has no axes, it stores position_ids, and its config names the wrong end token.
    theirs, tokenize = two_towers.write("clip", tmp_path, eos_token_id=2, hidden_act="gelu")
    (tmp_path / "model.safetensors").unlink()
    extra = {"text_model.embeddings.position_ids": torch.arange(two_towers.LENGTH)[None]}
    torch.save(theirs.state_dict() | extra, tmp_path / "pytorch_model.bin")
    model = kv.zero_shot(tmp_path, NAMES, "{}", classifier_activation=None)
    assert_agree(model, IMAGES, their_output(theirs, tokenize(NAMES).input_ids, model).logits_per_image)


def test_it_is_saved_and_fine_tuned_from_its_own_head_without_its_source(siglip, tmp_path):
    made = kv.zero_shot(siglip, ["cat", "dog"])
    made.save(tmp_path / "pets.keras")
    shutil.rmtree(siglip)
    model, before = kv.load_pretrained(tmp_path / "pets.keras"), run(made, IMAGES)
    np.testing.assert_allclose(run(model, IMAGES), before, atol=1e-6)
    data = kv.data.from_arrays(IMAGES.astype("uint8"), np.array([0, 1, 0, 1]), class_names=["cat", "dog"])
    kernel = snapshot(model).arrays["head/dense/kernel"]
    kv.training.fine_tune(model, data, epochs=4, batch_size=4, crop=False, flip=False, verbose=0)
    np.testing.assert_allclose(snapshot(model).arrays["head/dense/kernel"], kernel, atol=0.01)
    right = np.arange(4), data.labels
    assert np.log(run(model, IMAGES)[right]).mean() > np.log(before[right]).mean()


@one_backend
@pytest.mark.parametrize(
    ("kind", "names", "options", "message"),
    [
        ("siglip", ["cat", "dog " * 50], {}, r"'a photo of a dog dog.*tokens, and this model reads 40"),
        ("siglip", ["C", "C++"], {}, r"'C' and 'C\+\+' are the same text"),
        ("clip", ["a_cat", "A cat"], {}, "are the same text"),
        ("clip", ["cat"], {}, "CLIP's scores only compare"),
        ("clip", ["cat", "dog"], {"classifier_activation": "sigmoid"}, "CLIP's scores only compare"),
        ("siglip", ["cat", "dog"], {"include_top": False}, "leave out include_top="),
        ("siglip", ["cat", "dog"], {"classes": 2}, "leave out classes="),
    ],
)
def test_refusals(kind, names, options, message, written):
    with pytest.raises(ValueError, match=message):
        kv.zero_shot(written(kind)[0], names, **options)


@one_backend
@pytest.mark.filterwarnings("ignore:The npz format", "ignore:The checkpoint has no preprocessor")
def test_sources_without_a_text_tower_are_named(written, tmp_path):
    model = randomized(TINY_VIT)
    model.save(tmp_path / "a.keras")
    kv.checkpoints.save(model, tmp_path / "a.npz", "npz")
    transformers.SiglipVisionModel(written("siglip")[1].config.vision_config).save_pretrained(tmp_path / "a")
    for name in ("a.keras", "a.npz", "a"):
        with pytest.raises(kv.checkpoints.CheckpointError, match=f"{name} has no text tower"):
            kv.zero_shot(tmp_path / name, ["cat", "dog"])


@one_backend
def test_a_variant_stands_for_its_release_with_a_text_tower():
    assert [*map(_release_of, ("ViTB16", "CLIPB32"))] == [DEFAULT_SOURCE, "openai/clip-vit-base-patch32"]


@one_backend
def test_a_folder_whose_files_do_not_fit_is_refused(siglip, written, monkeypatch):
    def refused(message, error=kv.checkpoints.CheckpointError):
        with pytest.raises(error, match=message):
            kv.zero_shot(siglip, ["cat", "dog"])

    file = siglip / "tokenizer.json"
    larger = json.loads(file.read_text("utf-8"))
    larger["model"]["vocab"] += [[f"x{i}", -99.0] for i in range(99)] + [["▁dog", 0.0]]
    file.write_text(json.dumps(larger))
    refused("its tokenizer gives the id")
    shutil.copy(written("clip")[0] / file.name, file)
    refused("lacks the token </s>")
    file.write_text("{")
    refused("tokenizer.json: it is not a tokenizer")
    file.unlink()
    (siglip / "spiece.model").write_text("{")
    refused("spiece.model: it is not a tokenizer")
    (siglip / "spiece.model").unlink()
    refused("it has no tokenizer.json")
    config = json.loads((siglip / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 1
    (siglip / "config.json").write_text(json.dumps(config))
    refused("unexpected: text_model.encoder.layers.1")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    refused(r"\.\[zero-shot\]", ImportError)


@pytest.fixture
def command(siglip, tmp_path, monkeypatch, capsys):
    """Runs a command beside `photos/` with a tiny default model; returns its JSON or its error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / DEFAULT_SOURCE).parent.mkdir()
    siglip.rename(DEFAULT_SOURCE)
    for index, image in enumerate(IMAGES.astype("uint8")):
        (folder := tmp_path / "photos" / ("a_cat", "dog")[index // 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")

    def command(line, *more):
        capsys.readouterr()
        status = execute(build_parser().parse_args([*line.split(), *more, "--json", "--quiet"]))
        out, errors = capsys.readouterr()
        return errors if status else json.loads(out)

    return command


@one_backend
def test_the_commands_classify_score_save_and_train(command, tmp_path):
    model = kv.zero_shot(DEFAULT_SOURCE, ["a_cat", "dog"], ["{}", "a {}"])
    expected, flags = run(model, IMAGES), ["--template", "{}", "--template", "a {}"]
    results = command("classify photos --classes", "x=a cat, dog", *flags)
    scores = [{each["name"]: each["score"] for each in result["top"]} for result in results]
    np.testing.assert_allclose([[row["x"], row["dog"]] for row in scores], expected, atol=1e-5)
    report = kv.evaluation.report(model, kv.data.from_folder("photos")).to_dict()
    assert command("evaluate photos --zero_shot --weights siglip", *flags).items() >= report.items()

    (tmp_path / "names.txt").write_text("\ufeffa_cat\r\n\r\ndog\r\n", "utf-8")
    command(f"convert {DEFAULT_SOURCE} pets.keras --classes names.txt", *flags)
    command("finetune photos --classes dog,a_cat --epochs 0 --validation 0 --run_dir run", *flags)
    for path in ("pets.keras", "run"):
        np.testing.assert_allclose(run(kv.load_pretrained(path), IMAGES), expected, atol=1e-5)


@one_backend
def test_the_commands_errors_name_flags(command):
    assert "add --classes, or drop it" in command("classify photos --template {}")
    assert "--classes 0=cat,1=dog" in (error := command("classify photos --classes 0,1"))
    assert f"--template={shell_word('the number {}.')}" in error
    assert "ViTS16 has no text tower" in command("classify photos --classes a,b --model ViT-S/16")
    assert "--weights does not go" in command("classify photos --classes a,b --model photos --weights siglip")
    with pytest.raises(SystemExit):
        command("classify photos --classes cat,dog,cat")


@one_backend
@pytest.mark.real_weights
def test_the_released_siglip_equals_transformers(shared_data, record_property):
    names = ["tench", "Great WHITE shark!", "T-shirt/top", "<b> {0} & 50%", "crème brûlée", "猫 🐈", "ﬁsh²"]
    photos = sorted((shared_data / "imagenet").iterdir())[:2]
    model = kv.zero_shot(DEFAULT_SOURCE, names, classifier_activation=None)
    source = {"pretrained_model_name_or_path": DEFAULT_SOURCE}
    source["revision"] = kv.metadata_of(model).provenance.revision
    tokenize = transformers.SiglipTokenizer.from_pretrained(**source)
    ids = tokenize([f"a photo of a {name}." for name in names], padding="max_length", return_tensors="pt")
    images = kv.prepare(model, photos)
    theirs = transformers.SiglipModel.from_pretrained(**source)
    expected, ours = their_output(theirs, ids.input_ids, model, images).logits_per_image, run(model, images)
    record_property("largest_difference", float(np.abs(ours - expected.numpy()).max()))
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)
    assert ours[0].argmax() == 0
