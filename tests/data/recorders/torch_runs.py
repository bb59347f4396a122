"""Records ``torch_runs.json``: PyTorch runs that are saved halfway, and their next 20 steps.

usage: python tests/data/recorders/torch_runs.py
"""

import json
from pathlib import Path

import numpy as np

SHAPES = {"dense/kernel": (3, 4), "dense/bias": (3,), "conv/kernel": (2, 3, 2), "table": (5, 2)}
BEFORE, AFTER = 7, 20


def gradient(name, step):
    """In PyTorch's layout. The bias misses a step, so that its count differs from the others'."""
    if name == "dense/bias" and step == 2:
        return None
    size = np.prod(SHAPES[name])
    waves = np.sin(np.arange(size) * 1.7 + step * (1 + np.arange(size) % 3) + len(name)) + 0.3
    return np.float32(waves * 0.5 ** (np.arange(size) % 4)).reshape(SHAPES[name])


def optimizers():
    yield "SGD", {"lr": 0.05}
    yield "SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}
    yield "SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "maximize": True}
    yield "Adam", {"lr": 0.05, "weight_decay": 0.1}
    yield "AdamW", {"lr": 0.05, "amsgrad": True, "betas": (0.8, 0.9)}
    yield "SparseAdam", {"lr": 0.05}
    yield "NAdam", {"lr": 0.05, "weight_decay": 0.1, "decoupled_weight_decay": True}
    yield "RAdam", {"lr": 0.05}
    yield "Adamax", {"lr": 0.05}
    yield "RMSprop", {"lr": 0.01}
    yield "RMSprop", {"lr": 0.01, "centered": True, "momentum": 0.5}
    yield "Adagrad", {"lr": 0.05, "lr_decay": 0.1}
    yield "Adadelta", {"lr": 2.0}
    yield "Rprop", {"lr": 0.05, "step_sizes": (0.001, 0.08)}
    yield "Adafactor", {"lr": 0.3, "weight_decay": 0.01}
    yield "Muon", {"lr": 0.02}
    yield "Muon", {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}


def schedulers(s):
    """Each with its optimizer, and the optimizer's steps for each of its own."""

    def warm_then(o, *later):
        parts = [s.LinearLR(o, 0.1, total_iters=5), *(build(o) for build in later)]
        return s.SequentialLR(o, parts, [5, 15][: len(later)])

    yield "AdamW", 1, lambda o: s.StepLR(o, 4, 0.5)
    yield "AdamW", 3, lambda o: s.StepLR(o, 2, 0.5)
    yield "SGD", 1, lambda o: s.MultiStepLR(o, [3, 12, 12, 20], 0.5)
    yield "AdamW", 1, lambda o: s.ExponentialLR(o, 0.9)
    yield "AdamW", 1, lambda o: s.LinearLR(o, 0.1, 0.8, 15)
    yield "AdamW", 1, lambda o: s.ConstantLR(o, 0.3, 12)
    yield "Adafactor", 1, lambda o: s.PolynomialLR(o, 22, 1.5)
    yield "AdamW", 1, lambda o: s.CosineAnnealingLR(o, 11, 0.004)
    yield "AdamW", 1, lambda o: s.CosineAnnealingWarmRestarts(o, 3, 2, 0.004)
    yield "AdamW", 2, lambda o: s.CosineAnnealingWarmRestarts(o, 4)
    yield "AdamW", 1, lambda o: s.OneCycleLR(o, [0.1, 0.03], total_steps=28, pct_start=0.45)
    yield "NAdam", 1, lambda o: s.OneCycleLR(o, 0.1, total_steps=28, three_phase=True)
    yield "SGD", 1, lambda o: s.OneCycleLR(o, 0.1, total_steps=28, anneal_strategy="linear")
    yield "AdamW", 1, lambda o: warm_then(o, lambda o: s.CosineAnnealingLR(o, 30, 0.001))
    yield (
        "AdamW",
        1,
        lambda o: warm_then(
            o, lambda o: s.ConstantLR(o, 0.5, 4), lambda o: s.ExponentialLR(o, 0.8)
        ),
    )
    yield "AdamW", 1, lambda o: s.LambdaLR(o, lambda step: 1 / (1 + step))


def record(torch, kind, options, period=1, build=None):
    names = [x for x in SHAPES if kind not in ("Muon", "Adafactor") or x != "conv/kernel"]
    names = [x for x in names if kind != "Muon" or x != "dense/bias"]
    params = {x: torch.nn.Parameter(torch.tensor(gradient(x, 99))) for x in names}
    groups = [{"params": list(params.values())[:-1]}, {"params": [params["table"]], "lr": 0.02}]
    optimizer = getattr(torch.optim, kind)(groups, **options)
    scheduler = build and build(optimizer)

    def plain(data):
        return json.loads(json.dumps(data, default=lambda x: x.tolist()))

    run = {"class_name": kind, "names": names, "after": {}}
    for step in range(BEFORE + AFTER):
        if step == BEFORE:
            run |= plain({"params": params, "state_dict": optimizer.state_dict()})
            if scheduler:
                run["scheduler"] = {
                    "class_name": type(scheduler).__name__,
                    "config": plain(scheduler.state_dict()),
                    **({"steps_per_epoch": period} if period > 1 or kind == "SGD" else {}),
                }
        for name, param in params.items():
            param.grad = None if (x := gradient(name, step)) is None else torch.tensor(x)
            if kind == "SparseAdam" and param.grad is not None:
                param.grad = param.grad.to_sparse()
        optimizer.step()
        if scheduler and (step + 1) % period == 0:
            scheduler.step()
        if (done := step + 1 - BEFORE) in (1, AFTER // 2, AFTER):
            run["after"][done] = plain(params)
    return run


if __name__ == "__main__":
    import torch

    runs = [record(torch, *each) for each in optimizers()]
    for kind, period, build in schedulers(torch.optim.lr_scheduler):
        options = {"lr": 0.05, **({"momentum": 0.9} if kind == "SGD" else {})}
        runs.append(record(torch, kind, options, period, build))
    text = json.dumps(
        {"source": f"torch {torch.__version__}", "cases": runs}, separators=(",", ":")
    )
    (Path(__file__).parents[1] / "torch_runs.json").write_text(text + "\n")
