"""`Content`: a checkpoint's tensors and settings, which formats read and write without opening files."""

from __future__ import annotations

from dataclasses import dataclass, field

from keras_vit.checkpoints.containers.tensor import Tensors
from keras_vit.checkpoints.formats.json_fields import Settings

CONFIG, PREPROCESSOR, WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"

# In order of preference. An index lists the shards of one checkpoint.
WEIGHT_FILES = (WEIGHTS, f"{WEIGHTS}.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the caller wants of a file, or knows about it; see `read`.

    Attributes:
        stored_size: Keep the positions as they are stored, since the caller will resize them.
        own_pixels: The caller prepares the images, so an image processor need not be followed exactly.
        as_stated: Take no option from the tensors, as timm takes none when it opens a folder.
    """

    head: bool = True
    key: str | None = None
    heads: int | None = None
    pooling: str | None = None
    stored_size: bool = False
    own_pixels: bool = False
    as_stated: bool = False


@dataclass(frozen=True)
class Content:
    """Tensors, `config.json`, `preprocessor_config.json`, and our own note.

    Attributes:
        arguments: Those of the training script that saved the tensors.
        classes: The size of a head that was replaced or left out, and so is not the config's.
        left_out: The tensors of a head that the caller did not want.
    """

    tensors: Tensors
    config: Settings | None = None
    preprocessor: Settings | None = None
    note: Settings | None = None
    arguments: Settings = field(default_factory=lambda: Settings("its training arguments"))
    classes: int | None = None
    left_out: Tensors = field(default_factory=dict)
    request: Request = field(default_factory=Request)


@dataclass(frozen=True)
class Naming:
    """How to find one kind of PyTorch model, and its head, among other tensors.

    Attributes:
        signature: A tensor that every such model has.
        features: A tensor whose first axis has the width of the head's input.
        head: The layers of the library's own head, the classifier first. Without any, no head is read.
        body: What the backbone's names start with, if they share a prefix.
        convolutional: The classifier is a 1x1 convolution.
        kept: Prefixes of layers that look like a head but belong to the model's embedding.
        unused: Prefixes of what no image passes through, such as a text tower.
    """

    signature: str
    features: str
    head: tuple[str, ...]
    body: str = ""
    convolutional: bool = False
    kept: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
