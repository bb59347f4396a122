import jax
import jax.numpy as jnp
import optax
import optimistix as optx

jax.config.update("jax_enable_x64", True)
traces = []


def bowl(y, target):
    traces.append(None)
    return jnp.sum((y["a"] - target) ** 2) + jnp.cosh(y["b"] - 1)


def solved(tx, target):
    solver = optx.BestSoFarMinimiser(optx.OptaxMinimiser(tx, rtol=1e-7, atol=1e-7))
    start = {"a": jnp.zeros(2), "b": 3.0}
    return optx.minimise(bowl, solver, start, target, max_steps=2000, throw=False)


target = jnp.array([0.5, -2.0])
for tx in (
    optax.adabelief(0.05),
    optax.chain(optax.clip(1.0), optax.sgd(optax.linear_schedule(0.1, 0.05, 100), 0.9)),
    optax.lbfgs(),
    optax.chain(optax.sgd(1.0), optax.scale_by_zoom_linesearch(15)),
):
    print(solved(tx, target).value)
print(jax.grad(lambda x: solved(optax.adam(0.05), x).value["a"].sum())(target))
for rate in 0.1, 0.05:
    before = len(traces)
    print(solved(optax.adam(jnp.array(rate)), target).value, float(len(traces) > before))
