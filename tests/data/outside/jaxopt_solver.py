import jax.numpy as jnp
import jaxopt
import optax

solver = jaxopt.OptaxSolver(
    lambda x: jnp.sum((x - jnp.arange(3)) ** 4), optax.adam(0.1), maxiter=50
)
x, state = solver.run(jnp.full(3, 0.5))
print(x, state.internal_state[0].mu)
