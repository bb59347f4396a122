import jax
import jax.numpy as jnp
from evosax.algorithms import Open_ES

search, key = Open_ES(population_size=16, solution=jnp.zeros(3)), jax.random.key(0)
settings = search.default_params
state = search.init(key, jnp.ones(3), settings)
for key in jax.random.split(key, 10):  # noqa: B020
    population, state = search.ask(key, state, settings)
    state, _ = search.tell(key, population, jnp.sum(population**2, 1), state, settings)
print(state.mean)
