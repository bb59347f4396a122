"""Checks that mistakes are errors, and that unusual input gives correct results."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import DType, PyTree
from gradtx.base.paths import path_of
from gradtx.rule.slots import CLOCK, COUNT, LEAF_COUNTS
from gradtx.testing.subject import Subject, assert_close, assert_same_types, gradients, tree
from gradtx.transforms.momentum import ema, trace


def mismatches(subject: Subject) -> None:
    """Gradients and states that do not fit are errors that say so."""
    params, grads = tree(0), tree(1)
    state = subject.tx.init(params)
    other = (ema if isinstance(subject.tx, trace) else trace)(0.5).init(params)
    calls = {
        "'bias'": ({**grads, "bias": grads["bias"][:, None]}, state),
        "'table'": ({"bias": grads["bias"]}, state),
        "'stray'": ({**grads, "stray": grads["bias"]}, state),
        "swapped": (state, grads),
        "another optimizer": (grads, other),
    }
    for words, arguments in calls.items():
        try:
            subject.tx.update(*arguments, params, **subject.extra_args)
            message = "no error"
        except (TypeError, ValueError) as error:
            message = str(error)
        assert words in message, f"expected an error that says {words}, got {message}"


def odd_leaves(subject: Subject) -> None:
    """Empty trees and empty, scalar and complex leaves work. Integers and keys stay as they are."""
    subject.run([{}, {}], {})
    fixed = {"steps": jnp.array([100]), "on": jnp.array(True), "key": jax.random.key(0)}
    none = {name: np.zeros(x.shape, jax.dtypes.float0) for name, x in fixed.items()}

    def odd(seed: int) -> dict[str, Any]:
        bias = jax.lax.complex(tree(seed)["bias"], tree(seed + 1)["bias"])
        return {**tree(seed), "bias": bias, "empty": jnp.zeros((0, 4)), "number": seed + 0.5}

    start = {**odd(0), **fixed}
    params, state = subject.run([{**odd(seed), **none} for seed in (1, 2)], start)
    assert_same_types(subject.tx.init(start), state)
    chex.assert_tree_all_finite((state, {name: params[name] for name in odd(0)}))
    chex.assert_trees_all_equal({name: params[name] for name in fixed}, fixed)


def narrow_parameters(subject: Subject) -> None:
    """bfloat16 and float16 parameters get the same updates as float32 ones of equal value."""

    def updates(stored: DType, dtype: DType) -> PyTree:
        def cast(values: PyTree) -> PyTree:
            return jax.tree.map(lambda x: x.astype(stored).astype(dtype), values)

        params = cast(tree(0))
        state = subject.tx.init(params)
        for grads in gradients()[:2]:
            result, state = subject.tx.update(cast(grads), state, params, **subject.extra_args)
        return result

    for stored in jnp.bfloat16, jnp.float16:
        assert_close(updates(stored, stored), updates(stored, jnp.float32))


def extreme_gradients(subject: Subject) -> None:
    """Gradients whose squares overflow or vanish leave everything finite, and freeze no weight.

    A slot that holds squares should be declared with ``real=True``.
    """

    def ends(size: float) -> PyTree:
        first, *rest = gradients()
        carry = subject.run([jax.tree.map(lambda x: size * x, first), *rest], jit=True)
        chex.assert_tree_all_finite(carry)
        return carry[0]

    ends(1e-30)
    large, huge = ends(1e10), ends(1e20)
    for name, start in tree(0).items():
        moves = (jnp.any(end[name] != start) for end in (large, huge))
        assert next(moves) <= next(moves), f"{name!r} does not move after a gradient of 1e20"


def strict_modes(subject: Subject) -> None:
    """It runs under strict dtype and rank promotion, and makes no NaN even from zeros."""
    zeros = jax.tree.map(jnp.zeros_like, tree(0))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        chex.assert_tree_all_finite(subject.run([zeros, zeros], zeros))
        with jax.debug_nans(True):
            subject.run([zeros, tree(1)], zeros)


def differentiable(subject: Subject) -> None:
    """The derivative of a step is finite at a zero gradient."""

    def outcome(grads: PyTree) -> Any:
        return sum(jnp.sum(x) for x in subject.run([grads, grads])[0].values())

    zeros = jax.tree.map(jnp.zeros_like, tree(0))
    chex.assert_tree_all_finite(jax.jit(jax.grad(outcome))(zeros))


def last_count(subject: Subject) -> None:
    """Step counts stop at the limit of int32. Skip it for a wrapper that resets them."""
    limit = np.iinfo(np.int32).max

    def is_count(path: jax.tree_util.KeyPath) -> bool:
        *owners, key = "", *path_of(path)
        return key in (COUNT, LEAF_COUNTS) and owners[-1] != CLOCK  # The clock's wraps around.

    params, state = subject.run(gradients()[:2])
    state = jax.tree.map_with_path(
        lambda path, x: jnp.full_like(x, limit) if is_count(path) else x, state
    )
    for grads in gradients()[2:]:
        params, state = subject.jitted(params, state, grads)
    chex.assert_tree_all_finite(params)
    for path, leaf in jax.tree.leaves_with_path(state):
        assert not is_count(path) or np.all(leaf == limit), (
            f"{jax.tree_util.keystr(path)} is {leaf}"
        )
