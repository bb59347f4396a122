"""The flow: the parameters and their updates so far, as they pass from stage to stage."""

import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike, Params, PyTree, Selector, Updates
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Leaves, Path, quote
from gradtx.base.selectors import select
from gradtx.engine import matching
from gradtx.engine.backend import Backend
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep, Paths, missing_params_error
from gradtx.engine.rule_step import Position, RuleStep
from gradtx.interop.masked_node import MaskedNode
from gradtx.rule.shards import split_error
from gradtx.rule.slots import Arrays
from gradtx.sparse import indexing, split_table
from gradtx.sparse.exchange import Owners
from gradtx.sparse.rows import (
    SparseRows,
    bags_of,
    coalesced_rows,
    depth_of,
    is_coalesced,
    sealed,
    unsealed,
)
from gradtx.storage.weights import followed


class CannotSkipRows(TypeError):
    """A stage that needs the whole array got rows that must stay sparse."""


class Record(NamedTuple):
    """What one stage did to a leaf in this step, for catch-up to repeat on the idle rows.

    Attributes:
        kind: A key that is equal for records that differ at most in ``position``.
        change: The rule, or the number by which the stage multiplied the update.
        position: The leaf's position in the rule's ``leaf_counts``.
    """

    kind: Hashable
    change: RuleStep | Array
    position: Position = 0


@dataclasses.dataclass
class Leaf:
    """One parameter and its update so far.

    ``values``, ``read`` and ``write`` work on the rows of a sparse update, and on the whole array
    otherwise, so stages need not tell the two apart. They need a leaf that ``resolve`` has been
    called on. Under catch-up, ``values`` has neither the idle rows' updates nor the ``drift``.

    Attributes:
        path: The leaf's keys in the pytree.
        param: The parameter, or ``None`` if ``update`` was called without parameters.
        update: An array, ``SparseRows``, or ``None`` to skip the leaf. After ``resolve``, rows are
            coalesced and their padding is zero. Before it, ids may repeat.
        enabled: Whether the leaf takes this step, where that is only known at run time.
        drift: Under catch-up, how far the missed steps move the weights. It is added to the
            finished update.
        pending: A step with no slots, which waits to share the next run's pass over the leaf.
        stepped: The new parameter, once a back end has applied the update.
        records: In a sparse step under catch-up, a record of each stage so far, for the history.
        row_shape: In such a step, the shape of one row as the rules see it.
        rounded: If ``param`` is a master copy, the model's low-precision parameter. The user may
            have edited it, and a flush must update it too.
        owners: The devices that hold the parameter's rows, if those are known to be split. Each
            device then has only a part of a sparse update.
    """

    path: Path
    param: Any = None
    update: Any = None
    enabled: Array | None = None
    drift: Array | None = None
    pending: LeafStep | None = None
    stepped: Array | None = None
    records: tuple[Record, ...] | None = None
    row_shape: tuple[int, ...] = ()
    rounded: Array | None = None
    owners: Owners | None = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.update, SparseRows)

    @property
    def is_stack(self) -> bool:
        """Whether the update is rows of stacked tables, whose ids index two axes."""
        return self.is_sparse and depth_of(self.update) == 2

    @property
    def values(self) -> Array:
        return self.update.values if self.is_sparse else self.update

    @values.setter
    def values(self, values: Array) -> None:
        values = self.if_enabled(values, 0)
        if self.is_sparse:
            ids = self.update.indices
            self.update = coalesced_rows(
                ids, indexing.zero_padding(ids, values), self.update.num_rows
            )
        else:
            self.update = values

    @property
    def dtype(self) -> np.dtype:
        """The dtype to compute in."""
        known = (x for x in (self.update, self.param) if x is not None)
        return dtypes.wide(*map(dtypes.dtype_of, known))

    def read(self, table: indexing.AnyArray) -> Array:
        """Returns the rows of ``table`` that the update has, or all of it for a dense update."""
        if not self.is_sparse:
            return jnp.asarray(table)
        return split_table.read_rows(self.owners, table, self.update.indices, depth_of(self.update))

    def write(self, table: indexing.AnyArray, new: Array) -> Array:
        """Returns ``table`` with the part that ``read`` returns replaced by ``new``."""
        if self.is_sparse:
            ids = self.if_enabled(self.update.indices, indexing.PADDING)
            return split_table.write_rows(self.owners, table, ids, new, depth_of(self.update))
        return self.if_enabled(new.astype(dtypes.dtype_of(table)), table)

    def scale(self, factor: Array) -> None:
        """Multiplies the update by ``factor``, including that of idle rows that catch up later."""
        self.values = (factor * self.values).astype(self.dtype)
        self.note(Record(id(factor), factor))

    def note(self, record: Record) -> None:
        """Records what a stage did, if this step is being added to a catch-up history."""
        if self.records is not None:
            self.records += (record,)

    def if_enabled(self, value: ArrayLike, otherwise: ArrayLike) -> Any:
        return value if self.enabled is None else jnp.where(self.enabled, value, otherwise)

    def enable_only_if(self, flag: Array) -> None:
        self.enabled = flag if self.enabled is None else self.enabled & flag

    def weights(self, reader: str) -> Array:
        """Returns the caught-up weights that the update is for. ``reader`` is named in errors."""
        if self.param is None:
            raise missing_params_error(reader, self.path)
        weights = self.read(self.param)
        if self.rounded is not None:
            weights = followed(weights, self.read(self.rounded))
        weights = weights.astype(self.dtype)
        return weights if self.drift is None else weights + self.drift

    def resolve(self) -> None:
        """Coalesces the rows and does the pending work, so that a stage can read the update."""
        if self.is_sparse and not is_coalesced(self.update):
            self.update = split_table.coalesced(self.owners, self.update)
        pending, self.pending = self.pending, None
        if pending and self.update is not None:
            step = dataclasses.replace(pending, enabled=None, paths=Paths([self.path]))
            self.values = step(step.inputs(self.arrays({})), {}).update

    def arrays(self, slots: Mapping[str, Arrays], **more: Any) -> LeafArrays[Array]:
        """Returns the leaf and its slots in the form that back ends take."""
        param, rounded = (None if x is None else jnp.asarray(x) for x in (self.param, self.rounded))
        bags = bags_of(self.update) if self.is_sparse else None
        return LeafArrays(self.update, slots, param, self.drift, rounded, bags=bags, **more)

    def follow_edits(self) -> None:
        """Takes the user's edits into the whole master copy, for stages that read ``param``."""
        if self.rounded is not None:
            self.param, self.rounded = followed(self.param, jnp.asarray(self.rounded)), None

    def settle(self) -> None:
        """Finishes the update: resolves it, and adds the drift from catch-up."""
        self.resolve()
        if self.drift is not None and self.update is not None:
            self.values, self.drift = self.values + self.drift, None


