"""The stage that turns sparse gradients into dense ones."""

from gradtx.aliases import OptState
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule


class densify(TreeRule):
    """Turns ``SparseRows`` into dense arrays, so that later stages update every row.

    Put it first in a chain to use a stage that refuses ``SparseRows``, or to get the dense result
    from a chain that cannot catch up. Each step then costs as much as a dense one. Dense gradients
    pass through unchanged.

    Sparse gradients: takes ``SparseRows``. In a chain that catches up, it must come before every
    stage with ``catch_up``, which then has no skipped rows to make up.

    Examples:
        Weight decay reaches the rows that have no gradient.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.chain(gradtx.densify(), gradtx.add_decayed_weights(0.5)), jnp.ones(3)
        >>> grads = gradtx.SparseRows([1], [2.0], num_rows=3)
        >>> print(tx.update(grads, tx.init(table), table)[0])
        [0.5 2.5 0.5]
    """

    when_idle = Idle._WAKES

    def transform(self, flow: Flow, state: OptState, runner: Runner) -> Arrays:
        for leaf in flow:
            if leaf.is_sparse:
                leaf.update = leaf.update.to_dense()
        return {}
