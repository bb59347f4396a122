"""What each ``state_dtype`` does to the two examples and to a transformer, over three seeds."""

import argparse
import contextlib
import io
from dataclasses import replace

import gradtx
from benchmarks import ranking
from gradtx.examples import classifier, recommender

SEEDS = 0, 1, 2


def rmse(dtype: str, seed: int) -> float:
    options = argparse.Namespace(seed=seed, epochs=20, dense=False, devices=1)
    tx = gradtx.adam(5e-3, state_dtype=dtype)
    with contextlib.redirect_stderr(io.StringIO()):  # The progress bar.
        return recommender.train(tx, *recommender.make_model(None, seed), options)[0][-1]


def transformer_loss(dtype: str, seed: int) -> float:
    """The ranking's AdamW run."""
    rate, build = ranking.OPTIMIZERS["AdamW"]
    run = ranking.train(lambda lr: replace(build(lr), state_dtype=dtype), rate, 400, seed)
    return run.losses[-1]


def main() -> None:
    print(
        "state_dtype | recommender's RMSE | classifier's accuracy: SGD | Adam | transformer's loss"
    )
    for dtype in "float32", "bfloat16", "float16", "int8":
        rate = gradtx.inverse_time_schedule(0.05, 1e-3)
        sgd = gradtx.sgd(rate, 0.9, lr_in_trace=True, state_dtype=dtype)
        cells = [", ".join(f"{rmse(dtype, seed):.4f}" for seed in SEEDS)]
        for tx in sgd, gradtx.adam(1e-3, state_dtype=dtype):
            cells.append(", ".join(f"{classifier.train(tx, 'float32', 40, x):.1%}" for x in SEEDS))
        cells.append(", ".join(f"{transformer_loss(dtype, seed):.3f}" for seed in SEEDS))
        print(dtype, *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
