"""The optimizers of ``gradtx.optax``, and the functions that make them."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.base import dtypes
from gradtx.base.aliases import DType, OptState, Params, Updates
from gradtx.base.paths import Leaves
from gradtx.combinators import accumulate
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine import slow_weights
from gradtx.interop.optax.blank import filled
from gradtx.interop.optax.callers import is_inside_a_transformation
from gradtx.interop.optax.conversion import Export, Import
from gradtx.interop.optax.injection import InjectedRecipe, has_stateful_schedule
from gradtx.interop.optax.links import links_of
from gradtx.interop.optax.recipe import Constructor, Recipe
from gradtx.interop.optax.reshaping import check_schedules_in_step
from gradtx.interop.optax.rounding import as_optax_returns

Factory = Callable[..., optax.GradientTransformationExtraArgs]


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """Implements ``interop.adapters.Adapter``."""

    recipe: Recipe

    @property
    def transform(self) -> Transform:
        return self.recipe.transform

    @functools.cached_property
    def pair(self) -> optax.GradientTransformationExtraArgs:
        recipe = self.recipe
        _ = recipe.transform, recipe.twin  # Both check their arguments.

        # Plain functions, as optax's are, that close over nothing but a pytree.
        def init(params: Params) -> OptState:
            return Adapter(recipe).init(params)

        def update(
            updates: Updates, state: OptState, params: Params = None, **extra_args: Any
        ) -> tuple[Updates, OptState]:
            return Adapter(recipe).update(updates, state, params, extra_args, sys._getframe(1))

        update.gradtx_adapter = self  # type: ignore[attr-defined]
        return optax.GradientTransformationExtraArgs(init, update)

    def init(self, params: Params) -> OptState:
        if not jax.tree.leaves(params):  # Such as the placeholder of optax's tree_map_params.
            return self.recipe.twin.init(params)
        return self.exported(self.transform.init(params), params)

    def update(
        self,
        grads: Updates,
        state: OptState,
        params: Params,
        extra_args: dict[str, Any],
        caller: FrameType,
    ) -> tuple[Updates, OptState]:
        pipeline, links = pipeline_of(self.transform), links_of(self.recipe, state)
        reader = Import(state, self._trained(grads if params is None else params))
        updates, new = self.transform.update(
            grads, reader.chain(pipeline, links), params, **extra_args
        )
        is_narrow = any(map(dtypes.is_narrow, jax.tree.leaves((grads, state, params))))
        count = (
            functools.reduce(jnp.maximum, reader.counts) if is_narrow and reader.counts else None
        )
        if is_narrow:
            are_steps = pipeline.has("applies_a_rate") and params is not None
            are_steps = are_steps and not is_inside_a_transformation(caller, grads, params)
            updates = as_optax_returns(updates, grads, params, count, are_steps)
        return updates, Export(state, count).chain(pipeline, links, new)

    def imported(self, state: OptState, params: Params, base: OptState = None) -> OptState:
        check_schedules_in_step(state)
        reader = Import(state, self._trained(params))
        return reader.chain(pipeline_of(self.transform), links_of(self.recipe, state), base)

    def exported(self, state: OptState, params: Params) -> OptState:
        def fill(blank: OptState) -> OptState:
            links = links_of(self.recipe, blank)
            return Export(blank).chain(pipeline_of(self.transform), links, state)

        return filled(self.recipe.twin, params, fill)

    def _trained(self, params: Params) -> Leaves:
        is_pair = slow_weights.are_in_params(pipeline_of(self.transform), params)
        return Leaves(params.fast if is_pair else params)


def adapted(constructor: Constructor) -> Factory:
    """Returns a function with the signature of optax's, that builds gradtx's optimizer."""

    @functools.wraps(constructor.theirs, updated=())
    def build(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        return Adapter(Recipe.of(constructor, args, kwargs)).pair

    build.__name__ = build.__qualname__ = constructor.ours.__name__
    build.gradtx_constructor = constructor  # type: ignore[attr-defined]
    return build


_MULTI_STEPS = Constructor(optax.MultiSteps, accumulate.MultiSteps)


class MultiSteps(optax.MultiSteps):
    """``optax.MultiSteps``, with gradtx's inside."""

    __signature__ = _MULTI_STEPS.signature

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._pair = Adapter(Recipe.of(_MULTI_STEPS, args, kwargs)).pair
        super().__init__(*args, **kwargs)

    @property
    def init(self) -> Callable[..., OptState]:
        return self._pair.init

    @property
    def update(self) -> Callable[..., tuple[Updates, OptState]]:
        return self._pair.update

    def gradient_transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)


@functools.wraps(optax.inject_hyperparams)
def inject_hyperparams(
    inner_factory: Callable[..., Any],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: DType | None = None,
) -> Factory:
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    theirs = optax.inject_hyperparams(inner_factory, static, hyperparam_dtype)

    @functools.wraps(inner_factory, updated=())
    def build(*args: Any, **kwargs: Any) -> optax.GradientTransformationExtraArgs:
        call = inspect.signature(inner_factory).bind(*args, **kwargs)
        if has_stateful_schedule(call.arguments):
            return theirs(*args, **kwargs)
        recipe = InjectedRecipe.injecting(inner_factory, call, static, hyperparam_dtype)
        return theirs(*args, **kwargs) if recipe.needs_optax else Adapter(recipe).pair

    return build
