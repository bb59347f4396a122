"""``torch.optim``. The config is an optimizer's ``defaults``, or one of its ``param_groups``."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.config.validation import parse_flag, parse_scalar
from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects.base import Dialect, Options, Surroundings, unsupported
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.interop.rules.torch import scale_by_torch_muon, torch_adafactor, transformers_adafactor
from gradtx.optimizers.sgd import sgd
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.adam_variants import (
    scale_by_adamax,
    scale_by_amsgrad,
    scale_by_nadam,
    scale_by_radam,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.rms import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradtx.transforms.scale import scale, scale_by_inverse_time
from gradtx.transforms.sign import scale_by_rprop

SCHEDULER_KEYS = frozenset({"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"})
"""The keys that PyTorch's schedulers add to a parameter group."""
_COMMON = {"weight_decay": 0.0, "maximize": False}
_MOMENTS = {"betas": (0.9, 0.999), "eps": 1e-8}
_ADAM = {"lr": 1e-3, **_MOMENTS, **_COMMON, "decoupled_weight_decay": False}
_CLASS_OF_STAGE = {
    "scale_by_adam": "Adam",
    "scale_by_amsgrad": "Adam",
    "scale_by_nadam": "NAdam",
    "scale_by_radam": "RAdam",
    "scale_by_adamax": "Adamax",
    "scale_by_rms": "RMSprop",
    "scale_by_stddev": "RMSprop",
    "scale_by_rss": "Adagrad",
    "scale_by_adadelta": "Adadelta",
}


