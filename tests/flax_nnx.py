"""Flax's NNX imports private parts of JAX, so a new JAX can break it until Flax follows."""

import jax
import pytest

try:
    from flax import nnx
except ImportError as error:
    if jax.__version_info__ < (0, 12, 2):  # So that CI's oldest end always tests it.
        raise
    nnx, _cause = None, error


def import_nnx():
    """The module. The calling test is skipped if Flax itself fails to import it."""
    return nnx or pytest.skip(
        f"flax.nnx does not import on JAX {jax.__version__}: {_cause}", allow_module_level=True
    )
