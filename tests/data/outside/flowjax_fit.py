import jax
from flowjax.distributions import Normal
from flowjax.flows import masked_autoregressive_flow
from flowjax.train import fit_to_data

key = jax.random.key(0)
flow = masked_autoregressive_flow(key, base_dist=Normal(jax.numpy.zeros(2)), flow_layers=2)
xs = jax.random.normal(key, (200, 2)) ** 3
print(fit_to_data(key, flow, xs, max_epochs=5, show_progress=False)[1])