class Torch(Dialect):
    name = "torch"
    defaults: ClassVar[dict[str, Options]] = {
        "SGD": {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "nesterov": False, **_COMMON},
        "Adam": {**_ADAM, "amsgrad": False},
        "AdamW": {"lr": 1e-3, **_MOMENTS, **_COMMON, "weight_decay": 0.01, "amsgrad": False},
        "SparseAdam": {"lr": 1e-3, **_MOMENTS, "maximize": False},
        "NAdam": {**_ADAM, "lr": 2e-3, "momentum_decay": 0.004},
        "RAdam": _ADAM,
        "Adamax": {"lr": 2e-3, **_MOMENTS, **_COMMON},
        "RMSprop": {
            "lr": 0.01,
            "alpha": 0.99,
            "eps": 1e-8,
            "momentum": 0.0,
            "centered": False,
            **_COMMON,
        },
        "Adagrad": {
            "lr": 0.01,
            "lr_decay": 0.0,
            "eps": 1e-10,
            "initial_accumulator_value": 0.0,
            **_COMMON,
        },
        "Adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6, **_COMMON},
        "Rprop": {"lr": 0.01, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0), "maximize": False},
        "Adafactor": {"lr": 0.01, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0, **_COMMON},
        "TransformersAdafactor": {
            "lr": None,
            "eps": (1e-30, 1e-3),
            "clip_threshold": 1.0,
            "decay_rate": -0.8,
            "beta1": None,
            "weight_decay": 0.0,
            "scale_parameter": True,
            "relative_step": True,
            "warmup_init": False,
        },
        "Muon": {
            "lr": 1e-3,
            "weight_decay": 0.1,
            "momentum": 0.95,
            "nesterov": True,
            "ns_coefficients": (3.4445, -4.775, 2.0315),
            "eps": 1e-7,
            "ns_steps": 5,
            "adjust_lr_fn": None,
        },
    }
    ignored_keys = (
        "foreach",
        "fused",
        "capturable",
        "differentiable",
        "params",
        "param_names",
        "name",
    )
    unsupported: ClassVar[tuple[str, ...]] = "ASGD", "LBFGS"

    def normalize(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        rate, initial = (parse_scalar(given.get(key), key) for key in ("lr", "initial_lr"))
        if given.keys() & {"max_lr", "max_momentum"} or initial not in (None, rate):
            raise scheduled_error(given)
        given = {key: x for key, x in given.items() if key not in SCHEDULER_KEYS}
        # AdamW lists this among its defaults, but its constructor does not take it.
        decoupled = given.pop("decoupled_weight_decay", True) if kind == "AdamW" else True
        if not parse_flag(parse_scalar(decoupled, kind)):
            raise unsupported("decoupled_weight_decay", False, "Use the class Adam.")
        return given

    def accepted_options(self, kind: str) -> Options:
        return self.defaults[kind] | ({"transposed": None} if kind == "Muon" else {})

    def class_and_options(self, config: Mapping[str, Any]) -> tuple[str, Options]:
        kind, options = super().class_and_options(config)
        if uses_layout(kind, options) and options["transposed"] is None:
            raise ValueError(
                "Muon's step depends on which axis of a matrix holds the outputs. Add "
                '"transposed" to its options: "*/kernel" or other globs for the matrices that are '
                "[inputs, outputs], as in Flax, or False if all are [outputs, inputs], as in "
                "PyTorch."
            )
        return kind, options

    def build(self, kind: str, options: Options, catch_up: bool, around: Surroundings) -> Transform:
        if around.momentum and "betas" in options:
            options = options | {"betas": (around.momentum, around.b2 or options["betas"][1])}
        elif around.momentum:
            options = options | {"momentum": around.momentum}
        if around.rate and kind != "Rprop":  # Rprop's rate is only its initial step size.
            options = options | {"lr": around.rate}
        return super().build(kind, options, catch_up, around)

    def freezes_rows(self, kind: str, options: Options) -> bool:
        return kind == "SparseAdam"

    def complex_error(self, kind: str) -> str:
        if kind in ("SGD", "Muon"):  # SGD is linear, and Muon's rule has its own error.
            return ""
        fact = "refuses it" if "Adafactor" in kind else "treats it as two real numbers"
        return (
            f"{{}} is complex. PyTorch's {kind} {fact}, and gradtx's stages would treat it as one "
            "number. Keep the real and imaginary parts as real arrays, and combine them in the "
            "loss."
        )

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        flip = [scale(-1.0)] if options.get("maximize") else []
        if kind in ("Rprop", "Adafactor", "TransformersAdafactor", "Muon"):
            return [*flip, *_standalone_stages(kind, options)]
        decay = (
            [add_decayed_weights(options["weight_decay"])] if options.get("weight_decay") else []
        )
        direction, momentum = _direction(kind, options), options.get("momentum") or None
        nesterov, dampening = options.get("nesterov", False), options.get("dampening") or None
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum and no dampening, as it does in PyTorch.")
        step = sgd(options["lr"], momentum, nesterov, dampening=momentum and dampening)
        if kind == "AdamW" or options.get("decoupled_weight_decay"):
            return [*flip, *direction, *decay, step]
        return [*flip, *decay, *direction, step]

    def guess(self, outline: Outline) -> tuple[str, Options]:
        rule = outline.find(*_CLASS_OF_STAGE)
        kind = _CLASS_OF_STAGE[rule.stage_name] if rule else "SGD"
        decay = outline.get("add_decayed_weights", "weight_decay", 0.0)
        decoupled = bool(decay) and not outline.comes_before("add_decayed_weights", rule)
        if kind == "Adam":
            kind = "SparseAdam" if rule.eps_hat else "AdamW" if decoupled else kind
        return kind, {
            **(vars(rule) if rule else {}),
            "lr": outline.learning_rate,
            "betas": [getattr(rule, name, None) for name in ("b1", "b2")],
            "alpha": getattr(rule, "decay", None),
            "amsgrad": isinstance(rule, scale_by_amsgrad),
            "centered": isinstance(rule, scale_by_stddev),
            "momentum": outline.get("trace", "decay", 0.0),
            "dampening": outline.get("trace", "dampening") or 0.0,
            "nesterov": outline.get("trace", "nesterov", False),
            "lr_decay": outline.get("scale_by_inverse_time", "decay_rate", 0.0),
            "weight_decay": decay,
            "decoupled_weight_decay": decoupled,
            "maximize": outline.get("scale", "step_size") == -1,
        }


def scheduled_error(group: Mapping[str, Any]) -> ValueError:
    keys = sorted(SCHEDULER_KEYS & group.keys())
    return ValueError(
        f"a scheduler sets this group's rate, as {keys} shows, and the group does not say how. To "
        "continue the schedule, use from_torch(..., scheduler=...). For a constant rate of "
        f"lr={group.get('lr')}, remove {keys} from the group."
    )


def uses_layout(kind: str, options: Mapping[str, Any]) -> bool:
    """Returns whether a matrix and its transpose get steps of different sizes."""
    return kind == "Muon" and options.get("adjust_lr_fn") != "match_rms_adamw"


def _standalone_stages(kind: str, options: Options) -> list[Transform]:
    """Returns the stages of Rprop, Adafactor or Muon, which do not follow the others' pattern."""
    if kind == "Rprop":
        (shrink, grow), (min_step, max_step) = options["etas"], options["step_sizes"]
        first = min(max(options["lr"], min_step), max_step)
        return [scale_by_rprop(first, shrink, grow, min_step, max_step, lags=False), scale(-1.0)]
    if kind == "TransformersAdafactor":
        arguments = dict(options)
        lr, (eps1, eps2) = arguments.pop("lr"), arguments.pop("eps")
        if arguments.pop("relative_step") != (lr is None) or (options["warmup_init"] and lr):
            raise ValueError(
                "give either lr with relative_step=False and no warmup_init, or no lr, as "
                "transformers requires. mmengine's name for PyTorch's class is TorchAdafactor."
            )
        return [transformers_adafactor(lr, eps1=eps1, eps2=eps2, **arguments)]
    if kind == "Adafactor":
        eps1, eps2 = options["eps"]
        return [
            torch_adafactor(
                options["lr"],
                options["beta2_decay"],
                eps1,
                eps2,
                options["d"],
                options["weight_decay"],
            )
        ]
    arguments = {
        key: options[key] for key in ("momentum", "nesterov", "ns_coefficients", "eps", "ns_steps")
    }
    arguments |= {
        "adjust_lr_fn": options["adjust_lr_fn"] or "original",
        "transposed": options.get("transposed"),
    }
    return [
        scale_by_torch_muon(**arguments),
        add_decayed_weights(options["weight_decay"]),
        sgd(options["lr"]),
    ]


def _direction(kind: str, options: Options) -> list[Transform]:
    if kind == "SGD":
        return []
    eps = options["eps"]
    if kind == "RMSprop":
        rule = scale_by_stddev if options["centered"] else scale_by_rms
        return [rule(options["alpha"], eps, eps_in_sqrt=False)]
    if kind == "Adagrad":
        decay = [scale_by_inverse_time(options["lr_decay"])] if options["lr_decay"] else []
        return [scale_by_rss(options["initial_accumulator_value"], eps, eps_in_sqrt=False), *decay]
    if kind == "Adadelta":
        return [scale_by_adadelta(options["rho"], eps)]
    b1, b2 = options["betas"]
    if kind == "NAdam":
        return [scale_by_nadam(b1, b2, eps, options["momentum_decay"])]
    if kind == "RAdam":
        return [scale_by_radam(b1, b2, eps, eps_hat=True)]
    if kind == "Adamax":
        return [scale_by_adamax(b1, b2, eps)]
    if options.get("amsgrad"):
        return [scale_by_amsgrad(b1, b2, eps, max_first=True)]
    return [scale_by_adam(b1, b2, eps, eps_hat=kind == "SparseAdam")]
