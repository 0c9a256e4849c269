"""The public names, which the reference documents."""

import inspect

import keras_vit as kv


def public_objects(module=kv):
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            yield f"{module.__name__}.{name}", value
        elif hasattr(value, "__all__"):
            yield from public_objects(value)
        elif value is kv.inspection.plots:
            for each in ("overlay", "distances", "positions", "filters", "save"):
                yield f"{value.__name__}.{each}", getattr(value, each)
