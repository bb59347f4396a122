"""Keras's optimizers, from ``get_config`` or ``keras.optimizers.serialize``."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.chain import chain
from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects import keras2, keras_schedules
from gradtx.interop.importers.dialects.base import Dialect, Options, unsupported
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.optimizers.rms import rmsprop
from gradtx.optimizers.sgd import sgd
from gradtx.rule.fields import check_of, hyperparameter
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.adam_variants import scale_by_adamax, scale_by_amsgrad, scale_by_nadam
from gradtx.transforms.average import params_ema
from gradtx.transforms.clipping import clip, clip_by_block_norm, clip_by_global_norm
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.densify import densify
from gradtx.transforms.layerwise import scale_by_trust_ratio
from gradtx.transforms.proximal import ftrl
from gradtx.transforms.rms import scale_by_adadelta, scale_by_rss, scale_by_stddev
from gradtx.transforms.scale import scale, scale_by_learning_rate
from gradtx.transforms.sign import scale_by_lion

_COMMON = {
    "learning_rate": 1e-3,
    "weight_decay": None,
    "clipnorm": None,
    "global_clipnorm": None,
    "clipvalue": None,
    "use_ema": False,
    "ema_momentum": 0.99,
    "ema_overwrite_frequency": None,
    "loss_scale_factor": None,
    "gradient_accumulation_steps": None,
}
_ADAM = {**_COMMON, "beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
_CLIPS = {"clipnorm": clip_by_block_norm, "global_clipnorm": clip_by_global_norm, "clipvalue": clip}
_FTRL = {
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "l2_shrinkage_regularization_strength": "l2_shrinkage",
    "beta": "beta",
}
_CLASS_OF_STAGE = {
    "scale_by_adam": "Adam",
    "scale_by_amsgrad": "Adam",
    "scale_by_adamax": "Adamax",
    "scale_by_nadam": "Nadam",
    "scale_by_rms": "RMSprop",
    "scale_by_stddev": "RMSprop",
    "scale_by_rss": "Adagrad",
    "scale_by_adadelta": "Adadelta",
    "scale_by_lion": "Lion",
    "ftrl": "Ftrl",
}


class Keras(Dialect):
    name = "keras"
    defaults: ClassVar[dict[str, Options]] = {
        "SGD": {**_COMMON, "learning_rate": 0.01, "momentum": 0.0, "nesterov": False},
        "Adam": {**_ADAM, "amsgrad": False},
        "AdamW": {**_ADAM, "amsgrad": False, "weight_decay": 0.004},
        "Adamax": _ADAM,
        "Nadam": _ADAM,
        "Lamb": _ADAM,
        "RMSprop": {**_COMMON, "rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "centered": False},
        "Adagrad": {**_COMMON, "initial_accumulator_value": 0.1, "epsilon": 1e-7},
        "Adadelta": {**_COMMON, "rho": 0.95, "epsilon": 1e-7},
        "Lion": {**_COMMON, "beta_1": 0.9, "beta_2": 0.99},
        "Ftrl": {
            **_COMMON,
            "learning_rate_power": -0.5,
            "initial_accumulator_value": 0.1,
            **dict.fromkeys(_FTRL, 0.0),
        },
    }
    ignored_keys = "name", "jit_compile"
    unsupported = "Adafactor", "LossScaleOptimizer", "MultiOptimizer", "Muon", "ScheduleFreeAdamW"

    def resolve_class(self, name: object) -> str:
        # Keras 2.11 to 2.13 save their own classes as if a user had registered them.
        return super().resolve_class(
            name.removeprefix("Custom>") if isinstance(name, str) else name
        )

    def normalize(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return keras2.normalize(kind, given)

    def accepted_options(self, kind: str) -> Options:
        return {**self.defaults[kind], **keras2.KEYS}

    def freezes_rows(self, kind: str, options: Options) -> bool:
        return options[keras2.LEGACY] and keras2.freezes_rows(kind, options)

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        rules = _CLIPS | ({"clipnorm": clip_by_global_norm} if options[keras2.STANDALONE] else {})
        clips = [rule(options[key]) for key, rule in rules.items() if options[key]]
        if options[keras2.LEGACY] and not options[keras2.STANDALONE]:
            clips.reverse()  # These clip by value first, and then by norm.
        elif len(clips) > 1 and not options[keras2.LEGACY]:
            raise ValueError(f"only one of {list(_CLIPS)} can be set, as in Keras.")
        check = check_of(hyperparameter(None, above=0))
        factor = check(options["loss_scale_factor"], "loss_scale_factor")
        unscale = [scale(1 / factor)] if factor else []
        stages = [*unscale, *clips, *_update_stages(kind, options)]
        if batches := options["gradient_accumulation_steps"]:
            if options["use_ema"] or isinstance(options["learning_rate"], Mapping):
                advice = "Keras advances use_ema and schedules with every batch. Remove them."
                raise unsupported("gradient_accumulation_steps", batches, advice)
            stages = [MultiSteps(chain(*stages), batches)]
        if options["use_ema"]:
            average = params_ema(
                options["ema_momentum"],
                debias=False,
                skip_initial=not options[keras2.IS_KERAS_2],
                overwrite_every=options["ema_overwrite_frequency"],
                global_step=True,
            )
            stages.append(average)
        # Keras's own step is dense too, so its cost needs no warning.
        return stages if self.freezes_rows(kind, options) else [densify(), *stages]

    def guess(self, outline: Outline) -> tuple[str, Options]:
        rule = outline.find(*_CLASS_OF_STAGE)
        kind = _CLASS_OF_STAGE[rule.stage_name] if rule else "SGD"
        kind = "Lamb" if outline.find("scale_by_trust_ratio") else kind
        decay = getattr(
            outline.find("add_decayed_weights", "decoupled_decay", "ftrl"), "weight_decay", None
        )
        unscale = outline.get("scale", "step_size")
        names = {
            "beta_1": "b1",
            "beta_2": "b2",
            "epsilon": "eps",
            "rho": "rho" if kind == "Adadelta" else "decay",
            **_FTRL,
        }
        return "AdamW" if kind == "Adam" and decay else kind, {
            **(vars(rule) if rule else {}),
            **{key: getattr(rule, field, None) for key, field in names.items()},
            "learning_rate": keras_schedules.write(outline.learning_rate),
            "weight_decay": decay or None,
            "clipnorm": outline.get("clip_by_block_norm", "max_norm"),
            "global_clipnorm": outline.get("clip_by_global_norm", "max_norm"),
            "clipvalue": outline.get("clip", "max_delta"),
            "use_ema": outline.find("params_ema") is not None,
            "ema_momentum": outline.get("params_ema", "decay", 0.99),
            "ema_overwrite_frequency": outline.get("params_ema", "overwrite_every"),
            "loss_scale_factor": 1 / unscale if unscale and unscale > 0 else None,
            "gradient_accumulation_steps": outline.get("MultiSteps", "every_k_schedule"),
            "amsgrad": isinstance(rule, scale_by_amsgrad),
            "centered": isinstance(rule, scale_by_stddev),
            "momentum": outline.get("trace", "decay", 0.0),
            "nesterov": outline.get("trace", "nesterov", False),
        }


def _update_stages(kind: str, options: Options) -> list[Transform]:
    rate, decay = keras_schedules.read(options["learning_rate"]), options["weight_decay"] or None
    rate, momentum = keras2.with_decay(kind, rate, options), options.get("momentum") or None
    if options[keras2.LEGACY] and (legacy := keras2.legacy_stages(kind, rate, options)):
        if decay:
            raise unsupported("weight_decay", decay, "Legacy classes have no weight decay.")
        return legacy
    if kind == "SGD":
        nesterov = options["nesterov"]
        return [sgd(rate, momentum, nesterov, lr_in_trace=True, decoupled_weight_decay=decay)]
    if kind == "RMSprop":
        rho, eps, centered = options["rho"], options["epsilon"], options["centered"]
        return [
            rmsprop(
                rate, rho, eps, centered=centered, momentum=momentum, decoupled_weight_decay=decay
            )
        ]
    if kind == "Ftrl":
        arguments = {
            key: options[key] for key in ("learning_rate_power", "initial_accumulator_value")
        }
        arguments |= {field: options[key] for key, field in _FTRL.items()}
        return [ftrl(rate, weight_decay=decay or 0.0, **arguments)]
    decays = [add_decayed_weights(decay)] if decay else []
    if kind == "Lamb":
        if decay and callable(rate):
            raise unsupported(
                "weight_decay", decay, "With Lamb, it needs a constant learning rate."
            )
        # Keras decays the weights first, so the trust ratio sees the decayed weights.
        trust = scale_by_trust_ratio(trust_coefficient=1 - rate * decay if decay else 1.0)
        moments = options["beta_1"], options["beta_2"], options["epsilon"]
        direction = scale_by_adam(*moments, global_step=True)
        return [direction, trust, *decays, scale_by_learning_rate(rate)]
    return [_direction(kind, options), *decays, scale_by_learning_rate(rate)]


def _direction(kind: str, options: Options) -> Transform:
    if kind == "Adagrad":
        return scale_by_rss(options["initial_accumulator_value"], options["epsilon"])
    if kind == "Adadelta":
        return scale_by_adadelta(options["rho"], options["epsilon"])
    if kind == "Lion":
        return scale_by_lion(options["beta_1"], options["beta_2"])
    moments = options["beta_1"], options["beta_2"], options["epsilon"]
    if kind == "Adamax":
        return scale_by_adamax(*moments, eps_in_max=False, global_step=True)
    if kind == "Nadam":
        return scale_by_nadam(*moments, momentum_decay=1.0, global_step=True)
    if options["amsgrad"]:
        return scale_by_amsgrad(*moments, max_first=True, eps_hat=True, global_step=True)
    return scale_by_adam(*moments, eps_hat=True, global_step=True)
