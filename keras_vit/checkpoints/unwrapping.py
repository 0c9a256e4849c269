"""Finds the model among all that a training script saved, and gives its head the library's own name."""

from __future__ import annotations

import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterable, Sequence

from keras_vit._utils.options import advice, option
from keras_vit.checkpoints import limits
from keras_vit.checkpoints.containers.tensor import Tensors, computed, under, without, zeros
from keras_vit.checkpoints.errors import brief, read_with, some
from keras_vit.checkpoints.formats.content import Content, Naming

# PyTorch's compiler, sharding and activation checkpointing may wrap any submodule.
_INNER_WRAPPER = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
_TRAINING_STATE = re.compile(
    r"(^|[._])(optimi[sz]ers?|optim|opt|criterion|loss|teacher|(dino|ibot)_head|mask_token|total_(ops|params))"
    r"($|[._])"
)
# Inside a model only these may be left out: any other unknown tensor could change the features.
_HEAD = re.compile(r"(\w+_)?(heads?|classifier|fc|linear|decoder|regressor)(?!_norm\.)[\d_.]")
_PRE_LOGITS = re.compile(r"(\w+\.)?pooler\.|pre_logits\.")
# Where scripts keep the model that they train, in order of preference.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")


def _common(names: Sequence[str]) -> str:
    """The whole components that all names start with."""
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(
        f"{column[0]}." for column in itertools.takewhile(lambda each: len(set(each)) == 1, columns)
    )


def _models(tensors: Tensors, namings: Iterable[Naming]) -> dict[str, Naming]:
    """Every model in the file, by the prefix of its names."""
    found = {
        name.removesuffix(naming.signature): naming
        for naming in namings
        for name in tensors
        if f".{name}".endswith(f".{naming.signature}")
    }
    limits.at_most("models", len(found), limits.MODELS)
    # A hybrid's stem is no model of its own, and nor is the backbone within a classifier.
    parts = tuple(f"{prefix}{naming.signature.partition('.')[0]}." for prefix, naming in found.items())
    return {prefix: naming for prefix, naming in found.items() if not prefix.startswith(parts)}


def _averaging(prefix: str, tensors: Tensors) -> float:
    """How strongly a prefix says that it is an average: `ema.ema_model` beats `ema.online_model`."""
    if "ema_state_dict.steps" in tensors:  # mmengine swaps the two before it saves.
        return prefix.startswith("state_dict.")
    count = len(_AVERAGED.findall(prefix)) + (f"{prefix.removesuffix('module.')}n_averaged" in tensors)
    # DINO's teacher is its student's average, unless it is distilled, and then the file has a `model_ema`.
    dino_head = f"{prefix.removesuffix('backbone.')}dino_head."
    return count or 0.5 * (
        ".teacher." in f".{prefix}" and any(name.startswith(dino_head) for name in tensors)
    )


def _choose(prefixes: list[str], tensors: Tensors) -> str:
    """The averaged weights, as timm takes them, or else the model that was being trained."""
    averaging = {prefix: _averaging(prefix, tensors) for prefix in prefixes}
    best = [prefix for prefix in prefixes if averaging[prefix] == max(averaging.values())]
    while len(best) > 1:
        usual = (f"{_common(best)}{key}." for key in _USUAL_KEYS)
        start = next((key for key in usual if any(prefix.startswith(key) for prefix in best)), None)
        if start is None:
            raise ValueError(
                f"it holds {len(prefixes)} models, under {_keys(prefixes)}. Choose one, as in "
                f"{read_with('key', best[0].rstrip('.')[:200])}."
            )
        best = [prefix for prefix in best if prefix.startswith(start)]
    return best[0]


def _keys(prefixes: Iterable[str]) -> str:
    return some([brief(prefix.rstrip(".")) for prefix in prefixes], 6) or "none"


def _split(tensors: Tensors, prefix: str, others: list[str]) -> tuple[Tensors, Tensors]:
    """The model's tensors, and the layers around it that belong to no other model."""
    branches = []
    for other in others:
        common = _common([prefix, other])
        branches.append(common + "".join(other.removeprefix(common).partition(".")[:2]))
    foreign, within = tuple(branches), tuple(each for each in branches if not prefix.startswith(each))
    ours = {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith(within if name.startswith(prefix) else foreign)
        and not _TRAINING_STATE.search(name.removeprefix(_common([prefix, name])))
    }
    around = {
        name: tensor for name, tensor in ours.items() if _is_weight(name) and not name.startswith(prefix)
    }
    # A wrapper may keep a head and its average side by side.
    averaged = bool(_AVERAGED.search(prefix))
    alike = {name: tensor for name, tensor in around.items() if bool(_AVERAGED.search(name)) == averaged}
    return under(prefix, ours), alike or around


def _is_weight(name: str) -> bool:
    return name.endswith((".weight", ".bias", ".running_mean", ".running_var"))


