"""Checking that the gradients which ``dynamic_loss_scale`` divides came from a scaled loss.

Only the finished program shows what a value was computed from. So the check is an operation that
changes nothing, and looks around as it is lowered.
"""

from collections.abc import Callable, Sequence

from jax import Array

from gradtx.base import jax_internals


def if_in_gradients(scale: Array, grads: Sequence[Array]) -> Array:
    """Returns the scale. Compiling fails if the gradients are known not to depend on it."""
    return _checked(scale, *grads)[0] if jax_internals.is_traced(scale) else scale


def _lowered_into(target: jax_internals.Target) -> Callable[..., list[Array]]:
    scale, grads = target.origin(slice(1)), target.origin(slice(1, None))
    # Gradients that enter as arguments may have been scaled elsewhere.
    if scale.arguments and scale.arguments.isdisjoint(grads.arguments) and grads.has_backward_pass:
        raise ValueError(
            "dynamic_loss_scale divides the gradients by its scale, but the loss was never "
            "multiplied by it.\n  Differentiate gradtx.scale_loss(tx, state, loss), or take the "
            "step with TrainState.minimize or train_step."
        )
    return _first


def _first(*arrays: Array) -> list[Array]:
    return [arrays[0]]


_checked = jax_internals.new_operation(
    "gradtx_check_loss_scale",
    types=lambda *avals: avals[:1],
    eager=lambda: _first,
    compiled=_lowered_into,
    differentiated=lambda: _first,
    vectorized=lambda: _first,
    reads_origins=True,
)
