"""One update of all variables in a few of torch's fused kernels, for `optimizers`.

Whether an update is due, and whether scaled gradients overflowed, stay on the device as flags that the
kernels read, so the host never waits. Sharded tensors are updated shard by shard.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from keras import ops


def can_update(variables: Sequence[Any]) -> bool:
    """The kernels honour their flags on CPUs and CUDA only, and know nothing of Keras's extras."""
    return all(
        v.dtype == "float32"
        and v.constraint is None
        and not v.overwrite_with_gradient
        and v.value.is_contiguous()
        and v.value.device.type in ("cpu", "cuda")
        for v in variables
    )


@torch.compiler.disable  # It is fused already, and tracing every variable would take minutes.
@torch.no_grad()
def update(
    optimizer: Any, batches: Any, grads: list[Any], variables: Sequence[Any], loss_scale: Any = None
) -> Any:
    """Take one batch's gradients and advance the counter `batches`.

    With a `loss_scale`, gradients that are not finite change nothing; the result says whether they were.
    """
    indices = [optimizer._index(v) for v in variables]
    values = [v.value for v in variables]
    grads = [_laid_out_like(value, grad) for value, grad in zip(values, grads, strict=True)]
    weights = list(map(_local, values))

    def shards(slots: Sequence[Any]) -> list[Any]:
        return [_local(slots[index].value) for index in indices]

    finite = due = torch.ones((), dtype=torch.bool, device=weights[0].device)
    if loss_scale is not None:
        grads = torch._foreach_div(grads, loss_scale.value)
        finite = due = _global_norm(grads, values).isfinite()
    if optimizer.accumulate > 1:
        sums = shards(optimizer._sums)
        # A descent at a rate of -1 is the one addition that a flag can skip.
        _descend(sums, grads, [], 0.0, -1.0, maximize=False, found_inf=(~finite).float())
        grads, due = sums, finite & optimizer._update_is_due()
    factor = 1 / optimizer.accumulate
    if limit := optimizer.clip_norm:
        factor = factor * limit / (_global_norm(grads, values) * factor).clamp(min=limit)
    if optimizer.accumulate > 1:
        # The kernels divide the sums in place when they run, which spares a copy.
        divisor = 1 / ops.convert_to_tensor(factor)
    else:
        grads, divisor = torch._foreach_mul(grads, factor) if limit else grads, None

    skip, rate = (~due).float(), ops.cast(optimizer.learning_rate, "float32")
    count = ops.cast(optimizer.iterations, "float32") + 1
    moments = [shards(slots) for slots in optimizer._moments]
    flags = dict(maximize=False, grad_scale=divisor, found_inf=skip)
    groups = collections.defaultdict(list)
    for position, index in enumerate(indices):
        groups[optimizer._scales[index], optimizer._decays[index]].append(position)
    for (scale, decay), members in groups.items():
        own, given, *kept = ([tensors[i] for i in members] for tensors in (weights, grads, *moments))
        if hasattr(optimizer, "beta_2"):
            adam = dict(beta1=optimizer.beta_1, beta2=optimizer.beta_2, eps=optimizer.epsilon, amsgrad=False)
            steps = [count] * len(own)
            torch._fused_adamw_(
                own, given, *kept, [], steps, lr=rate * scale, weight_decay=decay, **adam, **flags
            )
        else:
            if decay:  # The kernel's own decay would pass through the momentum.
                torch._foreach_sub_(own, torch._foreach_mul(own, (1 - skip) * rate * scale * decay))
            _descend(own, given, kept[0], optimizer.momentum, rate * scale, **flags)

    if optimizer.polyak:
        averages = shards(optimizer._averages)
        moves = torch._foreach_sub(weights, averages)
        torch._foreach_mul_(moves, (1 - skip) * optimizer._average_weight())
        torch._foreach_add_(averages, moves)
    if optimizer.accumulate > 1:
        torch._foreach_mul_(sums, skip)
    batches.value.add_(finite)
    return finite


def _descend(
    weights: list[Any], grads: list[Any], traces: list[Any], momentum: float, rate: Any, **flags: Any
) -> None:
    plain: dict[str, Any] = dict(weight_decay=0.0, dampening=0.0, nesterov=False, is_first_step=False)
    torch._fused_sgd_(
        weights, grads, traces if momentum else [], momentum=momentum, lr=rate, **plain, **flags
    )


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _laid_out_like(value: Any, grad: Any) -> Any:
    """This process's part of a gradient, summed over the processes and cut as its variable is."""
    grad = grad if isinstance(grad, torch.Tensor) else ops.convert_to_tensor(grad)
    if hasattr(value, "placements"):
        if not hasattr(grad, "placements"):
            grad = torch.distributed.tensor.DTensor.from_local(grad, value.device_mesh)
        grad = grad.redistribute(placements=value.placements).to_local()
    elif hasattr(grad, "placements"):
        grad = grad.full_tensor()
    return (grad.to_dense() if grad.is_sparse else grad).to(value.device, torch.float32).contiguous()


def _global_norm(shards: list[Any], values: list[Any]) -> Any:
    """The norm of the whole tensors, laid out as `values`, of which these are this process's parts."""
    groups: dict[tuple[Any, Any], list[Any]] = collections.defaultdict(list)
    for norm, value in zip(torch._foreach_norm(shards), values, strict=True):
        groups[getattr(value, "device_mesh", None), getattr(value, "placements", ())].append(norm)
    total: Any = 0.0
    for (mesh, placements), norms in groups.items():
        square = torch.stack(norms).square().sum()
        for axis, placement in enumerate(placements):
            if placement.is_shard():
                torch.distributed.all_reduce(square, group=mesh.get_group(axis))
        total = total + square
    return total.sqrt()
