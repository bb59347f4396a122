"""A compiler that hangs or fails, or a full disk, costs a step its kernels and nothing more."""

import errno
import os
import select
from pathlib import Path

import jax.numpy as jnp
import pytest

import gradtx as g
from gradtx.backends.native import compiler, kernel_step

pytestmark = pytest.mark.slow

TX = g.sgd(0.5, 0.9)


@pytest.fixture
def use_compiler(tmp_path, monkeypatch):
    """Puts shell code before the real compiler. Returns a function that counts its starts."""

    def use(code):
        script, log = tmp_path / "c++", tmp_path / "log"
        script.write_text(f'#!/bin/sh\ncd {tmp_path}\necho >> log\n{code}\nexec c++ "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))
        monkeypatch.setenv("GRADTX_CACHE_DIR", str(tmp_path / "cache"))
        return lambda: len(log.read_text())

    return use


def step(size=2, **options):
    """An eager step. A size that no other test uses keeps it from reusing a compiled one."""
    params = jnp.ones(size)
    assert (g.apply_gradients(TX, params, params, TX.init(params), **options)[0] == 0.5).all()


def backend():
    return g.summary(TX, {"w": jnp.ones(2)}).backends["w"]


@pytest.mark.parametrize("hang", ["sleep 600", "exit 0"])
def test_a_compiler_that_hangs_is_ended_once_with_its_children(
    hang, use_compiler, tmp_path, monkeypatch
):
    assert compiler._TIME_LIMIT < 60
    monkeypatch.setattr(compiler, "_TIME_LIMIT", 1)
    os.mkfifo(tmp_path / "held")
    held = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    starts = use_compiler(f"sleep 600 3> held &\n{hang}")
    for _ in range(5):
        step()
    with pytest.raises(ValueError, match=r"did not finish in 1 seconds\. Name another in CXX"):
        step(fused=True)
    assert starts() == 1
    assert select.select([held], [], [], 30)[0], "the child still holds its end of the pipe"
    os.close(held)
    monkeypatch.undo()
    step(fused=True)


@pytest.mark.parametrize("pattern", ["*-dM*", "*-shared*"])
def test_the_step_after_a_failed_build_tries_again(pattern, use_compiler, tmp_path):
    use_compiler(f'case "$*" in {pattern}) [ -e mended ] || exit 1;; esac')
    assert backend().name == "XLA"
    (tmp_path / "mended").touch()
    assert backend().name == "native"


def test_a_compiler_that_always_fails_is_seldom_started(use_compiler, tmp_path):
    starts = use_compiler("[ -e mended ] || exit 1")
    for _ in range(60):
        step()
    assert starts() == 4
    (tmp_path / "mended").touch()
    step(fused=True)


def test_a_kernel_that_always_fails_is_seldom_traced(use_compiler, monkeypatch):
    use_compiler('case "$*" in *-shared*) [ -e runtime ] && exit 1; touch runtime;; esac')
    traces, run = [], kernel_step.run
    monkeypatch.setattr(kernel_step, "run", lambda *x, **k: traces.append(0) or run(*x, **k))
    for _ in range(60):
        step(7919)
    assert len(traces) == 4


@pytest.mark.parametrize("who", ["compiler", "python"])
def test_a_full_disk_is_named_and_freeing_space_mends_it(who, use_compiler, tmp_path):
    def write_text(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    message = r"ld: final link failed: No space left on device\ncollect2: error: ld returned 1"
    use_compiler(f'[ -e full ] && case "$*" in *-shared*) printf "{message}" >&2; exit 1;; esac')
    with pytest.MonkeyPatch.context() as patch:
        (tmp_path / "full").touch()
        if who == "python":
            patch.setattr(Path, "write_text", write_text)
        step()
        with pytest.raises(ValueError, match=r"the disk of the kernel cache .* is full.*Free some"):
            step(fused=True)
    (tmp_path / "full").unlink()
    step(fused=True)
