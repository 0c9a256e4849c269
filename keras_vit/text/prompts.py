"""From class names and templates to the sentences that a text tower reads."""

from __future__ import annotations

import collections
import re
import string
from collections.abc import Mapping, Sequence

from keras_vit._utils.options import advice, option
from keras_vit.checkpoints.errors import brief
from keras_vit.labels import imagenet_names, imagenet_wnids

ClassNames = Sequence[str] | Mapping[str, str]
Templates = str | Sequence[str] | None

DEFAULT_TEMPLATE = "a photo of a {}."

_WORDNET_ID = re.compile(r"n\d{8}")
_INDEXED = re.compile(r"(\d+)[._-] ?(\D.*)")


def _in_words() -> str:
    example = advice("{'0': 'cat', '1': 'dog'}", "--classes 0=cat,1=dog")
    return f"Rename the classes, or give each its words, as in {example}."


def make_prompts(class_names: ClassNames, templates: Templates) -> dict[str, list[str]]:
    """Each class's name, and its words in each template."""
    words = _words_of(class_names)
    if templates is None and len(words) > 1 and all(each.isdecimal() for each in words.values()):
        raise ValueError(
            f"The classes are only numbered, from {brief(next(iter(words)))}, which says nothing of their "
            f"images. {_in_words()} If the images show numbers, pass "
            f"{option('templates', 'the number {}.')}."
        )
    checked = _checked(DEFAULT_TEMPLATE if templates is None else templates)
    return {name: [template.replace("{}", text) for template in checked] for name, text in words.items()}


def _checked(templates: str | Sequence[str]) -> list[str]:
    found = list(templates) if isinstance(templates, list | tuple) and templates else [templates]
    for template in found:
        if not isinstance(template, str) or "{}" not in template:
            raise ValueError(
                f"The template {brief(template)} must be text with {{}} where the class's name goes, "
                f"such as {DEFAULT_TEMPLATE!r}."
            )
    return [str(template) for template in found]


def _words_of(class_names: ClassNames) -> dict[str, str]:
    unordered = isinstance(class_names, str | bytes | set | frozenset)
    if unordered or not hasattr(class_names, "__len__") or not len(class_names):
        raise ValueError(
            f"The class names must be a list in order, such as ['cat', 'dog'], not {brief(class_names)}."
        )
    given = list(class_names.values() if isinstance(class_names, Mapping) else class_names)
    names = [str(name) for name in class_names]
    for index, (name, text) in enumerate(zip(names, given, strict=True)):
        if not (isinstance(text, str) or str(text).isdecimal()):
            raise ValueError(f"Class {index} is {brief(text)}; give its name as text, such as 'cat'.")
        if not name.strip() or not str(text).strip(string.whitespace + string.punctuation):
            raise ValueError(f"Class {index}, {brief(text)}, has no words; name it, or leave it out.")
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"The class {brief(name)} is listed {count} times; list each class once.")
    texts = [" ".join(text.replace("_", " ").split()) for text in _without_ids(list(map(str, given)))]
    return dict(zip(names, texts, strict=True))


def _without_ids(names: list[str]) -> list[str]:
    """Folders' names without the index or WordNet id in front, and ImageNet's bare ids in words."""
    indexed = [found for name in names if (found := _INDEXED.fullmatch(name))]
    # "001.Albatross" and "0_cat" are numbered for their order; "10_cent" and "2_euro" are not.
    if len(indexed) == len({found[2] for found in indexed}) == len(names) and min(names).startswith("0"):
        names = [found[2] for found in indexed]
    names = [re.sub(r"^n\d{8}[._ -]+(?=.)", "", name) for name in names]

    lemmas = [name.split(",")[0] for name in imagenet_names()]
    counts = collections.Counter(map(str.lower, lemmas))
    known = {
        wnid: lemma if counts[lemma.lower()] == 1 else name
        for wnid, lemma, name in zip(imagenet_wnids(), lemmas, imagenet_names(), strict=True)
    }
    for name in names:
        if _WORDNET_ID.fullmatch(name) and name not in known:
            raise ValueError(f"The class {name!r} is a WordNet id from outside ImageNet-1k. {_in_words()}")
    return [known.get(name, name) for name in names]
