import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "dtype", "max_norm", "want"),
    [
        (1e20, jnp.float32, 1.0, 0.5),
        (3e38, jnp.float32, 1.0, 0.5),
        (300, jnp.float16, 1.0, 0.5),
        (1e-30, jnp.float32, 1e-30, 5e-31),
        (1e-30, jnp.float32, 1.0, 1e-30),
        (1e20, jnp.float32, np.inf, 1e20),
        (0, jnp.float32, 0.0, 0),
    ],
)
def test_the_global_norm_is_right_where_squares_overflow_or_vanish(size, dtype, max_norm, want):
    tx, grads = g.clip_by_global_norm(max_norm), [jnp.full(2, size, dtype)] * 2
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads))
    np.testing.assert_allclose(updates, np.full((2, 2), want), rtol=1e-6)


def test_duplicate_rows_are_summed_before_they_are_clipped():
    tx = g.clip(1.0)
    updates, _ = tx.update(g.SparseRows([0, 0], [5.0, -4.5], 1), tx.init(jnp.ones(1)))
    assert updates.to_dense() == 0.5
