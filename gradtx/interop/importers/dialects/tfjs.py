"""TensorFlow.js's optimizers, from ``getClassName`` and ``getConfig``."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects.base import REQUIRED, Dialect, Options
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.optimizers.rms import adadelta, adagrad, rmsprop
from gradtx.optimizers.sgd import sgd
from gradtx.schedules import inverse_time_schedule
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.adam_variants import scale_by_adamax
from gradtx.transforms.rms import scale_by_stddev
from gradtx.transforms.scale import scale_by_learning_rate, scale_by_schedule

_EPSILON = 1e-7
_MOMENTS = {"beta1": 0.9, "beta2": 0.999, "epsilon": _EPSILON}
_CLASS_OF_STAGE = {
    "scale_by_adam": "Adam",
    "scale_by_adamax": "Adamax",
    "scale_by_rms": "RMSProp",
    "scale_by_stddev": "RMSProp",
    "scale_by_rss": "Adagrad",
    "scale_by_adadelta": "Adadelta",
}


class TensorFlowJS(Dialect):
    name = "tfjs"
    defaults: ClassVar[dict[str, Options]] = {
        "SGD": {"learningRate": REQUIRED},
        "Momentum": {"learningRate": REQUIRED, "momentum": REQUIRED, "useNesterov": False},
        "Adam": {"learningRate": 1e-3, **_MOMENTS},
        "Adamax": {"learningRate": 2e-3, **_MOMENTS, "decay": 0.0},
        "RMSProp": {
            "learningRate": REQUIRED,
            "decay": 0.9,
            "momentum": 0.0,
            "epsilon": _EPSILON,
            "centered": False,
        },
        "Adagrad": {"learningRate": REQUIRED, "initialAccumulatorValue": 0.1},
        "Adadelta": {"learningRate": 1e-3, "rho": 0.95, "epsilon": _EPSILON},
    }
    ignored_keys = ("name",)

    def resolve_class(self, name: object) -> str:
        return super().resolve_class(
            re.sub("(?i)optimizer$", "", name) if isinstance(name, str) else name
        )

    def normalize(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        # A null epsilon means the backend's default.
        return {key: x for key, x in given.items() if (key, x) != ("epsilon", None)}

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        rate = options["learningRate"]
        if kind in ("SGD", "Momentum"):
            return [sgd(rate, options.get("momentum"), options.get("useNesterov", False))]
        if kind == "Adagrad":
            return [adagrad(rate, options["initialAccumulatorValue"], _EPSILON)]
        if kind == "RMSProp":
            eps, centered = options["epsilon"], options["centered"]
            tx = rmsprop(
                rate, options["decay"], eps, centered=centered, momentum=options["momentum"]
            )
            if centered and eps:
                raise _bug_error("centered RMSProp subtracts epsilon under the root", tx)
            return [tx]
        if kind == "Adadelta":
            raise _bug_error(
                "Adadelta divides by the mean square from before the gradient",
                adadelta(rate, options["rho"], options["epsilon"]),
            )
        step = scale_by_learning_rate(rate)
        moments = options["beta1"], options["beta2"], options["epsilon"]
        if kind == "Adam":
            return [scale_by_adam(*moments, global_step=True), step]
        decay = (
            [scale_by_schedule(inverse_time_schedule(1.0, options["decay"]))]
            if options["decay"]
            else []
        )
        return [scale_by_adamax(*moments, eps_in_max=False, global_step=True), *decay, step]

    def guess(self, outline: Outline) -> tuple[str, Options]:
        rule = outline.find(*_CLASS_OF_STAGE)
        kind = (
            _CLASS_OF_STAGE[rule.stage_name]
            if rule
            else "Momentum"
            if outline.find("trace")
            else "SGD"
        )
        rate, decay = outline.rate_and_decay()
        names = {
            "beta1": "b1",
            "beta2": "b2",
            "epsilon": "eps",
            "rho": "rho",
            "initialAccumulatorValue": "initial_accumulator_value",
        }
        return kind, {
            **{key: getattr(rule, field, None) for key, field in names.items()},
            "learningRate": rate,
            "decay": getattr(rule, "decay", decay),
            "momentum": outline.get("trace", "decay", 0.0),
            "useNesterov": outline.get("trace", "nesterov", False),
            "centered": isinstance(rule, scale_by_stddev),
        }


def _bug_error(bug: str, corrected: Transform) -> ValueError:
    return ValueError(
        f"TensorFlow.js's {bug}, a bug that gradtx does not reproduce. The corrected algorithm, "
        f"whose numbers differ, is gradtx.{corrected!r}."
    )
