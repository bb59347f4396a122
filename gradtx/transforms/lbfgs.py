"""The L-BFGS direction."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base.aliases import OptState, PyTree, Scalar
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.norm import scaled_norm
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.arithmetic import divide
from gradtx.rule.fields import whole_number
from gradtx.rule.slots import IS_SET, ShapedSlot, Slot, Slots

# A move is a step's change in the parameters, s. A change is that in the gradient, y.
_MOVES, _CHANGES = "diff_params_memory", "diff_updates_memory"


class scale_by_lbfgs(TreeRule):
    """Multiplies the gradient by L-BFGS's estimate of the inverse Hessian.

    Use it on smooth, full-batch problems, usually before a line search as in ``lbfgs``. The
    estimate comes from the most recent changes ``s`` in the parameters and ``y`` in the gradient,
    which the state holds with the newest first. It starts afresh when any parameter is new or has
    been reset. ``update`` needs ``params``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Liu and Nocedal, 1989. The two-loop recursion is Algorithm 7.4 of Nocedal and Wright,
    Numerical Optimization.

    Args:
        memory_size: How many pairs ``(s, y)`` to keep. Each takes two copies of the parameters.
        scale_init_precond: Whether the estimate starts from the identity times
            ``dot(s, y) / dot(y, y)``, for the newest pair. The first update, which has no pair, is
            then clipped to a norm of 1. Otherwise the estimate starts from the identity.

    Examples:
        Two gradients of ``2 * w**2`` reveal its curvature. The second update is then Newton's:
        subtracting it from ``w = 3`` reaches the minimum.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_lbfgs()
        >>> state = tx.init(jnp.array(4.0))
        >>> for w in 4.0, 3.0:
        ...     update, state = tx.update(4 * w, state, w)
        ...     print(f"{update:.1f}")
        1.0
        3.0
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

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> OptState:
        flow.densify(f"{stage.user_facing_name} needs sums over every row")
        flow.check_not_split(stage.user_facing_name)
        store, zero = stage.store(flow, state), jnp.zeros((), flow.real_dtype)
        leaves = list(filter(store.holds, flow))
        if not leaves:
            return store.state()
        olds = [store.read(leaf) for leaf in leaves]
        # A pair (s, y) that lacks some leaves misstates the curvature, so all leaves restart.
        has_past = [store.steps_of(leaf) > 0 for leaf in leaves]
        is_first = ~jnp.all(jnp.array(has_past + [jnp.all(old[IS_SET] > 0) for old in olds]))
        grads, moves, changes = [], [], []
        for leaf, old in zip(leaves, olds, strict=True):
            grad = leaf.values.astype(store.dtype(leaf))
            new = {"params": leaf.weights(stage.user_facing_name), "updates": grad}
            new[IS_SET] = jnp.ones_like(old[IS_SET])
            for memory, name in (_MOVES, "params"), (_CHANGES, "updates"):
                shifted = jnp.concatenate([(new[name] - old[name])[None], old[memory][:-1]])
                new[memory] = jnp.where(is_first, 0, shifted)
            grads.append(grad)
            moves.append(new[_MOVES])
            changes.append(new[_CHANGES])
            store.write(leaf, new)
        scale: Scalar = 1.0
        if self.scale_init_precond:
            unit, size = scaled_norm(grads, zero)
            first = lax.stop_gradient(unit / jnp.maximum(size, unit))
            scale = jnp.where(is_first, first, _inverse_curvature(moves, changes, zero))
        for leaf, direction in zip(leaves, _two_loops(grads, moves, changes, scale), strict=True):
            leaf.values = direction
        return store.state()


def _dot(xs: list[Array], ys: list[Array]) -> Scalar:
    return sum(jnp.sum(x.conj() * y).real for x, y in zip(xs, ys, strict=True))


def _inverse_curvature(moves: list[Array], changes: list[Array], zero: Array) -> Array:
    """Computes ``dot(s, y) / dot(y, y)`` for the newest pair, or 1 if ``y`` is zero."""
    move, change = [x[0] for x in moves], [x[0] for x in changes]
    unit, size = scaled_norm(change, zero)  # dot(y, y) itself may overflow.
    along = _dot(move, [divide(x * unit, size) for x in change])
    return jnp.where(size > 0, divide(along, size) * unit, 1)


def _two_loops(
    grads: list[Array], moves: list[Array], changes: list[Array], scale: Scalar
) -> list[Array]:
    """Runs the two-loop recursion. Unfilled pairs of the memory are zero, and have no effect."""

    def plus(vector: list[Array], factor: Array, other: list[Array]) -> list[Array]:
        return jax.tree.map(lambda x, y: (x + factor * y).astype(x.dtype), vector, other)

    def backward(vector: list[Array], pair: PyTree) -> tuple[list[Array], PyTree]:
        move, change = pair
        curvature = _dot(change, move)
        alpha = divide(_dot(move, vector), curvature)
        return plus(vector, -alpha, change), (alpha, curvature)

    def forward(vector: list[Array], pair: PyTree) -> tuple[list[Array], None]:
        move, change, alpha, curvature = pair
        return plus(vector, alpha - divide(_dot(change, vector), curvature), move), None

    vector, coefficients = lax.scan(backward, grads, (moves, changes))
    vector = [(scale * x).astype(x.dtype) for x in vector]
    return lax.scan(forward, vector, (moves, changes, *coefficients), reverse=True)[0]
