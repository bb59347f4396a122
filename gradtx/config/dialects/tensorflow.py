"""TensorFlow's raw training ops, and two classes of ``tf.compat.v1.train``.

An op's config holds its scalar inputs and its attributes. Slots start at zero unless it has
``initial_accumulator_value``. A dense op and its sparse twin are the same optimizer here.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.config.dialects.base import REQUIRED, Dialect, Options, unsupported
from gradtx.config.dialects.outline import Outline
from gradtx.config.typed import as_typed
from gradtx.core.spec.fields import as_number
from gradtx.core.transformation import Transform
from gradtx.optimizers.rms import rmsprop
from gradtx.optimizers.sgd import sgd
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.proximal import ftrl
from gradtx.transforms.rms import scale_by_rss
from gradtx.transforms.scale import scale_by_learning_rate

_START = "initial_accumulator_value"


def _inputs(*names: str) -> Options:
    return dict.fromkeys(("lr", *names), REQUIRED)


_RMSPROP = {**_inputs("rho", "momentum", "epsilon"), _START: 0.0}
_MOMENTUM = {**_inputs("momentum"), "use_nesterov": False}
_FTRL = {**_inputs("l1", "l2", "lr_power"), "multiply_linear_by_lr": False, _START: 0.0}
_TWINS = {
    "RMSProp": _RMSPROP,
    "CenteredRMSProp": _RMSPROP,
    "Momentum": _MOMENTUM,
    "KerasMomentum": _MOMENTUM,
    "AdagradV2": {**_inputs("epsilon"), "update_slots": True, _START: 0.0},
    "Ftrl": _FTRL,
    "FtrlV2": {**_FTRL, "l2_shrinkage": REQUIRED},
}

_OTHER_OPS = (
    *("AdaMax", "Adadelta", "Adagrad", "AdagradDA", "AdamWithAmsgrad", "AddSign"),
    *("GradientDescent", "PowerSign", "ProximalAdagrad", "ProximalGradientDescent"),
)


class TensorFlow(Dialect):
    name = "tensorflow"
    defaults: ClassVar[dict[str, Options]] = {
        **{f"Resource{form}Apply{op}": x for op, x in _TWINS.items() for form in ("", "Sparse")},
        "ResourceApplyAdam": {**_inputs("beta1", "beta2", "epsilon"), "use_nesterov": False},
        "MomentumOptimizer": {
            "learning_rate": REQUIRED,
            "momentum": REQUIRED,
            "use_nesterov": False,
        },
        "RMSPropOptimizer": {
            "learning_rate": REQUIRED,
            "decay": 0.9,
            "momentum": 0.0,
            "epsilon": 1e-10,
            "centered": False,
        },
    }
    inert = "use_locking", "Tindices", "T", "name"
    unsupported = (
        *(f"Resource{form}Apply{op}" for op in _OTHER_OPS for form in ("", "Sparse")),
        *(f"{x}Optimizer" for x in ("Adadelta", "Adagrad", "Adam", "Ftrl", "GradientDescent")),
    )

    def prepared(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adam's two powers are the run's step count, and not a part of the optimizer."""
        powers = ("beta1_power", "beta2_power") if kind == "ResourceApplyAdam" else ()
        for key in (x for x in powers if {x, x[:5]} <= given.keys()):
            power, beta = (as_number(as_typed(given[x], x), x) for x in (key, key[:5]))
            if not math.isclose(power, beta, rel_tol=1e-6):
                warnings.warn(
                    f"{key}={power} is from a later step, and a new state starts at the first. To "
                    "go on from there, set its count and moments with gradtx.tree.set.",
                    stacklevel=5,
                )
                break
        return {key: x for key, x in given.items() if key not in powers}

    def freezes_rows(self, kind: str, options: Options) -> bool:
        return not kind.startswith("ResourceApply")

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        c: Any = options
        rate = c.get("lr", c.get("learning_rate"))
        if "RMSProp" in kind:
            centered = c.get("centered", "Centered" in kind)
            decay, start = (
                c.get("rho", c.get("decay")),
                c.get(_START, 1.0),
            )  # The class starts at 1.
            return [
                rmsprop(rate, decay, c["epsilon"], start, centered=centered, momentum=c["momentum"])
            ]
        if "Momentum" in kind:
            return [sgd(rate, c["momentum"], c["use_nesterov"], lr_in_trace="Keras" in kind)]
        if "Ftrl" in kind:
            if c["multiply_linear_by_lr"]:
                raise unsupported(
                    "multiply_linear_by_lr", True, "At a constant rate, False is the same."
                )
            own = {key: c[key] for key in ("l1", "l2", "l2_shrinkage", _START) if key in c}
            return [ftrl(rate, learning_rate_power=c["lr_power"], **own)]
        if "Adagrad" in kind:
            if not c["update_slots"]:
                raise unsupported("update_slots", False)
            rule: Transform = scale_by_rss(c[_START], c["epsilon"], eps_in_sqrt=False)
        else:
            ahead = c["use_nesterov"]
            rule = scale_by_adam(
                c["beta1"],
                c["beta2"],
                c["epsilon"],
                eps_hat=True,
                nesterov=ahead,
                debias_ahead=not ahead,
            )
        return [rule, scale_by_learning_rate(rate)]

    def guess(self, outline: Outline) -> tuple[str, Options]:
        ops = {
            "scale_by_rms": "RMSProp",
            "scale_by_stddev": "CenteredRMSProp",
            "scale_by_rss": "AdagradV2",
            "scale_by_adam": "Adam",
            "ftrl": "FtrlV2" if outline.get("ftrl", "l2_shrinkage") else "Ftrl",
        }
        rule = outline.find(*ops)
        inside = outline.comes_before("scale_by_learning_rate", outline.find("trace"))
        op = ops[rule.stage_name] if rule else "KerasMomentum" if inside else "Momentum"
        names = {
            "rho": "decay",
            "epsilon": "eps",
            "beta1": "b1",
            "beta2": "b2",
            "lr_power": "learning_rate_power",
        }
        return f"ResourceApply{op}", {
            _START: getattr(rule, "initial_scale", None),
            **(vars(rule) if rule else {}),
            **{key: getattr(rule, field, None) for key, field in names.items()},
            "lr": outline.learning_rate,
            "momentum": outline.get("trace", "decay", 0.0),
            "use_nesterov": getattr(outline.find("scale_by_adam", "trace"), "nesterov", False),
        }
