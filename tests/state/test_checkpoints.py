import json
import subprocess
import sys

import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradtx as g
from tests.catalogue import build, name
from tests.recorded import DATA
from tests.runs import assert_close, run, tree
from tests.state import resume


@pytest.fixture(scope="module")
def step():
    return g.train_step(resume.loss, resume.TX, sparse=True)


def test_a_stored_sparse_and_narrow_run_of_format_1_resumes(step):
    like = {"halfway": resume.start(), "end": resume.start()["params"]}
    stored = serialization.from_bytes(like, (DATA / "run-1.msgpack").read_bytes())
    assert_close(resume.train(step, stored["halfway"], [3])["params"], stored["end"])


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


@pytest.mark.parametrize("code", STORED, ids=name)
def test_a_stored_state_of_format_1_resumes(code):
    tx, stored = build(code), STORED[code]
    state = serialization.from_state_dict(tx.init(stored["params"]), stored["state"])
    assert_close(run(tx, stored["params"], [tree(4)], state, value=1.0)[0], stored["end"])
