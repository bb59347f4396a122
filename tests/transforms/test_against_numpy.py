"""Random trees, chains, dtypes and ids, against a plain float64 NumPy optimizer."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradtx as g

ROWS, IDS = 5, 4
SHAPES = (ROWS,), (ROWS, 3)


def trace(x, p, s, t):
    s[0] = 0.8 * s[0] + x
    return s[0]


def ema(x, p, s, t):
    s[0] = 0.7 * s[0] + 0.3 * x
    return s[0] / (1 - 0.7**t)


def rms(x, p, s, t):
    s[0] = 0.9 * s[0] + 0.1 * x**2
    return x / np.sqrt(s[0] + 0.01)


def rss(x, p, s, t):
    s[0] += x**2
    return x / np.sqrt(s[0] + 0.1)


def adam(x, p, s, t):
    s[0], s[1] = 0.9 * s[0] + 0.1 * x, 0.999 * s[1] + 0.001 * x**2
    return s[0] / (1 - 0.9**t) / (np.sqrt(s[1] / (1 - 0.999**t)) + 0.1)


def adamax(x, p, s, t):
    s[0], s[1] = 0.9 * s[0] + 0.1 * x, np.maximum(0.999 * s[1], abs(x) + 0.1)
    return s[0] / (1 - 0.9**t) / s[1]


STAGES = {
    g.trace(0.8): trace,
    g.ema(0.7): ema,
    g.scale_by_rms(eps=0.01): rms,
    g.scale_by_rss(0.0, 0.1): rss,
    g.scale_by_adam(eps=0.1): adam,
    g.scale_by_adamax(eps=0.1): adamax,
    g.scale(-0.5): lambda x, p, s, t: -0.5 * x,
    g.clip(0.7): lambda x, p, s, t: np.clip(x, -0.7, 0.7),
    g.add_decayed_weights(0.1): lambda x, p, s, t: x + 0.1 * p,
    g.clip_by_global_norm(1.0): None,
}


def reference(stages, slots, counts, params, grads, touched):
    updates = {name: grad[touched[name]] for name, grad in grads.items()}
    for stage, own in zip(stages, slots, strict=True):
        norm = np.sqrt(sum(np.sum(x**2) for x in updates.values()))
        for name, x in updates.items():
            if STAGES[stage] is None:
                updates[name] = x / max(norm, 1)
                continue
            rows = own[name][:, touched[name]]
            updates[name] = STAGES[stage](x, params[name][touched[name]], rows, counts[name])
            own[name][:, touched[name]] = rows
    return updates


leaves = st.tuples(
    st.sampled_from(SHAPES), st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16])
)
id_lists = st.lists(st.integers(-1, ROWS - 1), min_size=IDS, max_size=IDS)
forms = st.one_of(st.none(), st.just("dense"), st.just([]), id_lists)


@pytest.mark.slow
@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(
    st.dictionaries(st.sampled_from("abc"), leaves, min_size=1),
    st.lists(st.sampled_from(list(STAGES)), min_size=1, max_size=4),
    st.sampled_from([lambda x: x, lambda x: {"deep": [x, None]}]),
    st.sampled_from([np.int8, np.int32, np.int64]),
    st.booleans(),
    st.data(),
)
def test_any_chain_on_any_tree_equals_numpy(kinds, stages, nest, id_dtype, is_lazy, data):
    rng, tx = np.random.default_rng(0), g.lazy(g.chain(*stages)) if is_lazy else g.chain(*stages)
    params = {
        name: jnp.asarray(rng.normal(size=shape), dtype) for name, (shape, dtype) in kinds.items()
    }
    exact = {name: np.float64(x) for name, x in params.items()}
    slots = [{name: np.zeros((2, *x.shape)) for name, x in params.items()} for _ in stages]
    state, counts = tx.init(nest(params)), dict.fromkeys(params, 0)
    for _ in range(3):
        given_grads, grads, touched = dict.fromkeys(params), {}, {}
        for name, (shape, dtype) in kinds.items():
            if (form := data.draw(forms)) is None:
                continue
            ids = np.array(range(ROWS) if form == "dense" else form, id_dtype)
            values = jnp.asarray(rng.normal(size=(len(ids), *shape[1:])), dtype)
            given_grads[name] = values if form == "dense" else g.SparseRows(ids, values, ROWS)
            grads[name] = np.zeros(shape)
            touched[name] = np.unique(ids[ids >= 0]) if is_lazy else np.arange(ROWS)
            np.add.at(grads[name], ids[ids >= 0], np.float64(values)[ids >= 0])
            counts[name] += 1
        updates, state = tx.update(nest(given_grads), state, nest(params))
        updates = updates["deep"][0] if "deep" in updates else updates
        assert {name for name, x in updates.items() if x is not None} == set(grads)
        for name, rows in reference(stages, slots, counts, exact, grads, touched).items():
            want, got = np.zeros_like(exact[name]), updates[name]
            want[touched[name]] = rows
            got = got.to_dense() if isinstance(got, g.SparseRows) else got
            np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)
