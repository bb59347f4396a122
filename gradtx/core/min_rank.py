"""A selector that picks parameters by their number of axes."""

from gradtx.base import dtypes
from gradtx.base.aliases import Params, PyTree
from gradtx.base.paths import Leaves
from gradtx.rule.fields import whole_number
from gradtx.rule.value import Value


class min_rank(Value):
    """Selects the parameters that have at least ``rank`` axes.

    Pass it as a ``mask``. ``min_rank(2)`` leaves out biases and normalization scales, which usually
    get no weight decay. If layers are stacked along a first axis, their biases have two axes, so
    use ``min_rank(3)``. Unlike a lambda, it can be saved in a config.

    Args:
        rank: The smallest number of axes that a selected parameter has.

    Examples:
        Decay the kernel and not the bias.

        >>> import jax.numpy as jnp, gradtx
        >>> params = {"kernel": jnp.ones((1, 2)), "bias": jnp.ones(2)}
        >>> gradtx.min_rank(2)(params)
        {'bias': False, 'kernel': True}
        >>> tx = gradtx.add_decayed_weights(0.5, mask=gradtx.min_rank(2))
        >>> updates, state = tx.update(params, tx.init(params), params)
        >>> print(updates["kernel"], updates["bias"])
        [[1.5 1.5]] [1. 1.]
    """

    rank: int = whole_number(at_least=0)

    def __call__(self, params: Params) -> PyTree:
        """Returns a pytree like ``params``, with ``True`` for each selected parameter."""
        leaves = Leaves(params)
        ranks = {path: len(dtypes.shape_of(x)) for path, x in leaves.items() if x is not None}
        return leaves.rebuild({path: n >= self.rank for path, n in ranks.items()}, unboxed=ranks)
