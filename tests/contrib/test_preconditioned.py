"""SOAP and Shampoo."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import abstract, assert_close, normal, run, run_optax

BOTH = pytest.mark.parametrize("kind", [g.contrib.soap, g.contrib.shampoo])
B1, B2, PERIOD = 0.8, 0.9, 3


def adam(m, v, t):
    return m / (1 - B1**t) / (np.sqrt(v / (1 - B2**t)) + 1e-8)


def shampoo_in_numpy(grads, sides):
    m = v = left = right = 0
    for t, grad in enumerate(grads, 1):
        m, v = B1 * m + (1 - B1) * grad, B2 * v + (1 - B2) * grad**2
        left, right = B2 * left + grad @ grad.T, B2 * right + grad.T @ grad
        if t <= PERIOD or t % PERIOD == 0:
            roots = []
            for statistic, is_used in zip((left, right), sides, strict=True):
                values, vectors = np.linalg.eigh(statistic)
                power = -1 / (2 * sum(sides)) if is_used else 0
                roots.append(vectors * (values + 1e-6 * values.max()) ** power @ vectors.T)
        direction = roots[0] @ m @ roots[1]
        yield direction * np.linalg.norm(adam(m, v, t)) / np.linalg.norm(direction)


def soap_in_numpy(grads, sides):
    m = v = 0
    statistics, q = [0, 0], [np.eye(size) for size in grads[0].shape]
    for t, grad in enumerate(grads, 1):
        m, v = B1 * m + (1 - B1) * grad, B2 * v + (1 - B2) * (q[0].T @ grad @ q[1]) ** 2
        yield q[0] @ adam(q[0].T @ m @ q[1], v, t) @ q[1].T
        statistics = [B2 * statistics[0] + grad @ grad.T, B2 * statistics[1] + grad.T @ grad]
        for axis in np.flatnonzero(sides):
            if t == 1:
                q[axis] = np.linalg.eigh(statistics[axis])[1][:, ::-1]
            elif t % PERIOD == 0:
                order = np.argsort(-np.diag(q[axis].T @ statistics[axis] @ q[axis]))
                q[axis] = np.linalg.qr(statistics[axis] @ q[axis][:, order])[0]
                v = np.take(v, order, axis)
        if t == 1:
            v = (1 - B2) * (q[0].T @ grad @ q[1]) ** 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(5, 5), (4, 5), (9, 4), (3, 9)])
@pytest.mark.parametrize(
    ("kind", "oracle"), [(g.contrib.soap, soap_in_numpy), (g.contrib.shampoo, shampoo_in_numpy)]
)
def test_each_layer_of_a_stack_follows_numpy(kind, oracle, shape, x64):
    tx = kind(0.1, B1, B2, precondition_frequency=PERIOD, max_precond_dim=5)
    grads = np.random.default_rng(0).normal(size=(13, 2, *shape))
    got, _ = run(tx, jnp.zeros((2, *shape)), grads)
    sides = [size <= 5 for size in shape]
    assert_close(got, np.stack([-0.1 * sum(oracle(grads[:, n], sides)) for n in (0, 1)]), 1e-8)


@pytest.mark.exhaustive
@BOTH
def test_vectors_rows_and_matrices_that_are_too_large_get_adamw(kind):
    def leaves(seed):
        return {"big": normal(seed, 5, 6), "bias": normal(seed, 3), "table": normal(seed, 2, 2)}

    tx = kind(0.1, B1, B2, weight_decay=0.1, max_precond_dim=4, matrices="big")
    grads = [{**leaves(n), "table": g.SparseRows([0, 1], leaves(n)["table"], 2)} for n in (1, 2)]
    want = run_optax(optax.adamw(0.1, B1, B2, weight_decay=0.1), leaves(0), grads)
    assert_close(run(tx, leaves(0), grads)[0], want)


@pytest.mark.slow
@BOTH
def test_zero_gradients_move_nothing_and_do_not_spoil_the_steps_after_them(kind):
    tx, start = kind(0.1, precondition_frequency=2), normal(0, 3, 4)
    params, state = run(tx, start, [jnp.zeros((3, 4))] * 13)
    assert_close(params, start, 0)
    moved, _ = run(tx, params, [normal(1, 3, 4)] * 13, state)
    assert jnp.vdot(moved - start, normal(1, 3, 4)) < -1


@pytest.mark.exhaustive
@BOTH
def test_many_small_matrices_are_decomposed_only_inside_a_branch(kind):
    tx, params = kind(0.1), [abstract(4, 4)] * 9
    program = jax.jit(tx.update).lower(params, jax.eval_shape(tx.init, params), params).compile()
    entry = program.as_text().partition("ENTRY")[2]
    assert "conditional(" in entry
    assert "custom-call(" not in entry
    assert "custom-call(" in program.as_text()


def test_a_state_for_other_sizes_and_a_vector_among_the_matrices_are_errors():
    tx, params = g.contrib.soap(0.1), {"w": normal(0, 3, 4), "b": normal(0, 4)}
    _, old = run(g.contrib.soap(0.1, max_precond_dim=3), params, [params])
    with pytest.raises(ValueError, match=r"'right' of shape \(4, 4\) for 'w'(.|\n)*migrate"):
        tx.update(params, old, params)
    assert "soap/soap/scale_by_soap/right/w" in g.migrate(old, tx, params)[1].fresh
    with pytest.raises(ValueError, match="matrices selects 'b'"):
        run(g.contrib.soap(0.1, matrices="*"), params, [params])


@pytest.mark.slow
def test_on_ill_conditioned_least_squares_each_ends_below_half_of_tuned_adams_loss():
    rng = np.random.default_rng(0)
    rotations = (np.linalg.qr(rng.normal(size=(n, n)))[0] for n in (24, 16))
    left, right = (jnp.float32(x * np.geomspace(1, 0.03, len(x)) @ x.T) for x in rotations)

    def loss(weights):
        return jnp.sum((left @ (weights - normal(0, 24, 16)) @ right) ** 2)

    def best(kind, rates):
        def end(rate):
            tx = kind(lambda count: rate * (1 - count.astype(float) / 300))

            def step(carry, _):
                return g.apply_gradients(tx, carry[0], jax.grad(loss)(carry[0]), carry[1]), None

            start = jnp.zeros((24, 16))
            return loss(jax.lax.scan(step, (start, tx.init(start)), length=300)[0][0])

        return jax.jit(lambda rates: jax.lax.map(end, rates))(jnp.array(rates))

    adams = best(g.adam, np.geomspace(0.01, 100, 13))
    assert 0 < adams.argmin() < 12
    for kind in g.contrib.soap, g.contrib.shampoo:
        assert best(kind, [0.3]).min() < adams.min() / 2


@pytest.mark.exhaustive
@BOTH
def test_a_row_or_a_column_that_never_has_a_gradient_stays(kind):
    grads = [jnp.asarray(normal(n, 7, 3)).at[2].set(0).at[:, 1].set(0) for n in range(4)]
    got, _ = run(kind(1.0), jnp.zeros((7, 3)), grads)
    assert_close((got[2], got[:, 1]), (jnp.zeros(3), jnp.zeros(7)), 1e-4)
    assert abs(got).max() > 0.5


@pytest.mark.exhaustive
@BOTH
def test_clearing_the_moments_with_map_params_leaves_the_preconditioner(kind):
    tx, grads = kind(1.0, precondition_frequency=3), [normal(n, 3, 3) for n in range(4)]
    params, state = run(tx, jnp.zeros((3, 3)), grads)
    state = g.tree.map_params(tx, jnp.zeros_like, state)
    assert g.tree.norm(tx.update(grads[0], state, params)[0]) > 0.5
