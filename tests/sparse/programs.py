"""Random losses, each compared with ``jax.value_and_grad`` in float64.

``python -m tests.sparse.programs 0 20000`` checks that range of seeds.
"""

import collections
import gc
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

import gradtx
from gradtx.base import jax_internals
from gradtx.sparse import autodiff, duplicates, indexing
from gradtx.sparse.tracing import forward
from tests.runs import dense, is_rows

ROWS, WIDTH, COUNT = 6, 3, 4
ROW = np.arange(ROWS)[:, None]


@jax.custom_jvp
def masked_square(x, n):
    return jnp.where(n > 0, x * x, x)


masked_square.defjvp(lambda xs, ts: (masked_square(*xs), ts[0] * jnp.where(xs[1] > 0, xs[0], 3)))


@jax.custom_vjp
def not_linear(x, n):
    return x


def _not_linear(saved, g):
    return g * g + g / jnp.sqrt(1 + jnp.sum(g * g)) + saved[0] * (saved[1] > 1) * g, None


not_linear.defvjp(lambda x, n: (x, (x, n)), _not_linear)


@jax.custom_vjp
def own_gather(t, i):
    return t[i]


own_gather.defvjp(
    lambda t, i: (t[i], i), lambda i, g: (2 * jnp.zeros((ROWS, WIDTH)).at[i].add(g) ** 2, None)
)

