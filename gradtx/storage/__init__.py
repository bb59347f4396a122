"""Storing slots and weights in 16 or 8 bits, with stochastic rounding."""
