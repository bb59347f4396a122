import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest

from benchmarks.modes import Mode
from tests.devices import worker
from tests.runs import assert_close


@pytest.mark.slow
def test_two_processes_save_a_run_that_resumes_on_other_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {k: x for k, x in os.environ.items() if k != "XLA_FLAGS" and "proxy" not in k.lower()}
    command, root = [sys.executable, "-m", worker.__name__, address], Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, x, tmp_path / "run"], cwd=root, env=env) for x in "01"]
    try:
        assert [each.wait(timeout=240) for each in workers] == [0, 0]
    finally:
        for each in workers:
            each.kill()
    eight, one = Mode("rows", 8), Mode("replicated", 1)
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path / "run", worker.start(eight))
    got, want = (
        worker.train(eight, restored, range(2, 4)),
        worker.train(one, worker.start(one), range(4)),
    )
    assert got.params["table"].addressable_shards[0].data.shape == (worker.ROWS // 8, 8)
    assert_close(*jax.device_get([(x.params, x.opt_state) for x in (got, want)]))
