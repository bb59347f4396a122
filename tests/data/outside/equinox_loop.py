import io

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

model = eqx.nn.MLP(2, "scalar", 8, 2, key=jax.random.key(0))
xs = jax.random.normal(jax.random.key(1), (32, 2))
params = eqx.filter(model, eqx.is_array)
labels = jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "vector", params)
groups = {"matrix": optax.adamw(optax.cosine_decay_schedule(0.01, 20)), "vector": optax.sgd(0.1)}
tx = optax.chain(optax.clip_by_global_norm(1.0), optax.multi_transform(groups, lambda _: labels))


@eqx.filter_jit(donate="all")
def step(model, state):
    def loss(model):
        return optax.huber_loss(jax.vmap(model)(xs), jnp.sin(xs).sum(1)).mean()

    value, grads = eqx.filter_value_and_grad(loss)(model)
    updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
    return eqx.apply_updates(model, updates), state, value


state = tx.init(params)
for _ in range(10):
    model, state, value = step(model, state)
    eqx.tree_serialise_leaves(file := io.BytesIO(), state)
    state = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), state)
    print(value, float(len(file.getvalue())))
