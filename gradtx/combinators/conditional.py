"""Running an optimizer only in the steps that a function picks."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import as_function, checked
from gradtx.core.spec.slots import incremented
from gradtx.core.tree.flow import Flow, checked_rows
from gradtx.core.tree.layout import Entry, Layout, Role

ConditionFn: TypeAlias = Callable[..., Any]


class ConditionallyMaskState(NamedTuple):
    """The state of ``conditionally_mask``, with optax's field names."""

    step: Array
    inner_state: Any


class ConditionallyTransformState(NamedTuple):
    """The state of ``conditionally_transform``, with optax's field names."""

    inner_state: Any
    step: Array


class _Conditional(Wrapper):
    inner: Any = checked(as_transform)
    should_transform_fn: ConditionFn = checked(as_function)
    forward_extra_args: bool = False

    _keeps_bare_state = True
    inner_at = ("inner_state",)

    @property
    def reads_loss(self) -> bool:
        return self.forward_extra_args

    def layout(self) -> Layout:
        return {"step": Entry(Role.COUNT)}

    def init_stage(self, flow: Flow) -> Any:
        return self.state_type(step=jnp.zeros((), jnp.int32), inner_state=super().init_stage(flow))

    def update_stage(self, flow: Flow, state: Any) -> Any:
        keywords = flow.extra_args if self.forward_extra_args else {}
        due = self.should_transform_fn(state.step, **keywords)
        if dtypes.dtype_of(due) is None or dtypes.shape_of(due):
            raise TypeError(
                f"{self.user_facing_name}: should_transform_fn must return one boolean, got {due!r}."
            )
        inner_state = self._run_if(jnp.asarray(due, bool), flow, state.inner_state)
        return self.state_type(step=incremented(state.step), inner_state=inner_state)

    def _run_if(self, due: Array, flow: Flow, state: Any) -> Any:
        return update_if(due, self.pipeline, flow, state)[0]


class conditionally_mask(_Conditional):
    """Runs ``inner`` in some steps. In the others the updates are zero, and its state stays.

    Args:
        inner: The transformation.
        should_transform_fn: From the number of steps so far to whether to run it.
        forward_extra_args: Whether that function also gets the keyword arguments of ``update``.
            Under ``train_step`` that is the loss, as ``value``.

    >>> import gradtx
    >>> tx = conditionally_mask(gradtx.sgd(1.0), lambda step: step >= 100)
    >>> print(tx.update(2.0, tx.init(1.0))[0])
    0.0
    """

    state_type = ConditionallyMaskState
    reads_updates = False


class conditionally_transform(_Conditional):
    """Like ``conditionally_mask``, but in the other steps the updates pass through unchanged.

    >>> import gradtx
    >>> tx = conditionally_transform(gradtx.clip(1.0), lambda step: step >= 100)
    >>> print(tx.update(2.0, tx.init(1.0))[0])
    2.0
    """

    state_type = ConditionallyTransformState
    hands_examples_on = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(stage.catches_up for stage in self.pipeline.walk()):
            raise ValueError(
                "conditionally_transform lets updates through to rows that have yet to catch up. "
                "Do without catch_up in there."
            )

    def _run_if(self, due: Array, flow: Flow, state: Any) -> Any:
        given = flow.copy()
        state = super()._run_if(due, flow, state)
        for old in given:
            old.values = jnp.where(due, 0, old.values.astype(old.dtype))
            new = flow.leaves[old.path]
            both = old.update if new.update is None else new.update + old.update
            new.update = checked_rows(both, old.path) if new.is_sparse else both
        return state
