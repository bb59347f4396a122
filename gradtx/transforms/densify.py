"""The stage that turns sparse gradients into dense ones."""

from gradtx.base.aliases import OptState
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays


class densify(TreeRule):
    """Turns ``SparseRows`` into dense arrays, so that later stages work on whole tables.

    A stage that needs dense arrays gets them anyway, with a warning if the table is large. Put this
    first in the chain to accept that cost without the warning. Dense gradients pass through
    unchanged.

    Sparse gradients: the step is dense. It must come before every stage with ``catch_up``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.densify(), jnp.ones(3)
        >>> grads = gradtx.SparseRows([1], [2.0], num_rows=3)
        >>> print(tx.update(grads, tx.init(table), table)[0])
        [0. 2. 0.]
    """

    when_idle = Idle._WAKES

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> Arrays:
        for leaf in flow:
            if leaf.is_sparse:
                leaf.update = leaf.update.to_dense()
        return {}
