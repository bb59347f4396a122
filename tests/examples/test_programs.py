import re
import shutil

import jax
import numpy as np
import pytest

import gradtx
from benchmarks.dlrm import with_optax
from gradtx.examples import (
    classifier,
    dlrm,
    fine_tune,
    million_rows,
    minilm,
    movielens,
    recommender,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")


def figures(capsys, *flags):
    recommender.main([*map(str, flags)])
    lines = re.findall(r"^  (\w+ \w+) +(\S+)$", capsys.readouterr().out, re.MULTILINE)
    return {name: float(x) for name, x in lines}


@pytest.mark.slow
def test_the_recommender_reaches_its_target_and_draws_its_curve(capsys, tmp_path):
    got = figures(capsys, "--plot", tmp_path / "curve.png")
    assert got["this model"] <= 0.875 < got["biases only"] < got["mean rating"]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_recommender_says_which_back_end_it_trains_on(capsys, monkeypatch):
    recommender.main(["--epochs", "1"])
    out = capsys.readouterr().out
    assert bool(re.search("native +all +one fused kernel", out)) == bool(shutil.which("c++"))
    assert re.search("sparse +movies/bias, movies/factors", out)
    monkeypatch.setenv("GRADTX_FUSED", "0")
    recommender.main(["--epochs", "1"])
    out = capsys.readouterr().out
    assert re.search("XLA +all +GRADTX_FUSED=0 turns native kernels off", out)
    assert "fused kernel" not in out


@pytest.mark.slow
def test_the_recommender_gives_the_dense_runs_rmse_on_any_tables_and_devices(capsys, monkeypatch):
    def rmse(*flags):
        return figures(capsys, "--epochs", 1, *flags)["this model"]

    sparse, dense = rmse(), rmse("--dense")
    assert rmse("--table-rows", 50_000, "--devices", 4) == sparse
    monkeypatch.setitem(
        recommender.OPTIMIZERS, "adam", (lambda x: gradtx.lazy(gradtx.adam(x)), 5e-3)
    )
    assert abs(sparse - dense) <= 0.0001 < abs(rmse() - dense)


@pytest.mark.slow
def test_the_dlrm_follows_optaxs_curve_to_its_target(capsys):
    curves = []
    for trainer in dlrm.with_gradtx, with_optax:
        dlrm.main(["--hashed-rows", "20000"], trainer)
        out = capsys.readouterr().out
        assert "Reached 0.55" in out
        curves.append([float(x) for x in re.findall(r"held-out loss (\S+)", out)])
    np.testing.assert_allclose(*curves, atol=3e-4)


@pytest.mark.parametrize("name", recommender.OPTIMIZERS)
def test_each_optimizer_can_be_chosen_and_takes_sparse_steps(name):
    tx = recommender.make_optimizer(recommender.make_parser().parse_args(["--optimizer", name]))
    assert type(tx).__name__ == name
    ids = np.arange(4, dtype=np.int32)
    tables, ids = recommender.make_tables(ids, 10_000, np.random.default_rng(0))
    state = gradtx.TrainState.create(params={"users": tables, "movies": tables}, tx=tx)
    batch = movielens.Ratings(ids, ids, np.ones(4, np.float32))
    steps = state.summary(recommender.loss, batch, 3.5).steps
    assert [step.sparse for step in steps.values()] == [True] * 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--table-rows", "100"], "at least 9066"),
        (["--devices", "3"], "must divide the batch"),
        (["--devices", "16"], "finds only 8"),
        (["--epochs", "0"], "at least 1"),
        (["--learning-rate", "-1"], "learning_rate must be"),
        (["--plot", "nowhere/curve.png"], "does not exist"),
        (["--plot", "curve.txt"], "must end in"),
    ],
)
def test_a_bad_flag_is_refused_before_training(flags, message, capsys):
    with pytest.raises(SystemExit):
        recommender.main(flags)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_comparison_trains_the_same_model_twice_and_draws_both_curves(capsys, tmp_path):
    million_rows.main(["--rows", "50000", "--steps", "200", "--plot", str(tmp_path / "both.png")])
    out = capsys.readouterr().out
    dense, sparse = np.reshape([*map(float, re.findall(r"RMSE (\S+)", out))], (2, -1))
    assert dense[-1] < dense[0] - 0.05
    np.testing.assert_allclose(sparse, dense, atol=1e-4)
    assert float(re.search(r"is (\S+)% of", out)[1]) < 0.02
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def pretrained():
    try:
        return minilm.load()
    except OSError as error:
        pytest.skip(f"{minilm.NAME} cannot be downloaded: {error}")


@pytest.mark.slow
def test_minilm_gives_the_vector_that_its_onnx_export_does(pretrained):
    ids = pretrained.tokenize(["The Silence of the Lambs"], 12)
    got = jax.jit(minilm.encode, static_argnums=1)(pretrained.weights, pretrained.heads, ids)
    # From Xenova/all-MiniLM-L6-v2 on onnxruntime 1.32.0.
    want = [-0.45523044, 0.10019068, -0.15089951, 0.50520694, -0.11680506]
    np.testing.assert_allclose(got[0, :5], want, atol=2e-5)


@pytest.mark.slow
def test_fine_tuning_with_half_the_state_follows_the_dense_run(pretrained, capsys, monkeypatch):
    layers = pretrained.weights["encoder"]["layer"]
    one_layer = {**pretrained.weights, "encoder": {"layer": {"0": layers["0"]}}}
    monkeypatch.setattr(minilm, "load", lambda name: pretrained._replace(weights=one_layer))
    fine_tune.main(["--steps", "40"])
    found = re.findall(r"(\S+) to (\S+) .* (\S+) MB", capsys.readouterr().out)
    (first, dense, dense_size), (_, lean, lean_size) = np.array(found, float)
    assert abs(lean - dense) <= 0.0002 < (first - dense) / 5
    assert lean_size < 0.52 * dense_size


def test_a_folder_with_no_model_is_refused_with_the_files_that_it_needs(tmp_path):
    with pytest.raises(SystemExit, match=r"a folder with config\.json, model\.safetensors"):
        fine_tune.main(["--model", str(tmp_path)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_classifier_reaches_96_percent(dtype, capsys):
    classifier.main(["--dtype", dtype])
    assert float(re.search(r"accuracy (\S+)%", capsys.readouterr().out)[1]) >= 96
