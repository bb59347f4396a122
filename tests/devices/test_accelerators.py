"""Lowering for hardware that need not be present."""

import contextlib

import jax
import numpy as np
import pytest

import gradtx as g
from tests.catalogue import TRANSFORMS, build, name
from tests.runs import abstract

CODES = [x for x in TRANSFORMS if name(x) != "scale_by_muon"] + ["adam(0.1, state_dtype='int8')"]


@pytest.mark.parametrize("code", CODES, ids=name)
def test_the_dense_and_the_sparse_step_lower_for_tpu_and_gpu(code):
    tx, params = build(code), {"table": abstract(9, 8), "bias": abstract(8)}
    for sparse in False, True:
        if sparse and name(code) == "MultiSteps":
            tx = g.MultiSteps(tx.opt, 2, max_rows={"table": 4})
        step = g.train_step(lambda p, ids: (p["table"][ids] @ p["bias"]).sum(), tx, sparse=sparse)
        export = jax.export.export(step, platforms=["tpu", "cuda"])
        with _unless_it_refuses_rows():
            exported = export(params, jax.eval_shape(tx.init, params), abstract(4, dtype=np.int32))
            assert exported.platforms == ("tpu", "cuda")


@contextlib.contextmanager
def _unless_it_refuses_rows():
    try:
        yield
    except TypeError as error:
        if "'table' has a SparseRows gradient" not in str(error):
            raise
