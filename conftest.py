"""Settings for the tests and for the examples in docstrings."""

import chex
import jax
import pytest

chex.set_n_cpu_devices(8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Only LLVM's optimizations: the compiled program's buffers are the same, and compiling is faster.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def standard_promotion():
    """For tests that run other libraries' code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
