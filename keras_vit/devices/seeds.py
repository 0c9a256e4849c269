"""Random numbers that differ between replicas and are the same after a resume."""

from __future__ import annotations

import keras
import numpy as np

from keras_vit._utils.tensors import to_numpy
from keras_vit.devices import collectives
from keras_vit.devices.cluster import Cluster

# torch seeds with the sum of a state's two numbers, so replicas must be far apart, not adjacent.
_REPLICA_DISTANCE = 1_000_003


def seed_states(model: keras.Model) -> list[keras.Variable]:
    return [variable for variable in model.variables if variable.name == "seed_generator_state"]


def spread_over_replicas(model: keras.Model, cluster: Cluster) -> None:
    """Give each replica its own dropout masks, derived from the first replica's state, the one saved.

    Left alone, TensorFlow's and torch's replicas all drop the same units and the same rows of their shares.
    JAX and the split layouts draw one mask for the whole batch.
    """
    if cluster.replicas == 1 or cluster.backend == "jax" or cluster.layout != "data":
        return
    for state in seed_states(model):
        first = collectives.gather(to_numpy(state))[0]
        if cluster.backend == "torch":
            state.assign(_shifted(first, cluster.process))
        else:
            for replica, copy in enumerate(model.distribute_strategy.experimental_local_results(state.value)):
                copy.assign(_shifted(first, replica))


def _shifted(state: np.ndarray, replica: int) -> np.ndarray:
    return np.array([(int(state[0]) + replica * _REPLICA_DISTANCE) % 2**31, state[1]], state.dtype)


def seed_batch(seed: int, batch: int, cluster: Cluster) -> None:
    """On torch, a `Dropout` without a seed draws from the global generator, which no checkpoint holds."""
    if cluster.backend == "torch":
        import torch

        replica = cluster.process if cluster.layout == "data" else 0
        value = int(np.random.SeedSequence([seed, batch, replica]).generate_state(1)[0])
        # torch.manual_seed takes milliseconds: it records a traceback for each kind of device not in use.
        torch.default_generator.manual_seed(value)
        if cluster.platform != "cpu":
            torch.get_device_module().manual_seed(value)
