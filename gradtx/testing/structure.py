"""Checks that a transformation works wherever a training step puts it."""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gradtx.base.aliases import PyTree
from gradtx.core.apply_gradients import apply_gradients
from gradtx.engine.rule_stage import joins_runs
from gradtx.sparse.rows import SparseRows, densified
from gradtx.testing.rows import check_rows_are_independent
from gradtx.testing.subject import (
    Subject,
    all_stages,
    as_rows,
    assert_close,
    assert_same_to_rounding,
    assert_same_types,
    gradients,
    some_rows,
    tree,
    with_more_rows,
)


def stable_types(subject: Subject) -> None:
    """A step changes no shape or dtype, whatever the dtypes of the parameters and gradients."""
    for x64, *pair in (False, jnp.bfloat16, jnp.float32), (True, jnp.float32, jnp.float64):
        for param_dtype, grad_dtype in (pair[0], pair[0]), pair, (pair[1], pair[1]):
            with jax.enable_x64(x64):
                params = tree(0, param_dtype)
                before = params, subject.tx.init(params)
                after = jax.eval_shape(subject.step, *before, tree(1, grad_dtype))
                assert_same_types(before, after)


def donation(subject: Subject) -> None:
    """Parameters and state can be donated together."""
    params = tree(0)
    leaves = jax.tree.leaves((params, subject.tx.init(params)))
    buffers = [leaf.unsafe_buffer_pointer() for leaf in leaves if leaf.size]
    assert len(set(buffers)) == len(buffers), "init returns a buffer that is already in use"
    chex.assert_tree_all_finite(subject.run(gradients(), jit=True))


def transformations(subject: Subject) -> None:
    """It gives the same numbers eagerly, and under ``jit``, ``scan`` and ``vmap``."""
    assert_close(subject.run(gradients(), jit=True)[0], subject.expected)

    def scanned(params: PyTree) -> PyTree:
        stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *gradients())
        start = params, subject.tx.init(params)
        return lax.scan(lambda carry, grads: (subject.step(*carry, grads), None), start, stacked)

    starts = jax.tree.map(lambda *runs: jnp.stack(runs), tree(9), tree(0))
    (ends, _), _ = jax.jit(jax.vmap(scanned))(starts)
    assert_close(jax.tree.map(lambda runs: runs[1], ends), subject.expected)


def none_leaves(subject: Subject) -> None:
    """A ``None`` gradient leaves its parameter and its slots alone."""
    params, state = subject.run(gradients())
    new = params, state
    for grads in gradients():
        new = subject.step(*new, {**grads, "bias": None})
    pairs = zip(jax.tree.leaves_with_path((params, state)), jax.tree.leaves(new), strict=True)
    for (path, old), leaf in pairs:
        name = jax.tree_util.keystr(path)
        assert "'bias'" not in name or np.array_equal(old, leaf), f"{name} has changed"


def all_rows_equal_dense(subject: Subject) -> None:
    """``SparseRows`` give the dense gradient's result, and a ``Rule`` treats each row on its own.

    A rule whose rows depend on each other should be a ``LeafRule``. One that acts on a row whose
    gradient is zero must not declare that it ``RESTS`` or ``SCALES``.
    """
    stages = all_stages(subject.tx)
    if any(stage.needs_examples for stage in stages):
        return  # It needs a dense gradient for each example.
    assert_close(subject.run([as_rows(grads) for grads in gradients()])[0], subject.expected)
    if not any(stage.requires_catch_up or stage.is_lazy for stage in stages):
        # Each row has a gradient in every second step.
        sparse = [some_rows(grads, shift=n % 2) for n, grads in enumerate(gradients())]
        start = with_more_rows(tree(0))
        assert_close(subject.run(sparse, start)[0], subject.run(densified(sparse), start)[0])
    for stage in stages:
        if joins_runs(stage):
            check_rows_are_independent(stage.rule)


def backends_agree(subject: Subject) -> None:
    """Native kernels and XLA agree up to rounding, in dense and in sparse steps."""
    cases = [(subject.tx, tree(0), gradients())]
    if subject.on_rows:
        sparse = [some_rows(grads) for grads in gradients()]
        cases += [(subject.on_rows.tx, with_more_rows(tree(0)), sparse)]
    for tx, start, all_grads in cases:
        ends = []
        for fused in None, False:
            step = functools.partial(apply_gradients, tx, fused=fused, **subject.extra_args)
            jitted, params, state = jax.jit(step), start, tx.init(start)
            for grads in all_grads:
                params, state = jitted(params, grads, state)
            ends.append((params, state))
        assert_same_to_rounding(*ends)


def no_table_scratch(subject: Subject) -> None:
    """A sparse step on a large table allocates less than a byte for each of its rows."""
    if not subject.on_rows:
        return
    rows = 10_000_000
    params = {**tree(0), "table": jax.ShapeDtypeStruct((rows, 4), jnp.float32)}
    grads = {**tree(1), "table": SparseRows(np.arange(8), np.ones((8, 4), np.float32), rows)}
    step = jax.jit(subject.on_rows.step, donate_argnums=(0, 1))
    memory: Any = step.lower(params, jax.eval_shape(subject.tx.init, params), grads).compile()
    scratch = memory.memory_analysis().temp_size_in_bytes
    assert scratch < rows, f"a step on 8 rows of {rows:,} allocates {scratch:,} bytes"
