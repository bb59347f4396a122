"""A gradtx optimizer as one of optax's own."""

import importlib
from typing import TYPE_CHECKING, Any

import jax

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.foreign import OptaxUpdate, as_transform
from gradtx.paths import Leaves

if TYPE_CHECKING:
    import optax


class _Update(OptaxUpdate):
    def __call__(
        self, updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        new, state = self.tx.update(updates, state, params, **extra_args)
        grads, weights, leaves = Leaves(updates), Leaves(params), Leaves(new)

        def narrowed(path: Any, update: Any) -> Any:
            grad = grads.get(path)
            if not (isinstance(update, jax.Array) and dtypes.is_trainable(grad)):
                return update
            dtype = dtypes.dtype_of(grad)
            alike = params is None or dtypes.dtype_of(weights.get(path)) == dtype
            return update.astype(dtype) if alike else update

        return leaves.rebuild({path: narrowed(path, x) for path, x in leaves.items()}), state


def as_optax(tx: Any) -> "optax.GradientTransformationExtraArgs":
    """``tx`` as a real ``optax.GradientTransformationExtraArgs``. It needs optax.

    Use it for libraries that check the type, such as NumPyro, for type checkers, and inside optax's
    own wrappers. As those expect, the updates of 16-bit parameters have their gradients' dtype. The
    state is that of ``tx``, and ``flush``, ``hyperparams``, ``train_step`` and the like take the
    result in its place.

    >>> import gradtx, optax
    >>> isinstance(as_optax(gradtx.adam(1e-3)), optax.GradientTransformation)
    True
    """
    transform = as_transform(tx, "as_optax: tx")
    try:
        optax = importlib.import_module("optax")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("as_optax needs optax: pip install 'gradtx[optax]'.") from error
    return optax.GradientTransformationExtraArgs(transform.init, _Update(transform))
