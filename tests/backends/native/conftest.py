import shutil
import sys

import pytest


@pytest.fixture(autouse=True)
def _needs_a_compiler(monkeypatch):
    """Skips the test without a compiler. In CI, ``.ci/run`` makes sure that there is one."""
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("Native kernels need Linux and a C++ compiler.")
    monkeypatch.delenv("GRADTX_FUSED", raising=False)
