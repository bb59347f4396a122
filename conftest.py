"""Settings for the tests and for the examples in docstrings."""

import gc
import itertools
import os
from pathlib import Path

import chex
import jax
import pytest

# Before any of its files is collected for doctests, which would otherwise import that file twice.
import gradtx  # noqa: F401

os.environ.setdefault("GRADTX_CACHE_DIR", str(Path(__file__).parent / "build" / "kernels"))
chex.set_n_cpu_devices(8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Only LLVM's optimizations: the compiled program's buffers are the same, and compiling is faster.
jax.config.update("jax_disable_most_optimizations", True)


def pytest_ignore_collect(collection_path):
    if collection_path.stem != "nnx":
        return None
    from tests.flax_nnx import nnx

    return True if nnx is None else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives each case of a test its tier, before `-m` selects from them."""
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        for index, case in enumerate(cases):
            if marker := case.get_closest_marker("exhaustive"):
                is_quick = case.callspec.id in marker.args if marker.args else index == 0
                if not is_quick:
                    case.add_marker("slow")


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
    """Each takes memory maps, of which Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


def pytest_collection_finish():
    # Tracing makes many short-lived objects, and each full collection would walk all of JAX.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
