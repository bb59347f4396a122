"""The code behind ``gradtx.nnx``. No other folder imports Flax."""
