"""The L-BFGS direction."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.leaf.arithmetic import divide
from gradtx.core.spec.fields import whole_number
from gradtx.core.spec.slots import IS_SET, ShapedSlot, Slot, Slots
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.norm import scaled_norm
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule

_MOVES, _CHANGES = "diff_params_memory", "diff_updates_memory"


class scale_by_lbfgs(TreeRule):
    """The gradient times L-BFGS's estimate of the inverse Hessian (Liu and Nocedal, 1989).

    The estimate comes from the last changes of the parameters and of the gradient, which the state
    holds with the newest first. It needs ``params``, and dense gradients. When any leaf is new or
    has been reset, the estimate starts again.

    Args:
        memory_size: How many changes to keep. Each takes two copies of the parameters.
        scale_init_precond: Whether the estimate starts from the identity times ``s.y / y.y``, for
            the last change ``s`` of the parameters and ``y`` of the gradient. The first step then
            has a norm of at most 1.

    >>> tx = scale_by_lbfgs()
    >>> _, state = tx.update(8.0, tx.init(2.0), 2.0)  # Two gradients of 2 * x**2.
    >>> print(tx.update(4.0, state, 1.0)[0])
    1.0
    """

    memory_size: int = whole_number(at_least=1, default=10)
    scale_init_precond: bool = True

    def slots(self) -> Slots:
        memory = ShapedSlot(
            shape=lambda shape: (self.memory_size, *shape),
            along=lambda shape: (None, *range(len(shape))),
        )
        last = {"params": Slot(), "updates": Slot(), IS_SET: Slot(real=True, axes=())}
        return {**last, _MOVES: memory, _CHANGES: memory}

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        flow.refuse_rows(f"{runner.user_facing_name} needs sums over every row")
        store, zero = runner.store(flow, state), jnp.zeros((), flow.real_dtype)
        leaves = list(filter(store.holds, flow))
        if not leaves:
            return store.state()
        olds = [store.read(leaf) for leaf in leaves]
        # A pair that some leaves have no part in says nothing of the curvature, so all start again.
        has_past = [store.steps_of(leaf) > 0 for leaf in leaves]
        is_first = ~jnp.all(jnp.array(has_past + [jnp.all(old[IS_SET] > 0) for old in olds]))
        grads, moves, changes = [], [], []
        for leaf, old in zip(leaves, olds, strict=True):
            grad = leaf.values.astype(store.dtype(leaf))
            new = {"params": leaf.weights(runner.user_facing_name), "updates": grad}
            new[IS_SET] = jnp.ones_like(old[IS_SET])
            for memory, name in (_MOVES, "params"), (_CHANGES, "updates"):
                shifted = jnp.concatenate([(new[name] - old[name])[None], old[memory][:-1]])
                new[memory] = jnp.where(is_first, 0, shifted)
            grads.append(grad)
            moves.append(new[_MOVES])
            changes.append(new[_CHANGES])
            store.write(leaf, new)
        scale: Any = 1.0
        if self.scale_init_precond:
            unit, size = scaled_norm(grads, zero)
            first = lax.stop_gradient(unit / jnp.maximum(size, unit))
            scale = jnp.where(is_first, first, _inverse_curvature(moves, changes, zero))
        for leaf, direction in zip(leaves, _two_loops(grads, moves, changes, scale), strict=True):
            leaf.values = direction
        return store.state()


def _dot(xs: list[Array], ys: list[Array]) -> Any:
    return sum(jnp.sum(x.conj() * y).real for x, y in zip(xs, ys, strict=True))


def _inverse_curvature(moves: list[Array], changes: list[Array], zero: Array) -> Array:
    move, change = [x[0] for x in moves], [x[0] for x in changes]
    unit, size = scaled_norm(change, zero)  # Its square may overflow.
    along = _dot(move, [divide(x * unit, size) for x in change])
    return jnp.where(size > 0, divide(along, size) * unit, 1)


def _two_loops(
    grads: list[Array], moves: list[Array], changes: list[Array], scale: Any
) -> list[Array]:
    """Algorithm 7.4 of Nocedal and Wright, Numerical Optimization. Pairs of zeros do nothing."""

    def plus(vector: list[Array], factor: Array, other: list[Array]) -> list[Array]:
        return jax.tree.map(lambda x, y: (x + factor * y).astype(x.dtype), vector, other)

    def backwards(vector: list[Array], pair: Any) -> tuple[list[Array], Any]:
        move, change = pair
        curvature = _dot(change, move)
        alpha = divide(_dot(move, vector), curvature)
        return plus(vector, -alpha, change), (alpha, curvature)

    def forwards(vector: list[Array], pair: Any) -> tuple[list[Array], None]:
        move, change, alpha, curvature = pair
        return plus(vector, alpha - divide(_dot(change, vector), curvature), move), None

    vector, numbers = lax.scan(backwards, grads, (moves, changes))
    vector = [(scale * x).astype(x.dtype) for x in vector]
    return lax.scan(forwards, vector, (moves, changes, *numbers), reverse=True)[0]
