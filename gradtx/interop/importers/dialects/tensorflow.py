"""TensorFlow's raw training ops, and two classes of ``tf.compat.v1.train``.

An op's config holds its scalar inputs and its attributes. Accumulators start at zero unless the
config has ``initial_accumulator_value``. The sparse form of an op is the dense form inside
``lazy``.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.config.validation import parse_scalar
from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects.base import REQUIRED, Dialect, Options, unsupported
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.optimizers.rms import rmsprop
from gradtx.optimizers.sgd import sgd
from gradtx.rule.fields import as_number
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.proximal import ftrl
from gradtx.transforms.rms import scale_by_rss
from gradtx.transforms.scale import scale_by_learning_rate

_INITIAL = "initial_accumulator_value"


def _inputs(*names: str) -> Options:
    return dict.fromkeys(("lr", *names), REQUIRED)


_RMSPROP = {**_inputs("rho", "momentum", "epsilon"), _INITIAL: 0.0}
_MOMENTUM = {**_inputs("momentum"), "use_nesterov": False}
_FTRL = {**_inputs("l1", "l2", "lr_power"), "multiply_linear_by_lr": False, _INITIAL: 0.0}
_DENSE_AND_SPARSE_OPS = {
    "RMSProp": _RMSPROP,
    "CenteredRMSProp": _RMSPROP,
    "Momentum": _MOMENTUM,
    "KerasMomentum": _MOMENTUM,
    "AdagradV2": {**_inputs("epsilon"), "update_slots": True, _INITIAL: 0.0},
    "Ftrl": _FTRL,
    "FtrlV2": {**_FTRL, "l2_shrinkage": REQUIRED},
}

_UNSUPPORTED_OPS = (
    *("AdaMax", "Adadelta", "Adagrad", "AdagradDA", "AdamWithAmsgrad", "AddSign"),
    *("GradientDescent", "PowerSign", "ProximalAdagrad", "ProximalGradientDescent"),
)


class TensorFlow(Dialect):
    name = "tensorflow"
    defaults: ClassVar[dict[str, Options]] = {
        **{
            f"Resource{form}Apply{op}": x
            for op, x in _DENSE_AND_SPARSE_OPS.items()
            for form in ("", "Sparse")
        },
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
    ignored_keys = "use_locking", "Tindices", "T", "name"
    unsupported = (
        *(f"Resource{form}Apply{op}" for op in _UNSUPPORTED_OPS for form in ("", "Sparse")),
        *(f"{x}Optimizer" for x in ("Adadelta", "Adagrad", "Adam", "Ftrl", "GradientDescent")),
    )

    def normalize(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Drops Adam's ``beta1_power`` and ``beta2_power`` if they are those of the first step."""
        powers = ("beta1_power", "beta2_power") if kind == "ResourceApplyAdam" else ()
        for key in (x for x in powers if {x, x[:5]} <= given.keys()):
            power, beta = (as_number(parse_scalar(given[x], x), x) for x in (key, key[:5]))
            if not math.isclose(power, beta, rel_tol=1e-6):
                raise ValueError(
                    f"{key}={power} is from a later step, and a config holds no state. Remove "
                    "beta1_power and beta2_power. To resume the run, then start from "
                    "gradtx.tree.set(tx.init(params), count=steps_taken, mu=m, nu=v)."
                )
        return {key: x for key, x in given.items() if key not in powers}

    def freezes_rows(self, kind: str, options: Options) -> bool:
        return not kind.startswith("ResourceApply")

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        rate = options["lr" if "lr" in options else "learning_rate"]
        if "RMSProp" in kind:
            centered = options.get("centered", "Centered" in kind)
            decay = options["rho" if "rho" in options else "decay"]
            start = options.get(_INITIAL, 1.0)  # RMSPropOptimizer starts its second moment at 1.
            return [
                rmsprop(
                    rate,
                    decay,
                    options["epsilon"],
                    start,
                    centered=centered,
                    momentum=options["momentum"],
                )
            ]
        if "Momentum" in kind:
            return [
                sgd(rate, options["momentum"], options["use_nesterov"], lr_in_trace="Keras" in kind)
            ]
        if "Ftrl" in kind:
            if options["multiply_linear_by_lr"]:
                raise unsupported(
                    "multiply_linear_by_lr", True, "With a constant rate, False is equivalent."
                )
            arguments = {
                key: options[key]
                for key in ("l1", "l2", "l2_shrinkage", _INITIAL)
                if key in options
            }
            return [ftrl(rate, learning_rate_power=options["lr_power"], **arguments)]
        if "Adagrad" in kind:
            if not options["update_slots"]:
                raise unsupported("update_slots", False)
            rule: Transform = scale_by_rss(options[_INITIAL], options["epsilon"], eps_in_sqrt=False)
        else:
            nesterov = options["use_nesterov"]
            rule = scale_by_adam(
                options["beta1"],
                options["beta2"],
                options["epsilon"],
                eps_hat=True,
                nesterov=nesterov,
                debias_ahead=not nesterov,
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
        lr_in_trace = outline.comes_before("scale_by_learning_rate", outline.find("trace"))
        op = ops[rule.stage_name] if rule else "KerasMomentum" if lr_in_trace else "Momentum"
        names = {
            "rho": "decay",
            "epsilon": "eps",
            "beta1": "b1",
            "beta2": "b2",
            "lr_power": "learning_rate_power",
        }
        form = "Sparse" if outline.is_lazy and op in _DENSE_AND_SPARSE_OPS else ""
        return f"Resource{form}Apply{op}", {
            _INITIAL: getattr(rule, "initial_scale", None),
            **(vars(rule) if rule else {}),
            **{key: getattr(rule, field, None) for key, field in names.items()},
            "lr": outline.learning_rate,
            "momentum": outline.get("trace", "decay", 0.0),
            "use_nesterov": getattr(outline.find("scale_by_adam", "trace"), "nesterov", False),
        }
