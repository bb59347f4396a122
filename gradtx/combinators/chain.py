"""Transformations in sequence."""

import dataclasses
from collections.abc import Mapping, Sequence

from gradtx.base.aliases import TransformationLike
from gradtx.base.selectors import FrozenMap
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_member
from gradtx.core.transformation import Transform, stages_of
from gradtx.engine.rule_stage import joins_runs
from gradtx.engine.stage import Stage
from gradtx.rule.idle import Idle
from gradtx.transforms.scale import identity


class chain(Transform):
    """Applies transformations in order, each to the updates of the one before.

    Use it to add clipping to an optimizer, or to build an optimizer from stages. It takes optax's
    transformations and your own too. Keyword arguments of ``update`` reach every stage that accepts
    them.

    Where optax's state is a tuple, this state is a dict with one entry for each stage, under the
    stage's name, however the chains are nested. A name that repeats is numbered, as in ``scale_2``,
    and a stage that is not gradtx's own is called ``custom``.

    Sparse gradients: the step is sparse if every stage's is. A stage that is not gradtx's own makes
    it dense, and ``lazy`` refuses that stage. A chain can catch up only if nothing but scaling,
    momentum, weight decay and ``params_ema`` follows momentum, weight decay or Adam. If a stage
    other than ``params_ema`` has ``catch_up=True``, every stage with momentum, a running mean or
    weight decay needs it too.

    Args:
        *args: The transformations, in the order in which they run. With none, the updates pass
            through unchanged.

    Raises:
        TypeError: If an argument has no ``init`` and ``update``.
        ValueError: If the order cannot work, such as clipping after an Adam with ``catch_up``.

    Examples:
        Clip a gradient of norm 50 to norm 1, and then take a step with momentum.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.1, momentum=0.9))
        >>> updates, state = tx.update(jnp.array([30.0, -40.0]), tx.init(jnp.zeros(2)))
        >>> print(jnp.array_str(updates, precision=2))
        [-0.06  0.08]
        >>> list(state)
        ['clip_by_global_norm', 'scale_by_learning_rate', 'trace']
    """

    transforms: tuple[Transform, ...]

    def __init__(self, *args: TransformationLike) -> None:
        links = (as_member(tx, f"chain: argument {n}") for n, tx in enumerate(args, start=1))
        object.__setattr__(self, "transforms", tuple(links))
        self.__post_init__()

    def _stages(self) -> Sequence[Stage]:
        stages = [stage for tx in self.transforms for stage in stages_of(tx)]
        if (error := vars(self).get("_complex_error")) and joins_runs(stages[0]):
            stages[0] = dataclasses.replace(stages[0], complex_error=error)
        return stages or stages_of(identity())

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.transforms))})"


def with_complex_error(links: Sequence[Transform], error: str) -> chain:
    """Builds a chain that raises this error for a complex leaf, and is otherwise a plain chain."""
    tx = object.__new__(chain)
    object.__setattr__(tx, "_complex_error", error)
    chain.__init__(tx, *links)
    return tx


class named_chain(Transform):
    """Applies transformations in order, and keeps the state of each under a name that you choose.

    Use it in place of ``chain`` when you want to find a transformation's state by your own name for
    it.

    Sparse gradients: the step is sparse if every transformation's is. To catch up, one
    transformation must hold all the stages that catch up and all that follow them, so join those
    with ``chain``, under one name.

    Args:
        *args: ``(name, transformation)`` pairs, in the order in which they run.

    Raises:
        TypeError: If an argument is not such a pair.
        ValueError: If a name is used twice.

    Examples:
        Adam's first moment, a tenth of the clipped gradient, is found under ``"optimizer"``.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.named_chain(("clip", gradtx.clip(1.0)), ("optimizer", gradtx.adam(0.1)))
        >>> _, state = tx.update(jnp.array([30.0, -0.5]), tx.init(jnp.zeros(2)))
        >>> print(jnp.array_str(state["optimizer"]["scale_by_adam"]["mu"], precision=2))
        [ 0.1  -0.05]
    """

    transforms: Mapping[str, Transform]

    def __init__(self, *args: tuple[str, TransformationLike]) -> None:
        links: dict[str, Transform] = {}
        for pair in args:
            if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)):
                raise TypeError(f"named_chain takes (name, transformation) pairs, got {pair!r}.")
            if pair[0] in links:
                raise ValueError(f"named_chain: the name {pair[0]!r} is used twice. Rename one.")
            links[pair[0]] = as_member(pair[1], f"named_chain: {pair[0]!r}")
        object.__setattr__(self, "transforms", FrozenMap(links))
        self.__post_init__()

    def _stages(self) -> Sequence[Stage]:
        return [_Link(name, tx) for name, tx in self.transforms.items()] or stages_of(identity())

    def __repr__(self) -> str:
        return f"named_chain({', '.join(map(repr, self.transforms.items()))})"


class _Link(Wrapper):
    """One transformation of a ``named_chain``, with its state under the user's name for it."""

    name: str
    inner: Transform

    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = needs_state = False
    hands_idle_rows_on = True

    @property
    def stage_name(self) -> str:
        return self.name
