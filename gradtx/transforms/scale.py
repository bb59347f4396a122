"""Stages that multiply the update by a number."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base.aliases import ArrayLike, Scalar, ScalarOrSchedule, Selector
from gradtx.base.jax_internals import is_traced
from gradtx.base.paths import Path
from gradtx.base.selectors import FrozenMap, first_matches, freeze_selector
from gradtx.core.rule import Rule
from gradtx.engine.flow import Flow
from gradtx.rule import fields
from gradtx.rule.fields import checked, finite, hyperparameter, non_negative, rate
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays, Slot, Slots
from gradtx.rule.step import Step

GroupFactors = TypeAliasType("GroupFactors", Mapping[Selector, Scalar])


class _Scaling(Rule):
    when_idle = Idle.SCALES

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return self.factor() * grad, {}

    def factor(self) -> Any:
        """Returns the multiplier. Inside a step, a schedule has become its value."""
        raise NotImplementedError


class identity(_Scaling):
    """Passes the update on with its value unchanged.

    Use it as a placeholder for an optional stage. Like every stage, it returns float32 or wider.

    Sparse gradients: the step is sparse. Duplicate rows are summed.

    Args:
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> max_norm = None
        >>> clip = gradtx.clip_by_global_norm(max_norm) if max_norm else gradtx.identity()
        >>> tx, grads = gradtx.chain(clip, gradtx.sgd(0.5)), jnp.array([6.0, 8.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [-3. -4.]
    """

    def factor(self) -> float:
        return 1.0


class scale(_Scaling):
    """Multiplies the update by a constant.

    ``apply_updates`` adds the update to the weights, so a descent step needs a negative factor.

        update = step_size * grad

    Sparse gradients: the step is sparse.

    Args:
        step_size: The factor, of either sign. It may also be an array that broadcasts to each
            parameter. The step is then dense, and ``lazy`` and ``catch_up`` refuse it.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads = jnp.array([2.0, 4.0])
        >>> for tx in gradtx.scale(-0.5), gradtx.scale(jnp.array([1.0, 10.0])):
        ...     print(tx.update(grads, tx.init(grads))[0])
        [-1. -2.]
        [ 2. 40.]
    """

    step_size: ArrayLike = hyperparameter(array=True)

    @property
    def _applies_a_rate(self) -> bool:
        return not (isinstance(self.step_size, float) and self.step_size >= 0)

    def factor(self) -> ArrayLike:
        return self.step_size


class scale_by_schedule(_Scaling):
    """Multiplies the update by a factor that depends on the step count.

    It does not negate the update. For a scheduled learning rate, use ``scale_by_learning_rate``.

        update = step_size_fn(count) * grad

    Sparse gradients: the step is sparse.

    Args:
        step_size_fn: A function from the number of steps taken so far, which is 0 in the first
            step, to the factor. A number works as a constant schedule.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        Warm up over two steps.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_schedule(gradtx.linear_schedule(0.0, 1.0, 2))
        >>> state = tx.init(jnp.zeros(()))
        >>> for _ in range(3):
        ...     update, state = tx.update(10.0, state)
        ...     print(f"{update:.1f}")
        0.0
        5.0
        10.0
    """

    step_size_fn: ScalarOrSchedule = hyperparameter(schedule=True)

    @property
    def _applies_a_rate(self) -> bool:
        """Whether it turns a gradient into a descent, at any of a few early and late steps."""
        factor = self.step_size_fn
        with jax.ensure_compile_time_eval():
            values = [factor(jnp.int32(n)) for n in (0, 1, 10**4)] if callable(factor) else [factor]
        return is_traced(values) or any(np.any(np.asarray(x) < 0) for x in values)

    def factor(self) -> Any:
        return self.step_size_fn


class scale_by_learning_rate(_Scaling):
    """Multiplies the update by the negative learning rate, which makes it a descent step.

    It is the last stage of most optimizers:

        update = -learning_rate * grad

    Sparse gradients: the step is sparse.

    Args:
        learning_rate: The step size, as a number or a schedule. ``None`` leaves the update as it
            is, sign included. With an array that broadcasts to each parameter, the step is dense,
            and ``lazy`` and ``catch_up`` refuse it.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.
        flip_sign: Whether to negate the update.
        catch_up: If true, it is an error for another stage in the chain not to catch up. This stage
            has nothing of its own to make up, and works in a chain that catches up either way.

    Examples:
        Build Adam from its two stages.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.chain(gradtx.scale_by_adam(), gradtx.scale_by_learning_rate(0.1))
        >>> grads = jnp.array([30.0, -2.0])
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(jnp.array_str(updates, precision=2))
        [-0.1  0.1]
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    _: KW_ONLY
    flip_sign: bool = True
    catch_up: bool = False

    @property
    def _applies_a_rate(self) -> bool:
        return self.flip_sign and self.learning_rate is not None

    def factor(self) -> Any:
        learning_rate: Any = self.learning_rate
        if learning_rate is None:
            return 1.0
        return -learning_rate if self.flip_sign else learning_rate


def _as_groups(groups: object, what: str) -> FrozenMap:
    if not isinstance(groups, Mapping):
        raise TypeError(f"{what} must be a dict {{selector: factor}}, got {groups!r}.")
    factors = {k: fields.check_of(finite())(x, f"{what}[{k!r}]") for k, x in groups.items()}
    return FrozenMap({freeze_selector(k, what): float(x) for k, x in factors.items()})


class scale_by_group(_Scaling):
    """Multiplies the update of each group of parameters by a factor, for per-layer learning rates.

    Put it after the optimizer. Before Adam it would have no effect, since Adam divides the
    gradient's scale out.

    Sparse gradients: the step is sparse.

    Args:
        factors: Maps a selector to the factor for its parameters. A selector is a glob such as
            ``"encoder/*"``, a tuple of globs, or a function that returns a pytree of booleans. The
            first selector to match a parameter wins, and an unmatched parameter keeps its update.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        Fine-tune the encoder at a quarter of the head's learning rate.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.scale_by_group({"encoder/*": 0.25}))
        >>> grads = {"encoder": {"kernel": jnp.array(2.0)}, "head": jnp.array(2.0)}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(updates["encoder"]["kernel"], updates["head"])
        -0.5 -2.0
    """

    factors: GroupFactors = checked(_as_groups)

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Scalar]]:
        picks = [(x, flow.select(x, "scale_by_group: factors")) for x in self.factors]
        picks = [(group, paths) for group, paths in picks if paths]
        groups = first_matches(picks, "scale_by_group", whole=flow.params is not None)
        return {
            x: {"factors": self.factors[groups[x]] if x in groups else 1.0} for x in flow.leaves
        }

    @property
    def _freezes(self) -> bool:
        return 0 in self.factors.values()

    def _frozen(self, flow: Flow) -> set[Path]:
        return {path for path, x in self._before_run(flow, "").items() if x["factors"] == 0}

    def factor(self) -> Any:
        return self.factors  # Inside a step, _before_run has replaced it with the leaf's factor.