@dataclasses.dataclass
class Flow:
    """The leaves that a stage acts on. Stages change the leaves in place.

    Attributes:
        leaves: Each leaf by its path.
        grads: The gradients as they were given. For ``init`` and ``flush``, the parameters.
        params: All the parameters, if they were given.
        extra_args: The keyword arguments of ``update``.
        backend: What executes the rules.
        goal: What the stage is to leave in the leaves. Only the last one can finish the updates.
        seed: The seed with which a back end rounds narrow parameters.
        is_dry_run: Whether the step is traced only to describe it, and so lacks extra arguments.
        current: The leaves that are known to have no lagging row.
        per_example: Whether updates may have leading batch axes, for a stage that reduces them.
        is_lazy: Whether the stage is inside ``lazy``, and so must leave idle rows alone.
        has_slow_params: Whether the user passed ``LookaheadParams``, and so owns the slow weights.
        gradient_flags: The values of ``Leaf.enabled`` that only say whether a leaf had a gradient.
            The step counts for the whole tree even if they are all false.
        split: For each leaf that ``shard_map`` has split, the mesh axes that split it.
        frozen: The leaves that an enclosing chain has frozen. They have no update.
        densified: For each leaf whose ``SparseRows`` a stage has made dense, the reason. All the
            flows of one step share it.
    """

    leaves: dict[Path, Leaf]
    grads: Leaves
    params: Leaves | None
    extra_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    backend: Backend = dataclasses.field(default_factory=Backend)
    goal: Goal = Goal.NEXT_STAGE
    seed: Array | None = None
    is_dry_run: bool = False
    current: Collection[Path] = ()
    per_example: bool = False
    is_lazy: bool = False
    has_slow_params: bool = False
    gradient_flags: tuple[Array | None, ...] = ()
    split: Mapping[Path, MeshAxes] = dataclasses.field(default_factory=dict)
    frozen: frozenset[Path] = frozenset()
    densified: dict[Path, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_params(cls, tree: Params) -> "Flow":
        """Makes a flow for ``init``. Each parameter stands in for its own dense update."""
        params = Leaves(tree)
        matching.check_against_params(params, params, "gradient")
        trained = (path for path, param in params.items() if dtypes.is_trainable(param))
        return cls(
            {path: Leaf(path, params[path], params[path]) for path in trained}, params, params
        )

    @classmethod
    def of_grads(
        cls,
        tree: Updates,
        params_tree: Params = None,
        per_example: bool = False,
        owners: Mapping[Path, Owners] | None = None,
        **fields: Any,
    ) -> "Flow":
        """Checks the gradients against the parameters, and makes the flow for a step."""
        grads = Leaves(tree)
        params = None if params_tree is None else Leaves(params_tree)
        if params is not None:
            matching.check_against_params(grads, params, "gradient", per_example=per_example)
        leaves, split = {}, {}
        for path, grad in grads.items():
            param = None if params is None else params.get(path)
            trained = param is None or dtypes.is_trainable(param)
            update = _as_update(grad, path) if trained else None
            leaf = leaves[path] = Leaf(
                path, param, update, owners=owners.get(path) if owners else None
            )
            known = (leaf.values,) if param is None else (leaf.values, param)
            if update is not None and (over := meshes.split_axes(*known)):
                split[path] = over
        return cls(leaves, grads, params, per_example=per_example, split=split, **fields)

    def __iter__(self) -> Iterator[Leaf]:
        """Yields the leaves that have an update."""
        return (leaf for leaf in self.leaves.values() if leaf.update is not None)

    @property
    def real_dtype(self) -> np.dtype:
        """The dtype for numbers that all the leaves share."""
        return dtypes.real(dtypes.wide(*(leaf.dtype for leaf in self)))

    @property
    def is_enabled(self) -> Array | None:
        """Whether any leaf takes this step, or ``None`` if one is sure to."""
        flags = {id(leaf.enabled): leaf.enabled for leaf in self}
        is_sure = not flags or any(id(x) in flags for x in (None, *self.gradient_flags))
        return None if is_sure else jnp.any(jnp.array(list(flags.values())))

    def split_of(self, leaf: Leaf) -> MeshAxes:
        return self.split.get(leaf.path, ())

    def check_not_split(self, reader: str) -> None:
        for leaf in filter(self.split_of, self):
            raise split_error(reader, leaf.path, self.split_of(leaf))

    def resolve(self) -> None:
        """Coalesces rows and does any pending work, for a stage that reads the updates."""
        groups: dict[Hashable, list[Leaf]] = {}
        for leaf in self:
            if leaf.is_sparse and not (is_coalesced(leaf.update) or leaf.owners):
                groups.setdefault(_type_of_rows(leaf.update), []).append(leaf)
        for group in groups.values():
            summed = self.backend.coalesce([x.update for x in group], [x.path for x in group])
            for leaf, rows in zip(group, summed, strict=True):
                leaf.update = rows
        for leaf in self:
            leaf.resolve()

    def scale(self, *factors: Array) -> None:
        """Has the next run multiply every update by these factors. No other work may be pending."""
        pending = LeafStep(factors=factors)
        for leaf in self:
            leaf.pending = pending

    def densify(self, reason: str) -> None:
        """Turns each ``SparseRows`` update into the array that it means, for the stated reason."""
        for leaf in (x for x in self if x.is_sparse):
            if self.is_lazy or leaf.records is not None:
                raise CannotSkipRows(
                    f"{reason}, so it cannot {'be lazy' if self.is_lazy else 'catch up'} on the "
                    f"SparseRows gradient of {quote(leaf.path)}.\n"
                    f"  Do without {'lazy' if self.is_lazy else 'catch_up'}, or give that leaf "
                    "another optimizer with partition()."
                )
            leaf.settle()
            leaf.update, self.densified[leaf.path] = leaf.update.to_dense(), reason
            leaf.follow_edits()

    def loss(self, reader: str) -> Array:
        """Returns the ``value`` argument of ``update``. ``reader`` is named in errors."""
        value = self.extra_args.get("value")
        if dtypes.dtype_of(value) is None or dtypes.shape_of(value):
            raise TypeError(
                f"{reader} needs the loss as a single number, got {value!r}. "
                "Call update(grads, state, params, value=loss)."
            )
        return jnp.asarray(value)

    def check_reduced(self) -> None:
        """Raises an error if per-example gradients still have their batch axes."""
        for leaf in (x for x in self if x.param is not None) if self.per_example else ():
            what = f"the gradient of {quote(leaf.path)}"
            matching.check_shape(leaf.update, dtypes.shape_of(leaf.param), what, "the parameter")

    def for_init(self) -> "Flow":
        """Returns the same leaves as ``init`` would see them. The flow must have parameters."""
        whole = Flow.of_params(None if self.params is None else self.params.tree)
        own = whole.only({x for x in whole.leaves if self.grads.covering(x) in self.leaves})
        for path in own.leaves.keys() & self.leaves.keys():  # A wrapper may have replaced these.
            own.leaves[path].param = own.leaves[path].update = self.leaves[path].param
        return own

    def copy(self) -> "Flow":
        """Returns a flow with copies of the leaves, which a ``lax.cond`` branch may change."""
        leaves = {path: dataclasses.replace(leaf) for path, leaf in self.leaves.items()}
        return dataclasses.replace(self, leaves=leaves)

    @property
    def reference(self) -> Leaves:
        """The tree that selectors see: the parameters, or else the gradients."""
        if self.params is not None:
            return self.params
        shapes = {
            path: jax.ShapeDtypeStruct(grad.shape, grad.dtype)
            for path, grad in self.grads.items()
            if isinstance(grad, SparseRows)
        }
        return Leaves(self.grads.rebuild({**self.grads, **shapes}))

    def select(self, selector: Selector, what: str) -> set[Path]:
        return select(selector, self.reference, what, whole=self.params is not None)

    def only(self, paths: Collection[Path]) -> "Flow":
        leaves = {path: leaf for path, leaf in self.leaves.items() if path in paths}
        return dataclasses.replace(self, leaves=leaves)

    def part(self, paths: Collection[Path]) -> "Flow":
        """Returns these leaves, as ``only`` does, and any ``None`` gradient that covers them."""
        above = {path[:length] for path in paths for length in range(len(path))}
        return self.only(above.union(paths))

    def own_extra_args(self) -> dict[str, Any]:
        """Returns the extra arguments. In any gradient-shaped one, other leaves are masked out."""

        def own(argument: PyTree) -> PyTree:
            leaves = Leaves(argument)
            if leaves.keys() != self.grads.keys():
                return argument
            others = {path: MaskedNode() for path, x in leaves.items() if dtypes.is_trainable(x)}
            return leaves.rebuild(others | {path: leaves[path] for path in self.leaves})

        return {name: own(argument) for name, argument in self.extra_args.items()}

    def updates(self) -> Updates:
        """Returns the finished updates, in the structure of the gradients."""
        updates = {}
        for path, leaf in self.leaves.items():
            leaf.settle()
            grad = self.grads[path]
            if leaf.update is not None:
                updates[path] = sealed(leaf.update) if leaf.is_sparse else leaf.update
            elif dtypes.dtype_of(grad) is not None:
                # Zeros and not None, so that code which adds with `p + u` leaves integers alone.
                like = grad if leaf.param is None else leaf.param
                usable = dtypes.is_kind(like, jnp.number) or dtypes.is_kind(like, jnp.bool_)
                dtype = dtypes.dtype_of(like) if usable else jnp.int32
                updates[path] = jnp.zeros(dtypes.shape_of(grad), dtype)
        return self.grads.rebuild(updates)


def _type_of_rows(rows: SparseRows) -> Hashable:
    """Returns a key that is equal for rows that can be coalesced in one call."""
    arrays, structure = jax.tree.flatten((rows.indices, rows.values, bags_of(rows)))
    is_sparse = indexing.is_known_greater(rows.num_rows, rows.indices.shape[0])
    return is_sparse or (rows.num_rows,), structure, *map(jax.typeof, arrays)


def _as_update(grad: ArrayLike | SparseRows | None, path: Path) -> Array | SparseRows | None:
    if grad is None:
        return None
    matching.check_is_array(grad, path, "gradient")
    if isinstance(grad, SparseRows):
        return checked_rows(grad, path)
    if dtypes.is_trainable(grad):
        return jnp.asarray(grad)
    return jnp.asarray(grad, jnp.float32) if dtypes.is_kind(grad, jnp.integer) else None


def checked_rows(rows: SparseRows, path: Path) -> SparseRows:
    """Checks the rows and flattens their ids. Errors name the leaf's path."""
    try:
        return unsealed(rows)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"at {quote(path)}, {error}") from None
