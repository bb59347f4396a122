"""Running an optimizer only in the steps that a function picks."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, OptState, TransformationLike
from gradtx.base.paths import Path
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_member
from gradtx.engine.flow import Flow, checked_rows
from gradtx.engine.layout import Entry, Layout, Role
from gradtx.rule.fields import as_function, checked
from gradtx.rule.slots import incremented

ConditionFn = TypeAliasType("ConditionFn", Callable[..., ArrayLike])
"""A function ``(step, **extra_args) -> bool`` that says whether to run in this step."""


class ConditionallyMaskState(NamedTuple):
    """The state of ``conditionally_mask``, with optax's field names.

    Attributes:
        step: The number of ``update`` calls so far, whether or not they ran the transformation.
        inner_state: The state of the wrapped transformation.
    """

    step: Array
    inner_state: OptState


class ConditionallyTransformState(NamedTuple):
    """The state of ``conditionally_transform``, with optax's field names.

    Attributes:
        inner_state: The state of the wrapped transformation.
        step: The number of ``update`` calls so far, whether or not they ran the transformation.
    """

    inner_state: OptState
    step: Array


class _Conditional(Wrapper):
    inner: TransformationLike = checked(as_member)
    should_transform_fn: ConditionFn = checked(as_function)
    forward_extra_args: bool = False

    _keeps_bare_state = hands_idle_rows_on = True
    inner_state_keys = ("inner_state",)

    @property
    def reads_loss(self) -> bool:
        return self.forward_extra_args

    def layout(self) -> Layout:
        return {"step": Entry(Role.COUNT)}

    def init_stage(self, flow: Flow) -> OptState:
        return self.state_type(step=jnp.zeros((), jnp.int32), inner_state=super().init_stage(flow))

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        keywords = flow.extra_args if self.forward_extra_args else {}
        due = self.should_transform_fn(state.step, **keywords)
        if dtypes.dtype_of(due) is None or dtypes.shape_of(due):
            raise TypeError(
                f"{self.user_facing_name}: should_transform_fn must return one boolean, "
                f"got {due!r}."
            )
        inner_state = self._run_if(jnp.asarray(due, bool), flow, state.inner_state)
        return self.state_type(step=incremented(state.step), inner_state=inner_state)

    def _run_if(self, due: Array, flow: Flow, state: OptState) -> OptState:
        return update_if(due, self.pipeline, flow, state)[0]


class conditionally_mask(_Conditional):
    """Runs a transformation only in the steps that a function picks, and zeroes the other updates.

    Use it to update a model only in some steps, or to start training part of a model late. A
    skipped step leaves the state of ``inner`` unchanged, its step count included. To let the
    updates of skipped steps through, use ``conditionally_transform``.

    Sparse gradients: the step is as sparse as that of ``inner``. To catch up, put the whole chain
    inside this wrapper.

    Args:
        inner: The transformation to run in the chosen steps.
        should_transform_fn: A function from the number of earlier ``update`` calls, as an array, to
            a boolean that says whether to run ``inner``. It must be traceable to work under
            ``jit``.
        forward_extra_args: Whether ``should_transform_fn`` also gets the keyword arguments of
            ``update``. ``train_step`` then passes the loss, as ``value``.

    Examples:
        Update in every second step.

        >>> import gradtx
        >>> tx = gradtx.conditionally_mask(gradtx.sgd(0.5), lambda step: step % 2 == 0)
        >>> state = tx.init(0.0)
        >>> for _ in range(3):
        ...     update, state = tx.update(2.0, state)
        ...     print(update)
        -1.0
        0.0
        -1.0
    """

    state_type = ConditionallyMaskState
    reads_updates = False


class conditionally_transform(_Conditional):
    """Runs a transformation only in the steps that a function picks, and is a no-op in the others.

    Use it to turn a stage of a chain on or off, such as clipping during warmup. A skipped step
    passes the updates through unchanged, and leaves the state of ``inner`` unchanged too. To zero
    the updates of skipped steps, use ``conditionally_mask``.

    Sparse gradients: the step is as sparse as that of ``inner``, but nothing inside this wrapper or
    beside it can catch up, even under ``TrainState``.

    Args:
        inner: The transformation to run in the chosen steps.
        should_transform_fn: A function from the number of earlier ``update`` calls, as an array, to
            a boolean that says whether to run ``inner``. It must be traceable to work under
            ``jit``.
        forward_extra_args: Whether ``should_transform_fn`` also gets the keyword arguments of
            ``update``. ``train_step`` then passes the loss, as ``value``.

    Examples:
        Clip only in the first two steps.

        >>> import gradtx
        >>> tx = gradtx.conditionally_transform(gradtx.clip(1.0), lambda step: step < 2)
        >>> state = tx.init(0.0)
        >>> for _ in range(3):
        ...     update, state = tx.update(5.0, state)
        ...     print(update)
        1.0
        1.0
        5.0
    """

    state_type = ConditionallyTransformState
    hands_examples_on = allows_catch_up = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(stage.catches_up for stage in self.pipeline.walk()):
            raise ValueError(
                "conditionally_transform lets updates through to rows that have yet to catch up. "
                "Turn off catch_up in the transformation that it wraps."
            )

    def frozen_by(self, flow: Flow) -> set[Path]:
        return set()

    def _run_if(self, due: Array, flow: Flow, state: OptState) -> OptState:
        incoming, frozen = flow.copy(), self.pipeline.frozen_leaves(flow)
        state = super()._run_if(due, flow, state)
        # In a skipped step the inner updates are zero, so adding the incoming ones passes them on.
        for old in incoming:
            old.values = jnp.where(due, 0, old.values.astype(old.dtype))
            new = flow.leaves[old.path]
            both = old.update if new.update is None else new.update + old.update
            new.update = checked_rows(both, old.path).coalesce() if new.is_sparse else both
            if new.enabled is not None:
                new.enabled = jnp.where(due, new.enabled, old.if_enabled(True, False))
            if old.path in frozen:
                new.enable_only_if(~due)
        return state
