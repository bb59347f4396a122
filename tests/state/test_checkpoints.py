import dataclasses
import json
import subprocess
import sys

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradtx as g
from tests.catalogue import from_source
from tests.recorded import DATA
from tests.runs import assert_close, run, tree
from tests.state import resume


@pytest.fixture(scope="module")
def step():
    return g.train_step(resume.loss, resume.TX, sparse=True)


@pytest.mark.slow
def test_a_stored_sparse_and_narrow_run_of_format_1_resumes():
    stored = serialization.msgpack_restore((DATA / "run-1.msgpack").read_bytes())
    params = jax.device_put(stored["halfway"]["params"])
    state, report = g.migrate(stored["halfway"]["state"], resume.TX, params)
    assert all("catch_up" in path for path in report.fresh + report.dropped)

    def as_it_was_trained(params, state, ids):
        grads = g.grad(lambda p: g.scale_loss(resume.TX, state, resume.loss(p, ids)))(params)
        # The run took its gradients at the stored rows, which is an error if gradtx can tell.
        grads["table"] = g.SparseRows(*grads["table"].flat(), len(params["table"]))
        return *g.apply_gradients(resume.TX, params, grads, state), None

    end = resume.train(jax.jit(as_it_was_trained), {"params": params, "state": state}, [3])
    assert_close(end["params"], stored["end"])


def replayed_in_numpy(table, state):
    """Applies each row's missed steps of AdamW, one at a time."""
    mu, nu = (state["scale_by_adam"][name]["t"].astype(float) for name in ("mu", "nu"))
    for step in range(700):
        missed = (state["catch_up"]["last_step"]["t"] <= step)[:, None]
        mu, nu = np.where(missed, 0.9 * mu, mu), np.where(missed, 0.999 * nu, nu)
        root = np.sqrt(nu / (1 - 0.999 ** (step + 1)))
        direction = mu / (1 - 0.9 ** (step + 1)) / (root + 1e-8) + 0.1 * table
        table = table - missed * 0.005 * (1 + np.cos(np.pi * step / 900)) * direction
    return table


@pytest.mark.slow
def test_flush_converts_rows_that_have_lagged_for_hundreds_of_steps_in_format_1():
    stored = serialization.msgpack_restore((DATA / "lagging-1.msgpack").read_bytes())
    tx = g.adamw(g.cosine_decay_schedule(0.01, 900), weight_decay=0.1, catch_up=True)
    params, old = stored["params"], stored["state"]
    with pytest.raises(ValueError, match=r"gradtx\.migrate"):
        tx.update(params, old, params)
    with pytest.raises(ValueError, match=r"params, state = gradtx\.flush\(tx, params, "):
        g.migrate(old, tx, params)
    flushed, state = g.flush(tx, params, old)
    want = replayed_in_numpy(params["t"], old)
    assert_close(flushed["t"], want)
    # Format 1's own flush read the schedule at only 12 points.
    assert np.abs(flushed["t"] - want).max() < np.abs(stored["flushed"]["t"] - want).max()
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
    assert_close(g.flush(tx, flushed, state), (flushed, state), 0)


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_is_the_same_bit_for_bit(step, tmp_path):
    halfway = resume.start()
    halfway["state"] = g.set_hyperparams(resume.TX, halfway["state"], momentum=0.5)
    halfway = resume.train(step, halfway, range(3))
    (tmp_path / "tx.json").write_text(json.dumps(g.to_config(resume.TX)))
    (tmp_path / "flax").write_bytes(serialization.to_bytes(halfway))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", halfway)
    command = [sys.executable, "-m", "tests.state.resume", tmp_path]
    subprocess.run(command, check=True, cwd=DATA.parents[1])
    want = serialization.to_bytes(resume.train(step, halfway, range(3, 8)))
    assert (tmp_path / "orbax.end").read_bytes() == (tmp_path / "flax.end").read_bytes() == want


STORED = serialization.msgpack_restore((DATA / "states-1.msgpack").read_bytes())


@pytest.mark.exhaustive
@pytest.mark.parametrize("code", STORED, ids=lambda code: code.split("(")[0])
def test_a_stored_state_of_format_1_resumes(code):
    tx, stored = from_source(code), STORED[code]
    if "int8" in code:  # Quantizing the moments again would change them.
        tx = dataclasses.replace(tx, state_dtype=None)
    if "catch_up" in stored["state"] or "state_dtype" in code:
        state, _ = g.migrate(stored["state"], tx, stored["params"])
    else:
        state = serialization.from_state_dict(tx.init(stored["params"]), stored["state"])
    assert_close(run(tx, stored["params"], [tree(4)], state, value=1.0)[0], stored["end"])
