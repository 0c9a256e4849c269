"""Seeds for dropout that never make the host wait for the device."""

from __future__ import annotations

import random
from typing import Any

import keras


class Seeds(keras.random.SeedGenerator):
    """Keras's generator, with the same state and the same draws.

    torch seeds each draw on the host, where Keras's would read its state back from the GPU every time. This
    one counts along on the host, and reads the state only after something else has assigned it.
    """

    _known: tuple[Any, ...] = (None, None, None)

    def next(self, ordered: bool = True) -> Any:
        state = self.state.value
        # A sharded or symbolic state, or a stateless scope's, is no plain parameter.
        if type(state).__name__ != "Parameter" or state.is_meta or not ordered:
            return super().next(ordered)
        tensor, version, seed = self._known
        first, count = seed if tensor is state and version == state._version else state.tolist()
        state.detach()[1:].add_(1)
        self._known = state, state._version, (first, count + 1)
        return first, count


def seeded_dropout(rate: float, **kwargs: Any) -> keras.layers.Dropout:
    """A `Dropout` layer with a seed: without one, torch draws from a generator that no checkpoint holds."""
    layer = keras.layers.Dropout(rate, seed=random.randrange(2**30), **kwargs)
    # The layer's class is stored in files, and it takes no other generator once it is made.
    layer.seed_generator.__class__ = Seeds
    return layer
