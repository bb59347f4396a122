"""Sparse gradients, a training step and optimizer-state tools for Flax NNX modules.

Variables that a module changes as it runs, such as batch statistics and random streams, are updated
as they are under NNX's own transformations.
"""

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"gradtx.nnx needs Flax's NNX, which does not import: {error}.\n"
        "  Install or upgrade flax. If Flax does not support this JAX yet, install an older JAX."
    ) from error

from gradtx.interop.nnx.autodiff import grad, value_and_grad
from gradtx.interop.nnx.optimizer import flush, migrate, reset, set_hyperparams, up_to_date
from gradtx.interop.nnx.training import train_step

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