# Each operation takes the ids, then its arrays. A table is [ROWS, WIDTH], rows are
# [COUNT, WIDTH], and a stack is [2, ROWS, WIDTH].
ANY_SHAPE = [
    lambda i, a, b: a * a,
    lambda i, a, b: a * b,
    lambda i, a, b: a + b,
    lambda i, a, b: a - 2 * b,
    lambda i, a, b: a / (2 + b * b),
    lambda i, a, b: 1 / (1 + a * a),
    lambda i, a, b: -a + 1,
    lambda i, a, b: jnp.tanh(a) * b.sum(),
    lambda i, a, b: a * b.mean(-1, keepdims=True),
    lambda i, a, b: a * b.mean(0),
    lambda i, a, b: jnp.where(b > 0.1, a, 0),
    lambda i, a, b: jnp.where(i[0] > 2, a, b),
    lambda i, a, b: a / jnp.sqrt(1 + jnp.sum(a * a, -1, keepdims=True)),
    lambda i, a, b: jax.nn.softmax(a, where=i[:WIDTH].reshape((1,) * (a.ndim - 1) + (-1,)) > 0),
    lambda i, a, b: jnp.cumsum(a[..., ::-1], -1),
    lambda i, a, b: jnp.concatenate([a[..., 1:], b[..., :1]], -1),
    lambda i, a, b: jnp.concatenate([a[..., ::2], jnp.zeros_like(a[..., :1])], -1),
    lambda i, a, b: a[..., i[:WIDTH] % WIDTH],
    lambda i, a, b: jnp.stack([a, b], -1).reshape(*a.shape[:-1], 2, WIDTH).sum(-2),
    lambda i, a, b: jnp.concatenate([a[1:], b[:1]]),
    lambda i, a, b: jnp.pad(a[..., :-1, :], [(0, 0)] * (a.ndim - 2) + [(1, 0), (0, 0)], "constant"),
    lambda i, a, b: a.at[1].set(0),
    lambda i, a, b: a.at[i[0]].set(b[1]),
    lambda i, a, b: a.at[i[1]].multiply(0.5),
    lambda i, a, b: lax.dynamic_update_slice_in_dim(a, b[:1], i[2], 0),
    lambda i, a, b: a * lax.stop_gradient(b),
    lambda i, a, b: (a * (1 + 2j) * b).real,
    lambda i, a, b: masked_square(a, i[0]),
    lambda i, a, b: not_linear(a, i[1]),
    lambda i, a, b: a @ jnp.tanh(b.reshape(-1, WIDTH)[:WIDTH]),
]
OPERATIONS = {
    ("table", "rows"): [
        lambda i, t: t[i],
        lambda i, t: t[i[::-1] // 2],
        lambda i, t: jnp.take(t, i, axis=0, mode="clip"),
        lambda i, t: jnp.take(t, i, axis=0, fill_value=0.5),
        lambda i, t: t.at[i, 1:2].get(mode="fill", fill_value=2) + t[i[0]][None],
        lambda i, t: t[i, i % WIDTH][:, None] * t[2][None],
        lambda i, t: t.at[i, i].get(mode="clip")[:, None] * t[i[1], 1] + jnp.zeros((1, WIDTH)),
        lambda i, t: jnp.take_along_axis(t, (i[:, None] + ROW[:WIDTH].T) % ROWS, 0),
        lambda i, t: t[jnp.stack([i, (i + 1) % ROWS, i // 3])].mean(0),
        lambda i, t: jax.vmap(lambda n: t[n])(i.astype(jnp.int8)),
        lambda i, t: jnp.concatenate([jnp.ones((1, WIDTH)), t])[i],
        lambda i, t: t[1:-1][i % COUNT],
        lambda i, t: t.ravel()[i][:, None] + t[i[:0]].sum(0)[None],
        lambda i, t: gradtx.lookup(t, jnp.stack([i, i // 2], 1) % ROWS - 1, combine="mean"),
        lambda i, t: own_gather(t, i),
    ],
    ("rows", "table"): [
        lambda i, x: jax.ops.segment_sum(x, i // 2, ROWS),
        lambda i, x: jnp.zeros((ROWS, WIDTH)).at[i].add(x).at[i[0]].add(x[1]),
        lambda i, x: jnp.pad(x[:1], ((2, ROWS - 3), (0, 0))),
        lambda i, x: lax.dynamic_update_slice_in_dim(jnp.zeros((ROWS, WIDTH)), x[:1], i[0], 0),
    ],
    ("stack", "rows"): [
        lambda i, s: s[i % 2, i],
        lambda i, s: s.at[i // 3, i, :1].get(mode="fill", fill_value=1) * s[1, 2][None],
        lambda i, s: jax.vmap(lambda t, n: t[n])(s, i.reshape(2, 2)).reshape(COUNT, WIDTH),
        lambda i, s: (
            jax.vmap(lambda t, n: t[n, ::-1][:, :1], (0, 1))(s, i.reshape(2, 2))
            .reshape(COUNT, 1)
            .repeat(WIDTH, 1)
        ),
        lambda i, s: s[:, i].sum(0),
        lambda i, s: jnp.take(s, i, axis=1, fill_value=0.5)[1],
        lambda i, s: s.reshape(-1, WIDTH)[i + ROWS],
    ],
    ("stack", "table"): [lambda i, s: s[1], lambda i, s: s[i[0] % 2], lambda i, s: s[i % 2][3]],
    ("table", "stack"): [
        lambda i, t: jnp.stack([t, -t * (ROW > 0)]),
        lambda i, t: t[None] * jnp.array([1.0, 2.0])[:, None, None],
    ],
}


def _scan(f, g):
    def run(i, pool):
        def body(x, ids):
            x = jnp.tanh(f(ids, {**pool, "rows": [*pool["rows"][1:], x]}))
            return x, x

        last, each = lax.scan(body, pool["rows"][-1], jnp.stack([i, i[::-1]]), reverse=f is g)
        return last + each[0]

    return run


def _carried_table(f, g):
    def run(i, pool):
        def body(t, ids):
            rows = f(ids, {**pool, "table": [*pool["table"][1:], t]})
            return t.at[ids].add(jnp.sin(rows)), rows

        return lax.scan(body, jnp.zeros((ROWS, WIDTH)), jnp.stack([i, i // 2]))[1].sum(0)

    return run


def _derivative(grad):
    def wrap(f, g):
        def run(i, pool):
            inner = lambda t: jnp.sin(f(i, {**pool, "table": [pool["table"][0], t]})).sum()  # noqa: E731
            return dense(grad(pool)(inner)(pool["table"][-1]))[i]

        return run

    return wrap


CONTROL = [
    lambda f, g: lambda i, pool: jax.jit(lambda x: f(i, {**pool, **x}))(_arrays(pool)),
    lambda f, g: lambda i, pool: jax.checkpoint(lambda x: f(i, {**pool, **x}))(_arrays(pool)),
    lambda f, g: lambda i, pool: lax.cond(i[0] > 2, lambda: f(i, pool), lambda: g(i, pool)),
    lambda f, g: lambda i, pool: lax.cond(i[1] > 1, lambda: f(i, pool), lambda: pool["rows"][0]),
    lambda f, g: lambda i, pool: jax.vmap(lambda i: f(i, pool))(jnp.stack([i, i // 2])).sum(0),
    _scan,
    _carried_table,
    _derivative(lambda pool: jax.grad),
    _derivative(lambda pool: pool["grad"]),
]


def _arrays(pool):
    return {kind: pool[kind] for kind in ("table", "rows", "stack")}


def generate(rng, length, nesting):
    """Returns a random function of the ids and a pool of arrays by kind, which gives rows."""

    def choose(items):
        return items[rng.integers(len(items))]

    def operand(kind):
        back = int(rng.geometric(0.6))
        return lambda pool: pool[kind][-min(back, len(pool[kind]))]

    def conversion(source, kind):
        operation, x = choose(OPERATIONS[source, kind]), operand(source)
        return kind, lambda i, pool: operation(i, x(pool))

    def statement():
        if (luck := rng.random()) < 0.12 and nesting:
            inner = (generate(rng, rng.integers(3), nesting - 1) for _ in range(2))
            return "rows", choose(CONTROL)(*inner)
        if luck < 0.45:
            return conversion(*choose(list(OPERATIONS)))
        kind, operation = choose([main, main, "table", "rows"]), choose(ANY_SHAPE)
        a, b = operand(kind), operand(kind)
        return kind, lambda i, pool: operation(i, a(pool), b(pool))

    main = choose(["table", "table", "stack"])
    statements = [*(statement() for _ in range(length)), conversion(main, "rows")]

    def run(i, pool):
        pool, before = {**pool, **jax.tree.map(lambda x: x, _arrays(pool))}, len(pool["rows"])
        for kind, compute in statements:
            pool[kind].append(compute(i, pool))
        return sum(pool["rows"][before:])

    return run


def interpret(program, *inputs):
    """Runs a jaxpr one operation at a time, which is far quicker than compiling it."""
    jaxpr = getattr(program, "jaxpr", program)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*getattr(program, "consts", ()), *inputs], strict=True))

    def read(atoms):
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for eqn in jaxpr.eqns:
        name, params, arrays = eqn.primitive.name, eqn.params, read(eqn.invars)
        if name == "scan":
            results = _interpret_scan(eqn, arrays)
        elif name == "cond":
            results = interpret(params["branches"][int(arrays[0])], *arrays[1:])
        elif name in ("jit", "remat2") or "call_jaxpr" in params:
            results = interpret(params.get("jaxpr") or params["call_jaxpr"], *arrays)
        else:
            results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(params))
            results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _interpret_scan(eqn, arrays):
    start, count = jax_internals.scan_arity(eqn)
    carry, xs, ys = arrays[start : start + count], arrays[start + count :], {}
    for n in sorted(range(eqn.params["length"]), reverse=eqn.params["reverse"]):
        each = (np.asarray(x)[n] for x in xs)
        results = interpret(eqn.params["jaxpr"], *arrays[:start], *carry, *each)
        carry, ys[n] = results[:count], results[count:]
    return [*carry, *map(np.stack, zip(*(ys[n] for n in sorted(ys)), strict=True))]


def with_numpy(grad):
    if not is_rows(grad):
        return grad
    ids, values = np.asarray(grad.indices), np.asarray(grad.values)
    table = np.zeros((np.prod(grad.num_rows), *values.shape[1:]))
    np.add.at(table, ids[ids != -1], values[ids != -1])
    return table.reshape(grad.shape)


def traced(f):
    def run(*arguments):
        program, shapes = jax.make_jaxpr(f, return_shape=True)(*arguments)
        results = interpret(program, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))

    return run


def read_rows(table, ids, bags):
    rows = indexing.gather(table, ids)
    return bags.pooled(ids, rows) if bags else rows


def check(seed):
    """Returns how the program was run, and whether any of its gradients was sparse."""
    rng = np.random.default_rng(seed)
    program = generate(rng, rng.integers(1, 7), 2)
    shapes = {"a": (ROWS,), "b": (ROWS,), "x": (COUNT,), "s": (2, ROWS)}
    params = {k: jnp.asarray(rng.normal(size=(*shape, WIDTH))) for k, shape in shapes.items()}
    stray = rng.random() < 0.2
    ids = jnp.asarray(rng.integers(-8 if stray else -1, ROWS + 2 * stray, COUNT), jnp.int32)

    def loss_with(grad):
        def loss(p, ids):
            pool = {"table": [p["a"], p["b"]], "rows": [p["x"]], "stack": [p["s"]], "grad": grad}
            rows = program(ids, pool)
            return jnp.sin(rows).sum(), rows

        return loss

    how = "jit" if seed % 40 == 0 else "eager" if seed % 8 == 1 else "traced"
    wrap = {"jit": jax.jit, "eager": lambda f: f, "traced": traced}[how]
    try:
        want = traced(jax.value_and_grad(loss_with(jax.grad), has_aux=True))(params, ids)
    except ValueError as error:
        assert "under vmap, the custom_vjp" in str(error)  # noqa: PT017
        return "JAX refuses it", False
    # JAX's gradient drops an id outside the table, and its second derivative reads the nearest row.
    inner = jax.grad if stray else gradtx.grad
    reader = read_rows if rng.random() < 0.5 else None
    # A threshold of 0 makes even these few ids be summed into a table once they outnumber its rows.
    with mock.patch.object(duplicates, "_NEGLIGIBLE", int(rng.choice([0, 2**18]))):
        ours = autodiff.differentiated(
            loss_with(inner), 0, True, True, lambda _, x: forward.plain_table(x, reader)
        )
        output, grads = wrap(ours)(params, ids)
    whole = {name: with_numpy(grad) for name, grad in grads.items()}
    for got, right in zip(*map(jax.tree.leaves, ((output, whole), want)), strict=True):
        scale = 1 + np.abs(np.nan_to_num(right)).max()
        np.testing.assert_allclose(got, right, rtol=0, atol=1e-9 * scale, err_msg=f"seed {seed}")
    return how, any(map(is_rows, grads.values()))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    gc.set_threshold(100_000, 50, 100)
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            counts[check(seed)] += 1
        except Exception as error:
            counts["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
        if seed % 1000 == 999:
            print(seed + 1, dict(counts), flush=True)
            jax.clear_caches()  # Each compiled program takes memory maps, which Linux limits.
    print(dict(counts))
    sys.exit(counts["failed"] > 0)