def _layers(tensors: Tensors) -> dict[str, Tensors]:
    layers: dict[str, Tensors] = {}
    for name, tensor in tensors.items():
        layer, _, leaf = name.rpartition(".")
        layers.setdefault(layer or leaf, {})[leaf] = tensor
    return layers


def _matrix(layer: Tensors) -> tuple[int, ...]:
    """The outputs and inputs of a linear layer or a 1x1 convolution; empty for anything else."""
    shape = layer["weight"].shape if "weight" in layer and layer.keys() <= {"weight", "bias"} else ()
    return shape[:2] if len(shape) >= 2 and shape[2:] in ((), (1, 1)) else ()


def _as_classifier(layer: Tensors, name: str, convolutional: bool) -> Tensors:
    classes, width = _matrix(layer)
    shape, weight = (classes, width, *(1, 1) * convolutional), layer["weight"]
    return {
        f"{name}.weight": computed(shape, weight.read, weight.dtype),
        f"{name}.bias": layer.get("bias") or zeros((classes,)),
    }


def _refusal(layers: Iterable[str]) -> ValueError:
    return ValueError(
        f"its head ({some(list(layers), 6)}) is not one linear layer on the model's features, and a file of "
        "weights does not say how such layers are joined. "
        + advice(
            "Pass include_top=False for the backbone, or classes= for a new head.",
            "keras-vit embed reads its features, and keras-vit finetune gives it a new head.",
        )
    )


def _head(own: Tensors, around: Tensors, naming: Naming, width: int) -> tuple[Tensors, int | None]:
    """The head under the library's names, and its classes unless it is just as the library saves it."""
    layers = _layers(own)
    # A lone vector of another size, such as a loss's class weights, is no layer.
    outer = {
        name: layer
        for name, layer in _layers(around).items()
        if len(layer) > 1 or any(len(each.shape) > 1 or each.size == width for each in layer.values())
    }
    if (layers and outer) or ((layers or outer) and not naming.head):
        raise _refusal([*layers, *outer])
    if layers and layers.keys() <= set(naming.head):
        return own, None
    layers = layers or outer
    if not layers:
        return {}, 0

    # Behind dropout a layer gains a number. A distilled model has two such heads.
    unnumbered = {name: re.sub(r"\.\d+$", "", name) for name in layers}
    names = unnumbered if len(layers) > 1 else dict.fromkeys(layers, naming.head[0])
    distinct = len(set(names.values()) & set(naming.head)) == len(layers)
    if not distinct or any(_matrix(layer)[1:] != (width,) for layer in layers.values()):
        raise _refusal(layers)
    warnings.warn(
        f"Taking {some(list(layers))} as the classifier, on the model's pooled features. Layers without "
        "weights leave no trace in the file; only dropout is assumed.",
        stacklevel=2,
    )
    head: Tensors = {}
    for name, layer in layers.items():
        head |= _as_classifier(layer, names[name], naming.convolutional)
    return head, head.get(f"{naming.head[0]}.weight", next(iter(head.values()))).shape[0]


def unwrap(content: Content, namings: Iterable[Naming]) -> tuple[Content, Naming | None]:
    """`content` with one model's tensors as its library names them, and the naming that was recognised."""
    tensors = {_INNER_WRAPPER.sub("", name): tensor for name, tensor in content.tensors.items()}
    models, key = _models(tensors, namings), content.request.key
    if key is not None:
        if not any(f".{key}." in f".{prefix}" for prefix in models):
            raise ValueError(
                f"it has no model under {option('key', key)}. Its models' keys are: {_keys(models)}."
            )
        tensors = {name: tensor for name, tensor in tensors.items() if f".{key}." in f".{name}"}
        models = {prefix: naming for prefix, naming in models.items() if f".{key}." in f".{prefix}"}
    if not models:
        return content, None
    prefix = _choose(list(models), tensors)
    naming = models.pop(prefix)
    inner, around = _split(tensors, prefix, list(models))
    inner = without(naming.unused, inner)

    own = {
        name: tensor
        for name, tensor in inner.items()
        if (_HEAD.match(name) or (_is_weight(name) and not name.startswith(naming.body)))
        and not name.startswith(naming.kept)
    }
    body = {name: tensor for name, tensor in inner.items() if name not in own}
    if not content.request.head:
        body = {name: tensor for name, tensor in body.items() if not _PRE_LOGITS.match(name)}
        return dataclasses.replace(content, tensors=body, classes=0, left_out=own), naming
    if naming.features not in body or not body[naming.features].shape:
        return dataclasses.replace(content, tensors=inner), naming  # The format names what is amiss.
    head, classes = _head(own, around, naming, body[naming.features].shape[0])
    classes = content.classes if classes is None else classes
    return dataclasses.replace(content, tensors=body | head, classes=classes), naming
