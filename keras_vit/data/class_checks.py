"""Whether a classifier's classes are those of the data, and a teacher's those of its student."""

from __future__ import annotations

import re

from keras_vit._utils.options import advice, option
from keras_vit.data.dataset import Dataset
from keras_vit.data.labels import match_columns, preview, sorted_names
from keras_vit.models import ModelDescription, describe
from keras_vit.models.graph.classes import same_classes


def check_classes(model: object, data: Dataset, role: str = "model") -> None:
    """Refuse data whose labels would mean something else to a model, or to the one described."""
    model = describe(model)
    if data.regression:
        check_values(model, data, role)
        return
    model.check_classifier(role)
    fix = f"Build the {role} " + advice(
        "with classes=train.class_names, or use keras_vit.with_head",
        "for these classes with keras-vit finetune",
    )
    if model.classes != len(data.class_names):
        raise ValueError(
            f"The {role} has {model.classes} classes and the data {len(data.class_names)}: "
            f"{preview(data.class_names)}. {fix}."
        )
    if (names := model.class_names) and not same_classes(data.class_names, names):
        index = next(i for i, name in enumerate(names) if name != data.class_names[i])
        order = advice(f"class_names=keras_vit.metadata_of({role}).class_names", "--class_names")
        raise ValueError(
            f"Class {index} is {names[index]!r} to the {role} but {data.class_names[index]!r} in the data. "
            f"{fix}; or read the data with {order}."
        )
    if role == "teacher":
        check_order(model, data, role)
    if data.multi_label and model.multi_label is False:
        raise ValueError(
            f"The data is multi-label, but the {role} gives one class per image. Build it with "
            + advice('classifier_activation="sigmoid".', "keras-vit finetune --multi_label.")
        )


def check_values(model: ModelDescription, data: Dataset, role: str = "model", ordered: bool = True) -> None:
    """Refuse a model that does not give the data's columns. A user's own may end in a plain `Dense`."""
    if role == "teacher":
        raise ValueError(f"A regression learns from no teacher; leave out {option('teacher')}.")
    names, own = data.class_names, model.class_names or tuple(map(str, range(model.classes)))
    gives_values = model.output == "values" or (model.output == "logits" and model.multi_label is None)
    if gives_values and (match_columns(names, own) == list(range(len(names))) or not ordered):
        return
    raise ValueError(
        f"The model {model.name!r} has no regression head for the values of {preview(names)}. Make one with "
        + advice(
            "keras_vit.with_head(model, train.class_names, regression=True).",
            "keras-vit finetune --regression.",
        )
    )


def check_order(model: ModelDescription, data: Dataset, role: str = "model") -> None:
    """Refuse to match folders by position if libraries would number them differently."""
    ours, numbers = data.class_names, tuple(map(str, range(model.classes)))
    has_names = model.class_names == ours or model.class_names not in (None, (), numbers)
    if has_names or len(ours) != model.classes or ours != sorted_names(ours):
        return
    if not getattr(data._parts()[0].store, "has_guessed_order", False):
        return
    naturally = sorted(
        ours, key=lambda x: [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", x.lower())]
    )
    orders = {"Keras and torchvision": tuple(sorted(ours)), "timm": tuple(naturally), "keras_vit": ours}
    if len(set(orders.values())) > 1:
        first = next(i for i, names in enumerate(zip(*orders.values(), strict=True)) if len(set(names)) > 1)
        readings = ", ".join(f"{names[first]!r} for {library}" for library, names in orders.items())
        raise ValueError(
            f"The {role} has no class names, and libraries sort these folders differently: class {first} is "
            f"{readings}. Read the data with {option('class_names')}, in the order that the {role} learned."
        )


def check_teacher(student: ModelDescription, teacher: ModelDescription, multi_label: bool) -> None:
    """Refuse a teacher whose outputs would mean something else to the student, whatever the data says."""
    student.check_classifier()
    teacher.check_classifier("teacher")
    ours, theirs = student.class_names, teacher.class_names
    if ours and theirs and not same_classes(ours, theirs):
        raise ValueError(
            f"The model's classes are {preview(ours)} and the teacher's {preview(theirs)}. "
            + advice(
                "Build the model with classes=keras_vit.metadata_of(teacher).class_names.",
                "Take another teacher.",
            )
        )
    if multi_label and teacher.multi_label is False:
        raise ValueError(
            "The model is multi-label, but the teacher gives one class per image, and its logits mean "
            "nothing to a sigmoid. Use a multi-label teacher, or give the model a softmax head."
        )
