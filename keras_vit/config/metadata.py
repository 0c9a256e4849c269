"""What a model carries through `save` and `load_model` besides its weights."""

from __future__ import annotations

import json
import urllib.parse
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from keras_vit._utils.checks import (
    Whole,
    check_fields,
    one_of,
)
from keras_vit.config.preprocessing import Preprocessing
from keras_vit.config.variants import CONFIGS, Config
from keras_vit.storage.migrations import stamped, upgrade


def without_secrets(address: str) -> str:
    """A URL without its user, password and query, which may hold a token. A hub id stays as it is."""
    parts = urllib.parse.urlsplit(address)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


@dataclass(frozen=True)
class Provenance:
    """Where the weights first came from. All empty for a randomly initialised model.

    A `source` that is a local path is known in memory only; files get `public_source`.
    """

    source: str = ""
    revision: str | None = None
    sha256: str | None = None
    license: str | None = None
    tag: str | None = None

    @property
    def public_source(self) -> str:
        """The hub id or the address; empty for a local path. Only a hub's repository has a revision."""
        is_remote = self.revision or self.tag or self.source.startswith(("http://", "https://"))
        return without_secrets(self.source) if is_remote else ""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a graph was built around a config; the first four are the constructors' arguments.

    Attributes:
        dynamic_size: The input is `(None, None, channels)` and positions are resized at call time.
        feature_blocks: Names of the blocks whose patch grids are the outputs.
        stem_name: Name of the user's own feature extractor in a hybrid.
        token_merging: Tokens that each block removes; empty for none.
        proportional_attention: Merged tokens draw attention in proportion to their size.
    """

    include_top: bool = True
    pooling: Annotated[str | None, one_of(None, "token", "avg", "max", "tokens")] = None
    classifier_activation: Annotated[str | None, one_of("auto", "softmax", "sigmoid", None)] = "auto"
    include_preprocessing: bool = True
    dynamic_size: bool = False
    feature_blocks: tuple[str, ...] = ()
    lora_rank: Whole = 0
    lora_alpha: float | None = None
    stem_name: str | None = None
    token_merging: tuple[Whole, ...] = ()
    proportional_attention: bool = True

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def gives_every_patch(self) -> bool:
        return not self.include_top and self.pooling in (None, "tokens")

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 1.0


@dataclass(frozen=True)
class Metadata:
    """A model's config, preprocessing, class names and provenance; see `keras_vit.metadata_of`."""

    config: Config
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    class_names: tuple[str, ...] | None = None
    provenance: Provenance = field(default_factory=Provenance)
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        object.__setattr__(self, "preprocessing", self.preprocessing.for_channels(self.config.channels))
        if self.class_names is not None:
            object.__setattr__(self, "class_names", tuple(self.class_names))
            if len(self.class_names) != self.config.classes:
                raise ValueError(
                    f"There are {len(self.class_names)} class names for a head of {self.config.classes} "
                    "classes; give one name per class."
                )

    @property
    def activation(self) -> str | None:
        """What follows the head: `"softmax"`, `"sigmoid"`, or `None` for logits and for no head."""
        if not self.config.classes or self.config.regression:
            return None
        if self.options.classifier_activation == "auto":
            return "sigmoid" if self.config.multi_label else "softmax"
        return self.options.classifier_activation

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values, with a format version."""
        values = stamped("model", {"family": self.config.family, **asdict(self)})
        values["provenance"]["source"] = self.provenance.public_source
        return json.loads(json.dumps(values))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Metadata:
        values = upgrade("model", values, "This model")
        return cls(
            config=_config(values["family"], **values["config"]),
            preprocessing=Preprocessing(**values["preprocessing"]),
            class_names=values["class_names"],
            provenance=Provenance(**values["provenance"]),
            options=Options(**values["options"]),
        )


def _config(family: str, **values: Any) -> Config:
    inner = {"stem": "resnet", "joined": "vit"}
    values |= {name: _config(inner[name], **values[name]) for name in inner if values.get(name)}
    return CONFIGS[family](**values)
