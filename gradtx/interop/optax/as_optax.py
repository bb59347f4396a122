"""``as_optax``: a gradtx optimizer as an instance of optax's own class."""

import importlib
from typing import TYPE_CHECKING

import jax
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, TransformationLike, Updates
from gradtx.base.paths import Leaves, Path
from gradtx.core.foreign import OptaxUpdate, as_member, is_own_update
from gradtx.core.seeds import dithered
from gradtx.core.step import update_function
from gradtx.core.transformation import check_not_swapped, pipeline_of

if TYPE_CHECKING:
    from optax import GradientTransformationExtraArgs as OptaxTransformation
else:  # optax is optional, and the annotation must resolve without it.
    OptaxTransformation = TypeAliasType("OptaxTransformation", object)


class _Update(OptaxUpdate):
    """Calls ``tx.update``, and casts each dense update back to the dtype of its gradient."""

    def __call__(
        self, updates: Updates, state: OptState, params: Params = None, **extra_args: object
    ) -> tuple[Updates, OptState]:
        if is_own_update(self.tx):
            check_not_swapped(self.tx, state, updates, params, "update(grads, state, params)")
            step = update_function(pipeline_of(self.tx), (updates, state, params), is_whole=False)
            new, after = step(updates, state, params, extra_args)
            new = dithered(pipeline_of(self.tx), new, updates, state, params)
        else:
            new, after = self.tx.update(updates, state, params, **extra_args)
        grads, weights, leaves = Leaves(updates), Leaves(params), Leaves(new)

        def narrowed(path: Path, update: object) -> object:
            grad = grads.get(path)
            if not (isinstance(update, jax.Array) and dtypes.is_trainable(grad)):
                return update
            dtype = dtypes.dtype_of(grad)
            same_dtype = params is None or dtypes.dtype_of(weights.get(path)) == dtype
            return update.astype(dtype) if same_dtype else update

        return leaves.rebuild({path: narrowed(path, x) for path, x in leaves.items()}), after


def as_optax(tx: TransformationLike) -> OptaxTransformation:
    """Returns ``tx`` as a real ``optax.GradientTransformationExtraArgs``.

    Use it for libraries that check the type, such as NumPyro, for static type checkers, and inside
    optax's own wrappers. gradtx returns float32 updates for 16-bit parameters. The result casts
    them back to the gradients' dtype, as optax's wrappers expect. It may also be a part of
    ``optax.chain`` that trains only some leaves, such as ``masked`` around an optimizer.

    The state is the state of ``tx``. ``flush``, ``hyperparams``, ``train_step`` and gradtx's other
    functions accept the result in place of ``tx``.

    Args:
        tx: The optimizer to convert.

    Returns:
        An optax transformation with the ``init`` and ``update`` of ``tx``.

    Raises:
        ModuleNotFoundError: If optax is not installed.

    Examples:
        >>> import jax.numpy as jnp, optax, gradtx
        >>> tx, w = gradtx.as_optax(gradtx.sgd(0.5)), jnp.ones(2, jnp.bfloat16)
        >>> isinstance(tx, optax.GradientTransformation)
        True
        >>> updates, state = tx.update(w, tx.init(w), w)
        >>> print(updates, updates.dtype)
        [-0.5 -0.5] bfloat16
    """
    transform = as_member(tx, "as_optax: tx")
    try:
        optax = importlib.import_module("optax")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("as_optax needs optax: pip install 'gradtx[optax]'.") from error
    return optax.GradientTransformationExtraArgs(transform.init, _Update(transform))
