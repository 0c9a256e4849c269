import sys
import types

import numpy as np
import pytest

from keras_vit.labels import imagenet_wnids
from keras_vit.text import tokenizer
from keras_vit.text.prompts import make_prompts

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["golden_retriever", " tabby\tcat "], ["golden retriever", "tabby cat"]),
        (["001.Black_footed_Albatross", "200.Wren"], ["Black footed Albatross", "Wren"]),
        (["0_cat", "1-dog", "10. fox"], ["cat", "dog", "fox"]),
        (["10_cent", "2_euro"], ["10 cent", "2 euro"]),
        (["0_percent", "5_percent"], ["0 percent", "5 percent"]),
        (["0.5", "1.5", "0_cat"], ["0.5", "1.5", "0 cat"]),
        (["n02085620-Chihuahua", "n99999999_tree_frog"], ["Chihuahua", "tree frog"]),
        (["n01440764", "n03126707", "n02012849"], ["tench", "crane, lifting machine", "crane, wading bird"]),
        (["{0} and {}", "a {b"], ["{0} and {}", "a {b"]),
        (np.array(["747", "glider"]), ["747", "glider"]),
        ({0: "cat", "n99999999": "tree_frog"}, ["cat", "tree frog"]),
    ],
)
def test_names_stay_and_their_words_go_into_the_template(names, words):
    assert make_prompts(names, None) == {
        str(name): [f"a photo of a {text}."] for name, text in zip(names, words, strict=True)
    }


def test_imagenet_ids_get_a_thousand_different_prompts():
    assert len({prompt.lower() for (prompt,) in make_prompts(imagenet_wnids(), None).values()}) == 1000


def test_numbers_are_taken_with_a_template_and_its_other_braces_are_text():
    assert make_prompts(range(2), ["{x} {}", "{} or {}"]) == {
        "0": ["{x} 0", "0 or 0"],
        "1": ["{x} 1", "1 or 1"],
    }


@pytest.mark.parametrize(
    ("names", "templates", "message"),
    [
        ("cat,dog", None, "must be a list"),
        ({"cat", "dog"}, None, "must be a list"),
        ([], None, "must be a list"),
        (10, None, "must be a list"),
        (["cat", None], None, "Class 1 is None"),
        (["cat", " "], None, "Class 1, ' ', has no words"),
        (["_?", "cat"], None, "Class 0, '_\\?', has no words"),
        (["cat", "dog", "cat"], None, "'cat' is listed 2 times"),
        (["0", "1"], None, "only numbered"),
        (["cat", "n99999999"], None, "'n99999999' is a WordNet id"),
        (["cat"], "a photo", "template 'a photo' must be text with {}"),
        (["cat"], ["{}", "a {name}"], "template 'a {name}'"),
        (["cat"], [], r"template \[\]"),
        (["cat"], [None], "template None"),
    ],
)
def test_refusals(names, templates, message):
    with pytest.raises(ValueError, match=message):
        make_prompts(names, templates)


@pytest.mark.one_backend
def test_tokenizers_1_is_not_taken_for_a_damaged_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", types.SimpleNamespace(__version__="1.0.1"))
    with pytest.raises(ImportError, match=r"tokenizers below 1.*zero-shot"):
        tokenizer.tokenizers_library()
