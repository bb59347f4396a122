"""The static half of a ``TrainState``: how its arrays map to the trees that are trained."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import OptState, Params, PyTree, TransformationLike
from gradtx.base.flat_tree import Flat, Form, flattened, mismatch
from gradtx.base.jax_internals import Tracer, is_traced
from gradtx.base.paths import Leaves, join
from gradtx.combinators.precision import dynamic_loss_scale
from gradtx.core.foreign import Foreign, as_member
from gradtx.core.transformation import StageList, Transform, catches_up, pipeline_of
from gradtx.engine import nested
from gradtx.engine.layout import keys_of
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Part
from gradtx.sparse.split_table import Specs, specs_of
from gradtx.state.flush import flush
from gradtx.train_state.sparse_tx import needed_arguments, sparse_tx_for
from gradtx.transforms.scale import identity

WEIGHTS, OPTIMIZER, LOSS_SCALE = "stored_weights", "optimizer", "loss_scale"
RESTORE_WITH = "restore_with"

Stored: TypeAlias = dict[str, Flat]
"""The arrays that a step donates, under those four keys. This is the checkpoint's format."""


class Forms(NamedTuple):
    weights: Form
    optimizer: Form


class Plan:
    """An optimizer and the forms of the trees that it trains. Equal plans share compiled steps.

    Attributes:
        tx: The optimizer as the user gave it.
        transform: The same, as gradtx runs it.
        sparse_tx: That optimizer, with catch-up turned on wherever it gives the dense result.
        compilations: How many steps have been built for each loss's source code.
        weights: The first function that was given as ``weight``, for each source code.
        specs: How the weights were split over a mesh when they were last outside a trace. It only
            chooses between ways to the same result, so equality and pickles ignore it.
    """

    def __init__(
        self, tx: TransformationLike, forms: Forms, sparse_tx: StageList | None = None
    ) -> None:
        self.tx, self.transform, self.forms = tx, as_member(tx, "TrainState: tx"), forms
        self.sparse_tx = sparse_tx or sparse_tx_for(self.transform)
        self._hash = hash((type(tx), forms.weights.keys, forms.optimizer.keys))
        self.compilations: collections.Counter[object] = collections.Counter()
        self.weights: dict[object, Callable[..., Any]] = {}
        pipeline_of(self.sparse_tx).on_densified = lambda reasons, grads: None
        self.specs: Specs = ()
        self.flattened: Any = None  # See partial_restore.py.
        self._by_specs: dict[Specs, Plan] = {self.specs: self}

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        try:
            return isinstance(other, Plan) and (self.tx, self.forms) == (other.tx, other.forms)
        except jax.errors.TracerBoolConversionError:  # A traced hyperparameter.
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.tx, self.forms)

    def __repr__(self) -> str:
        return f"Plan({self.tx!r})"

    def seeing(self, stored: Stored) -> "Plan":
        """Returns the plan with the ``specs`` of these arrays, if they show their shardings."""
        weights = jax.tree.leaves(stored[WEIGHTS]) if isinstance(stored, dict) else []
        if not weights or isinstance(weights[0], Tracer) or not hasattr(weights[0], "sharding"):
            return self
        if (specs := specs_of(stored[WEIGHTS])) not in self._by_specs:
            self._by_specs[specs] = other = Plan(self.tx, self.forms, self.sparse_tx)
            other.specs, other._by_specs = specs, self._by_specs
        return self._by_specs[specs]

    def unpack(self, stored: Stored) -> tuple[Params, OptState]:
        """Returns the parameters and the state of ``sparse_tx``, in which rows may lag."""
        weights, optimizer = self.forms
        return weights.tree(stored[WEIGHTS]), optimizer.tree(stored[OPTIMIZER])

    def pack(self, stored: Stored, params: Params, state: OptState) -> Stored:
        return {**stored, WEIGHTS: flattened(params)[0], OPTIMIZER: flattened(state)[0]}

    def users_state(self, state: OptState, clock: Callable[[Part], PyTree]) -> OptState:
        """Converts a state of ``sparse_tx`` to one of ``tx``. ``clock`` makes any clock for it."""
        for *outer, name in (part.keys for part in _clocks(self.sparse_tx)):
            chain = nested.get(state, tuple(outer))
            state = nested.put(state, tuple(outer), {k: chain[k] for k in chain if k != name})
        for part in _clocks(self.transform):
            chain = {**nested.get(state, part.keys[:-1]), part.name: clock(part)}
            state = nested.put(state, part.keys[:-1], dict(sorted(chain.items())))
        return state

    def settings(self, stored: Stored) -> OptState:
        """Returns a state of ``tx`` in which only counts and hyperparameters are up to date."""
        return self.users_state(
            self.unpack(stored)[1], lambda part: dict.fromkeys(keys_of(part.entries), 0)
        )

    def slots_of(self, opt_state: OptState) -> Flat:
        """Returns the arrays of a state of ``tx`` that the stored state has too."""
        return _without(flattened(opt_state)[0], [part.keys for part in _clocks(self.transform)])

    def own_slots(self, stored: Stored) -> Flat:
        return _without(stored[OPTIMIZER], [part.keys for part in _clocks(self.sparse_tx)])

    def flushed_pair(self, params: Params, opt_state: OptState) -> tuple[Params, OptState]:
        """Flushes a pair from the user, whose rows may lag if ``tx`` has ``catch_up=True``."""
        tx = self.transform
        if catches_up(tx) or (_has_foreign_stage(tx) and not is_traced(opt_state)):
            return flush(tx, params, opt_state)
        return params, opt_state

    def rounding_key(self, step: jax.Array) -> jax.Array | None:
        """Returns a key from the step for another library's optimizer, which may keep no count."""
        return jax.random.key(step) if isinstance(self.transform, Foreign) else None

    def with_loss_scale(
        self, stored: Stored, state: OptState
    ) -> tuple[Transform, OptState, Callable[[OptState], tuple[Flat, OptState]]]:
        """Returns a new copy of ``sparse_tx`` with its state, inside a loss scale if one is stored.

        The last result splits that optimizer's next state into the scale and the rest.
        """
        if not stored[LOSS_SCALE]:
            return (
                StageList(self.sparse_tx.stages, self.sparse_tx.bare),
                state,
                lambda new: ({}, new),
            )
        tx = dynamic_loss_scale(self.sparse_tx)

        def split(new: OptState) -> tuple[Flat, OptState]:
            scale = dict(new[tx.stage_name])
            return scale, scale.pop("inner_state")

        return tx, {tx.stage_name: {**stored[LOSS_SCALE], "inner_state": state}}, split


