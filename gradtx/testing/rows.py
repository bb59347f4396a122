"""Checks that a ``Rule`` treats each row on its own."""

import contextlib

import jax
import jax.numpy as jnp

from gradtx.base import dtypes, jaxprs
from gradtx.combinators.mask import selective_transform
from gradtx.core.rule import Rule
from gradtx.testing.subject import (
    SHAPES,
    SOME_ROWS,
    Subject,
    assert_close,
    gradients,
    some_rows,
    tree,
    with_more_rows,
)

_ROWS = 19  # No other axis has this size, so it identifies the arrays that have a row axis.


def check_rows_are_independent(rule: Rule) -> None:
    if not (alone := Subject(selective_transform(rule, freeze_mask="!table"), {}).on_rows):
        return
    got, _ = alone.run([some_rows(grads) for grads in gradients()], with_more_rows(tree(0)))
    assert_close(got["table"][SOME_ROWS], alone.expected["table"][SOME_ROWS])
    # A rule might mix rows only for some values or steps, so its traced program is checked too.
    _check_no_reduction_reaches_a_row(alone, SHAPES["table"][1:])
    with contextlib.suppress(TypeError, ValueError):  # The rule may accept only matrices.
        _check_no_reduction_reaches_a_row(alone, (3, 2))


def _check_no_reduction_reaches_a_row(subject: Subject, row_shape: tuple[int, ...]) -> None:
    def has_rows(node: jaxprs.Node) -> bool:
        return any(size and size % _ROWS == 0 for size in dtypes.shape_of(node.aval))

    params = {**tree(0), "table": jnp.zeros((_ROWS, *row_shape), jnp.float32)}
    closed = jax.make_jaxpr(subject.tx.update)(params, subject.tx.init(params), params)
    inputs = [jaxprs.Node(aval) for aval in closed.in_avals]
    outputs = jaxprs.graph(closed, inputs, jaxprs.CALLS_WITH_DERIVATIVES)
    nodes = jaxprs.needed(filter(has_rows, outputs))
    from_rows = jaxprs.downstream(nodes, filter(has_rows, inputs))
    for node in nodes:
        assert has_rows(node) or node not in from_rows, (
            f"every row depends on a {node.operation} over rows"
            + (f", at {jaxprs.source_line(node.site)}" if node.site else "")
        )
