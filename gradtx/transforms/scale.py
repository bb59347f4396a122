"""Stages that multiply the update by a number."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

from jax import Array

from gradtx.aliases import Scalar, ScalarOrSchedule, Schedule
from gradtx.core.rule import Rule
from gradtx.core.spec import fields
from gradtx.core.spec.fields import checked, finite, hyperparameter, non_negative, rate
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step
from gradtx.core.tree.flow import Flow
from gradtx.paths import Path
from gradtx.selectors import FrozenMap, freeze_selector


class _Scaling(Rule):
    when_idle = Idle.SCALES

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return self.factor() * grad, {}

    def factor(self) -> Any:
        raise NotImplementedError


class identity(_Scaling):
    """Passes the update on, with duplicate rows summed and in float32 or wider.

    >>> tx = identity()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    def factor(self) -> Any:
        return 1.0


class scale(_Scaling):
    """``update = step_size * grad``, with ``step_size`` of either sign.

    >>> tx = scale(-0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -1.000
    """

    step_size: Scalar = hyperparameter(array=True)

    @property
    def _applies_a_rate(self) -> bool:
        return not (isinstance(self.step_size, float) and self.step_size >= 0)

    def factor(self) -> Any:
        return self.step_size


class scale_by_schedule(_Scaling):
    """``update = step_size_fn(count) * grad``, where ``count`` is 0 in the first step.

    >>> tx = scale_by_schedule(lambda step: 0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    step_size_fn: Schedule = hyperparameter(schedule=True)

    _applies_a_rate = True

    def factor(self) -> Any:
        return self.step_size_fn


class scale_by_learning_rate(_Scaling):
    """``update = -learning_rate * grad``: the stage that turns a direction into a descent step.

    Args:
        learning_rate: A number, a schedule, or ``None`` to leave the update as it is.
        flip_sign: Whether to negate.
        catch_up: Asks the rest of the chain to catch up. This stage has no history, and takes part
            in a chain that catches up whether or not it is set.

    >>> tx = scale_by_learning_rate(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.200
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    _: KW_ONLY
    flip_sign: bool = True
    catch_up: bool = False

    _applies_a_rate = True

    def factor(self) -> Any:
        learning_rate: Any = self.learning_rate
        if learning_rate is None:
            return 1.0
        return -learning_rate if self.flip_sign else learning_rate


def _as_groups(groups: Any, what: str) -> FrozenMap:
    if not isinstance(groups, Mapping):
        raise TypeError(f"{what} must be a dict {{selector: factor}}, got {groups!r}.")
    factors = {k: fields.check_of(finite())(x, f"{what}[{k!r}]") for k, x in groups.items()}
    return FrozenMap({freeze_selector(k, what): float(x) for k, x in factors.items()})


class scale_by_group(_Scaling):
    """Multiplies the update of each group of leaves by a factor, for layer-wise learning rates.

    It goes after the optimizer. Before Adam it would have no effect, since Adam divides it out.

    Args:
        factors: ``{selector: factor}``. The first selector to match a leaf counts, and a leaf that
            none matches keeps its update.

    >>> import gradtx
    >>> tx = gradtx.chain(gradtx.sgd(1.0), scale_by_group({"encoder/*": 0.25}))
    >>> grads = {"encoder": {"kernel": 2.0}, "head": 2.0}
    >>> updates, _ = tx.update(grads, tx.init(grads))
    >>> print(updates["encoder"]["kernel"], updates["head"])
    -0.5 -2.0
    """

    factors: Any = checked(_as_groups)

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, float]]:
        chosen: dict[Path, float] = {}
        for group, factor in self.factors.items():
            paths = flow.select(group, "scale_by_group: factors")
            if paths and paths <= chosen.keys() and flow.params is not None:
                raise ValueError(
                    f"scale_by_group: every leaf of {group!r} belongs to an earlier group, and the "
                    f"first to match counts. The order is {list(self.factors)}. Put it earlier."
                )
            chosen = dict.fromkeys(paths, factor) | chosen
        return {path: {"factors": chosen.get(path, 1.0)} for path in flow.leaves}

    @property
    def _freezes(self) -> bool:
        return 0 in self.factors.values()

    def _frozen(self, flow: Flow) -> set[Path]:
        return {path for path, x in self._before_run(flow, "").items() if x["factors"] == 0}

    def factor(self) -> Any:
        return self.factors  # In a step, the leaf's own.


class scale_by_inverse_time(Rule):
    """``update = grad / (1 + decay_rate * steps)``, by each leaf's own steps before this one.

    That is PyTorch's ``lr_decay``. A schedule would also count the steps in which the leaf's
    gradient was ``None``.

    >>> tx = scale_by_inverse_time(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    decay_rate: Scalar = non_negative()

    def slots(self) -> Slots:
        return {"factor": Slot(1.0, real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        factor = 1 / (1 + self.decay_rate * (step.count - 1))
        return factor * grad, {"factor": factor.reshape(slots["factor"].shape)}