def start(tx: TransformationLike, params: Params, opt_state: OptState) -> tuple[Plan, Stored]:
    """Returns the plan and the arrays of a new state, which share no buffer with the caller's."""
    transform = as_member(tx, "TrainState: tx")
    sparse_tx, (weights, form) = sparse_tx_for(transform), flattened(params)
    if not any(map(dtypes.is_trainable, jax.tree.leaves(weights))) and jax.tree.leaves(params):
        raise TypeError(f"TrainState: params holds no real or complex array, got {params!r:.80}.")
    params = form.tree(weights := owned(weights))
    slots, state_form = flattened(initial_state(sparse_tx, params))
    if _has_foreign_stage(sparse_tx):
        slots = owned(slots)  # Another library's init may return the parameters themselves.
    plan = Plan(tx, Forms(form, state_form), sparse_tx)
    stored = {WEIGHTS: weights, OPTIMIZER: slots, LOSS_SCALE: _loss_scale(sparse_tx, weights)}
    stored[RESTORE_WITH] = dict(needed_arguments(sparse_tx, slots))
    if opt_state is None:
        return plan, stored
    new, opt_state = plan.flushed_pair(params, opt_state)
    given = plan.slots_of(opt_state)
    if difference := mismatch(given, plan.own_slots(stored)):
        raise ValueError(
            f"TrainState: opt_state does not fit this optimizer and these parameters: {difference}."
            "\n  Convert it with state.migrate(params=..., tx=...), or with "
            "gradtx.migrate(opt_state, tx, params)."
        )
    return plan, {**plan.pack(stored, new, ()), OPTIMIZER: slots | placed_like(given, slots)}


def initial_state(tx: Transform, params: Params) -> OptState:
    if _has_foreign_stage(tx):  # It cannot take a module's functions and Python numbers.
        leaves = Leaves(params, static_floats=True)
        params = leaves.rebuild({k: x for k, x in leaves.items() if dtypes.is_trainable(x)})
    return tx.init(params)


def owned(arrays: Flat) -> Flat:
    """Copies arrays, so that a step may donate them. Python numbers become arrays."""
    return jax.tree.map(lambda x: jnp.array(x, dtypes.dtype_of(x)), arrays)


def placed_like(arrays: Flat, like: Flat) -> Flat:
    """Copies arrays into the dtypes of those in ``like``, and onto their mesh."""

    def one(new: Any, old: Any) -> Any:
        new, sharding = jnp.array(new, old.dtype), meshes.known_sharding(old)
        is_placed = not sharding or meshes.known_sharding(new) or isinstance(old, Tracer)
        return new if is_placed else jax.device_put(new, sharding)

    return {
        key: jax.tree.map(one, _in_box_of(like[key], x), like[key]) for key, x in arrays.items()
    }


def _in_box_of(like: Any, value: Any) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(value))


def _loss_scale(sparse_tx: Transform, weights: Flat) -> Flat:
    """Returns the state of a loss scale if float16 weights need one, and else nothing."""
    has_own = any(isinstance(stage, dynamic_loss_scale) for stage in pipeline_of(sparse_tx).walk())
    if has_own or all(x.dtype != jnp.float16 for x in jax.tree.leaves(weights)):
        return {}
    (state,) = dynamic_loss_scale(identity()).init(weights).values()
    return {key: x for key, x in state.items() if key != "inner_state"}


def _has_foreign_stage(tx: Transform) -> bool:
    return any(stage.is_foreign for stage in pipeline_of(tx).walk())


def _clocks(tx: Transform) -> list[Part]:
    return [part for part in pipeline_of(tx).parts() if part.stage.is_clock]


def _without(arrays: Flat, subtrees: list[Keys]) -> Flat:
    prefixes = tuple(f"{join(keys)}/" for keys in subtrees)
    return {key: x for key, x in arrays.items() if not key.startswith(prefixes)}
