"""Sparse gradients, a training step and the tools for a state, on Flax NNX's modules.

Whatever a module changes as it runs, such as running means and random streams, advances as it does
under NNX's own transformations.
"""

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"gradtx.nnx needs Flax's NNX, which does not import: {error}.\n"
        "  Install or upgrade flax. If JAX is newer than Flax supports, install the JAX before it."
    ) from error

from gradtx.nnx.autodiff import grad, value_and_grad
from gradtx.nnx.optimizer import flush, migrate, reset, set_hyperparams, up_to_date
from gradtx.nnx.training import train_step

__all__ = [
    "flush",
    "grad",
    "migrate",
    "reset",
    "set_hyperparams",
    "train_step",
    "up_to_date",
    "value_and_grad",
]
