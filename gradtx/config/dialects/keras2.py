"""The optimizers of Keras 2 up to 2.10, which later versions keep as ``optimizers.legacy``.

The others of Keras 2.11 and later have the numbers of Keras 3, but their EMA starts from the
initial weights.
"""

from collections.abc import Mapping
from typing import Any

from gradtx.config.dialects.base import Options, unsupported
from gradtx.config.typed import as_typed
from gradtx.core.transformation import Transform
from gradtx.optimizers.rms import rmsprop
from gradtx.schedules import inverse_time_schedule
from gradtx.transforms.adam_variants import scale_by_nadam
from gradtx.transforms.rms import scale_by_rss
from gradtx.transforms.scale import scale_by_learning_rate

LEGACY = "is_legacy_optimizer"
IS_KERAS_2 = "is_keras_2"
KEYS = {LEGACY: False, IS_KERAS_2: False, "decay": 0.0}
"""What only Keras 2 has, with the values that mean Keras 3's numbers."""


def prepared(kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """With today's names. Only the legacy classes have ``decay``, and only their oldest ``lr``."""
    names = {"lr": "learning_rate", "schedule_decay": "decay"}
    renamed = {names.get(key, key): value for key, value in given.items()}
    if len(renamed) < len(given):
        raise ValueError(f"duplicate key, in two spellings, among {list(given)}.")
    is_legacy = as_typed(given.get(LEGACY, "lr" in given or "decay" in renamed), LEGACY)
    if is_legacy and kind == "Nadam":
        renamed.setdefault("decay", 0.004)
    if is_legacy and renamed.get("epsilon", 0) is None:  # The backend's, which is the default.
        del renamed["epsilon"]
    return {**renamed, LEGACY: is_legacy, IS_KERAS_2: LEGACY in given}


def decayed(kind: str, rate: Any, options: Options) -> Any:
    """``rate / (1 + decay * step)``. Nadam's ``decay`` is that of its momentum schedule."""
    if not options["decay"] or kind == "Nadam":
        return rate
    if not options[LEGACY]:
        raise unsupported("decay", options["decay"], "Only the legacy classes have it.")
    if callable(rate):
        raise unsupported("decay", options["decay"], "Put it into the learning rate's schedule.")
    return inverse_time_schedule(rate, options["decay"])


def update(kind: str, rate: Any, c: Options) -> list[Transform] | None:
    """For the classes whose legacy form differs."""
    if kind == "Adagrad":
        rule = scale_by_rss(c["initial_accumulator_value"], c["epsilon"], eps_in_sqrt=False)
        return [rule, scale_by_learning_rate(rate)]
    if kind == "RMSprop" and not c["momentum"]:
        return [rmsprop(rate, c["rho"], c["epsilon"], eps_in_sqrt=False, centered=c["centered"])]
    if kind == "Nadam":
        moments = c["beta_1"], c["beta_2"], c["epsilon"], c["decay"]
        return [scale_by_nadam(*moments, global_step=True), scale_by_learning_rate(rate)]
    return None


def freezes_rows(kind: str, options: Options) -> bool:
    """Whether the legacy class leaves alone the rows that a sparse gradient does not name."""
    return kind not in ("Adam", "Nadam") and bool(kind != "RMSprop" or options["momentum"])
