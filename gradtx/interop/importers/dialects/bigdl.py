"""BigDL's Adam, from its constructor's arguments or its table of hyperparameters."""

from collections.abc import Sequence
from typing import ClassVar

from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects.base import Dialect, Options
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.schedules import inverse_time_schedule
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.scale import scale_by_learning_rate, scale_by_schedule

_ADAM = {
    "learningRate": 1e-3,
    "learningRateDecay": 0.0,
    "beta1": 0.9,
    "beta2": 0.999,
    "Epsilon": 1e-8,
}


class BigDL(Dialect):
    name = "bigdl"
    defaults: ClassVar[dict[str, Options]] = {"Adam": _ADAM}
    ignored_keys = "name", "bigdl_type"
    unsupported = "Adadelta", "Adagrad", "Adamax", "Ftrl", "LBFGS", "LarsSGD", "RMSprop", "SGD"

    def resolve_key(self, key: str) -> str:
        # BigDL's table of hyperparameters writes "epsilon", and its Python constructor writes
        # "learningrate_decay".
        return next((x for x in _ADAM if x.lower() == str(key).lower().replace("_", "")), key)

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        decay = options["learningRateDecay"]
        moments = options["beta1"], options["beta2"], options["Epsilon"]
        return [
            scale_by_adam(*moments, eps_hat=True, global_step=True),
            *([scale_by_schedule(inverse_time_schedule(1.0, decay))] if decay else []),
            scale_by_learning_rate(options["learningRate"]),
        ]

    def guess(self, outline: Outline) -> tuple[str, Options]:
        rule = outline.find("scale_by_adam") or scale_by_adam()
        values = *outline.rate_and_decay(), rule.b1, rule.b2, rule.eps
        return "Adam", dict(zip(_ADAM, values, strict=True))
