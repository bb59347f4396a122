"""The cache of built kernels, used by several processes."""

import os
import subprocess
import sys

import pytest

STEP = """
import gradtx, jax.numpy as jnp
tx, params = gradtx.sgd(0.5, 0.9), jnp.ones(2)
print(gradtx.apply_gradients(tx, params, params, tx.init(params), fused=True)[0])
"""


def steps_at_once(count, cache, **variables):
    env = {**os.environ, "GRADTX_CACHE_DIR": str(cache), **variables}
    command = [sys.executable, "-c", STEP]
    processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(count)]
    assert [process.communicate()[0] for process in processes] == [b"[0.5 0.5]\n"] * count
    return {file.name: file.stat().st_mtime_ns for file in cache.glob("*.so")}


@pytest.mark.slow
def test_builds_are_shared_reused_repaired_and_kept_apart_by_compiler(tmp_path):
    cache = tmp_path / "a folder's name, é"
    built = steps_at_once(2, cache)
    assert len(built) == 2
    assert cache.stat().st_mode & 0o777 == 0o700
    assert steps_at_once(1, cache) == built

    for file in cache.glob("*.so"):
        os.truncate(file, file.stat().st_size // 2)
    assert steps_at_once(1, cache).keys() == built.keys()
    assert len(steps_at_once(1, cache, CXX="c++ -DANOTHER")) == 4
    assert not [path for path in cache.iterdir() if path.is_dir()]
