"""What an exported file says about its input and output."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from keras_vit._utils.checks import check_choice
from keras_vit.config import Preprocessing
from keras_vit.data import InputSpec
from keras_vit.models import ModelDescription
from keras_vit.storage.migrations import LaterFormat, stamped, upgrade

KEY, FILE, UNKNOWN = "keras_vit", "keras_vit.json", "unknown"


@dataclass(frozen=True)
class Description:
    """All that a program needs to use the file without Keras.

    Attributes:
        input: The images' size and channels, and how photos are resized and scaled.
        output: `"scores"`, such as probabilities, `"logits"`, `"features"`, `"maps"`, or a regression's
            `"values"`.
        multi_label: Whether several classes can hold at once; `None` if the model does not say.
        class_names: In the order of the outputs, if the model has any.
        quantize: `"int8"`, or `None` for floating point.
        bfloat16: OpenVINO may compute in bfloat16 what is not quantised.
        needs_vnni: The int8 weights use all 8 bits, with which x86 CPUs that lack VNNI overflow.
            Only earlier releases wrote such files.
        tuning: What tuning tried and chose, as `Export.tuning` has it.
        marks: Hashes of the head's weights, by which scoring finds the run that the model came from.
        unknown: There is a second output of that name, which is 0 for an image like the classifier's own.
    """

    input: InputSpec
    output: str
    multi_label: bool | None
    class_names: tuple[str, ...] | None
    quantize: str | None
    bfloat16: bool = False
    needs_vnni: bool = False
    tuning: dict[str, Any] | None = None
    marks: list[str] = field(default_factory=list)
    unknown: bool = False

    @classmethod
    def of(cls, model: ModelDescription, quantize: str | None = None) -> Description:
        output = "scores" if model.output in ("softmax", "sigmoid") else model.output
        # Whoever names the logits of a head of their own says that it chooses one class.
        multi_label = (
            bool(model.multi_label) if output == "logits" and model.class_names else model.multi_label
        )
        return cls(model.input, output, multi_label, model.class_names, quantize)

    def to_json(self) -> str:
        return json.dumps(stamped("export", asdict(self)))

    @classmethod
    def from_json(cls, text: str | bytes | None, path: object) -> Description:
        if text is None:
            raise ValueError(
                f"{path} does not say how to prepare its images; use a file written by keras-vit export."
            )
        try:
            values = upgrade("export", json.loads(text), path)
            spec, names = values.pop("input"), values.pop("class_names")
            check_choice("output", values["output"], ("scores", "logits", "features", "maps", "values"))
            spec = InputSpec(**spec | {"preprocessing": Preprocessing(**spec["preprocessing"])})
            return cls(spec, class_names=None if names is None else tuple(map(str, names)), **values)
        except LaterFormat:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"The description in {path} is damaged ({error}); export the model again."
            ) from None