class scale_by_inverse_time(Rule):
    """Shrinks the update in inverse proportion to the number of steps that its parameter took.

    This is the ``lr_decay`` of PyTorch's Adagrad. Unlike a schedule, it does not count the steps in
    which the parameter's gradient was ``None``. At step ``t``, counted from 1:

        update = grad / (1 + decay_rate * (t - 1))

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Args:
        decay_rate: How much the denominator grows in each step.
        state_dtype: Has no effect, since this stage stores only one number for each parameter
            array.
        global_step: Whether ``t`` counts all the optimizer's steps, as Keras does, including those
            in which a parameter's gradient was ``None``.

    Examples:
        ``"b"`` has no gradient in the first step, so its decay starts one step later.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_inverse_time(1.0)
        >>> grads = {"a": jnp.array(6.0), "b": jnp.array(6.0)}
        >>> _, state = tx.update({**grads, "b": None}, tx.init(grads))
        >>> updates, state = tx.update(grads, state)
        >>> print(f"{updates['a']:.1f} {updates['b']:.1f}")
        3.0 6.0
    """

    decay_rate: Scalar = non_negative()

    when_idle = Idle.RESTS

    def slots(self) -> Slots:
        return {"factor": Slot(1.0, real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        factor = 1 / (1 + self.decay_rate * (step.count - 1))
        return factor * grad, {"factor": factor.reshape(slots["factor"].shape)}
