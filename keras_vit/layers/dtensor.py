"""Keeping torch's sharded tensors split only where an operation allows it. JAX needs no such help."""

from __future__ import annotations

from typing import Any


def split_only_along(sizes: dict[int, int], first: Any, *others: Any) -> list[Any]:
    """The tensors, split alike and made whole along other axes; their gradients come back as they were split.

    An axis of `sizes` stays split if the processes divide its size. Plain tensors pass through.
    """
    if not hasattr(first, "placements"):
        return [first, *others]
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = first.device_mesh
    placements = [
        old if type(old) is Shard and old.dim in sizes and not sizes[old.dim] % parts else Replicate()
        for old, parts in zip(first.placements, mesh.shape, strict=True)
    ]
    # A learned query that no layout splits arrives as a plain tensor.
    spread = (x if isinstance(x, DTensor) else DTensor.from_local(x, mesh) for x in (first, *others))
    return [tensor.redistribute(placements=placements) for tensor in spread]
