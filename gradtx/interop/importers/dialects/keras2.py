"""The optimizers of Keras 2 up to 2.10, which later versions keep as ``optimizers.legacy``.

The non-legacy optimizers of Keras 2.11 and later match Keras 3, except that their EMA starts from
the initial weights. Stand-alone Keras, up to 2.3, differs from the legacy classes in three ways:
``clipnorm`` is a global norm that comes before ``clipvalue``, Adagrad's sums start at 0, and every
step is dense.
"""

import re
from collections.abc import Mapping
from typing import Any

from gradtx.base.aliases import Scalar, Schedule
from gradtx.config.validation import parse_flag, parse_scalar
from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects.base import Options, unsupported
from gradtx.optimizers.rms import rmsprop
from gradtx.schedules import inverse_time_schedule
from gradtx.transforms.adam_variants import scale_by_nadam
from gradtx.transforms.rms import scale_by_rss
from gradtx.transforms.scale import scale_by_learning_rate

LEGACY = "is_legacy_optimizer"
IS_KERAS_2 = "is_keras_2"
STANDALONE = "is_standalone"
KEYS = {LEGACY: False, IS_KERAS_2: False, STANDALONE: False, "decay": 0.0}
"""The options that only Keras 2 has, with the values that give Keras 3's behavior."""


def with_version(config: Mapping[str, Any], version: object) -> Mapping[str, Any]:
    """Marks an optimizer's config with whether this ``keras_version`` is stand-alone Keras."""
    if not isinstance(config.get("config"), Mapping):
        return config
    is_standalone = bool(re.fullmatch(r"(1\.\d+|2\.[0-3])(\.\d+)?", str(version).strip()))
    return {**config, "config": {STANDALONE: is_standalone, **config["config"]}}


def normalize(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Renames old options to their current names, and detects a legacy optimizer.

    Only legacy classes have ``decay``, and only their oldest versions have ``lr``.
    """
    names = {"lr": "learning_rate", "schedule_decay": "decay"}
    renamed = {names.get(key, key): value for key, value in given.items()}
    if len(renamed) < len(given):
        raise ValueError(f"duplicate key, in two spellings, among {list(given)}.")
    is_standalone = parse_flag(parse_scalar(given.get(STANDALONE), STANDALONE))
    if is_standalone is None and "lr" in given and given.get("clipnorm"):
        raise ValueError(
            "lr shows an old Keras, and clipnorm was the global norm in stand-alone Keras up to "
            f'2.3, but each tensor\'s norm in tf.keras. Add "{STANDALONE}": True or False.'
        )
    is_old = is_standalone or "lr" in given or "decay" in renamed
    is_legacy = parse_flag(parse_scalar(given.get(LEGACY, is_old), LEGACY))
    if is_standalone and kind == "Adagrad":
        renamed.setdefault("initial_accumulator_value", 0.0)
    if is_legacy and kind == "Nadam":
        renamed.setdefault("decay", 0.004)
    if is_legacy and renamed.get("epsilon", 0) is None:  # None means the default.
        del renamed["epsilon"]
    return {**renamed, LEGACY: is_legacy, IS_KERAS_2: LEGACY in given}


def with_decay(kind: str, rate: Scalar | Schedule, options: Options) -> Scalar | Schedule:
    """Applies the legacy ``decay`` option, which gives ``rate / (1 + decay * step)``.

    In Nadam, ``decay`` belongs to the momentum schedule, and leaves the learning rate alone.
    """
    if not options["decay"] or kind == "Nadam":
        return rate
    if not options[LEGACY]:
        raise unsupported("decay", options["decay"], "Only the legacy classes have it.")
    if callable(rate):
        raise unsupported("decay", options["decay"], "Put it into the learning rate's schedule.")
    return inverse_time_schedule(rate, options["decay"])


def legacy_stages(kind: str, rate: Scalar | Schedule, options: Options) -> list[Transform] | None:
    """Returns the stages of a legacy class, or ``None`` if the class matches Keras 3."""
    if kind == "Adagrad":
        rule = scale_by_rss(
            options["initial_accumulator_value"], options["epsilon"], eps_in_sqrt=False
        )
        return [rule, scale_by_learning_rate(rate)]
    if kind == "RMSprop" and not options["momentum"]:
        return [
            rmsprop(
                rate,
                options["rho"],
                options["epsilon"],
                eps_in_sqrt=False,
                centered=options["centered"],
            )
        ]
    if kind == "Nadam":
        moments = options["beta_1"], options["beta_2"], options["epsilon"], options["decay"]
        return [scale_by_nadam(*moments, global_step=True), scale_by_learning_rate(rate)]
    return None


def freezes_rows(kind: str, options: Options) -> bool:
    """Returns whether the legacy class skips the rows that a sparse gradient does not touch."""
    if options[STANDALONE] or kind in ("Adam", "Nadam"):
        return False
    return bool(kind != "RMSprop" or options["momentum"])
