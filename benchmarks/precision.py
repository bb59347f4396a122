"""What each ``state_dtype`` does to the quality of the two examples, over three seeds."""

import argparse
import contextlib
import io

import gradtx
from gradtx.examples import classifier, recommender

SEEDS = 0, 1, 2


def rmse(dtype: str, seed: int) -> float:
    options = argparse.Namespace(seed=seed, epochs=20, dense=False, devices=1)
    tx = gradtx.adam(5e-3, state_dtype=dtype)
    with contextlib.redirect_stderr(io.StringIO()):  # The progress bar.
        return recommender.train(tx, *recommender.make_model(None, seed), options)[0][-1]


def main() -> None:
    print("state_dtype | recommender's RMSE | classifier's accuracy: SGD | Adam")
    for dtype in "float32", "bfloat16", "float16", "int8":
        rate = gradtx.inverse_time_schedule(0.05, 1e-3)
        sgd = gradtx.sgd(rate, 0.9, lr_in_trace=True, state_dtype=dtype)
        cells = [", ".join(f"{rmse(dtype, seed):.4f}" for seed in SEEDS)]
        for tx in sgd, gradtx.adam(1e-3, state_dtype=dtype):
            cells.append(", ".join(f"{classifier.train(tx, 'float32', 40, x):.1%}" for x in SEEDS))
        print(dtype, *cells, sep=" | ")


if __name__ == "__main__":
    main()
