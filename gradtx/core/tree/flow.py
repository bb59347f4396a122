"""What passes from stage to stage during one call."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import PyTree, Selector
from gradtx.core.backends import xla
from gradtx.core.backends.batch import Batch, Member
from gradtx.core.backends.dispatch import Kernels
from gradtx.core.leaf.history import Passage
from gradtx.core.leaf.link import Link, Numbers
from gradtx.core.leaf.step import LeafStep, Scalars, missing_params_error, rescaled
from gradtx.core.spec.slots import Arrays
from gradtx.core.tree import matching
from gradtx.masked_node import MaskedNode
from gradtx.paths import Leaves, Path, quote
from gradtx.selectors import select
from gradtx.sparse import indexing
from gradtx.sparse.rows import (
    SparseRows,
    depth_of,
    distinct_rows,
    is_coalesced,
    with_checksum,
    without_checksum,
)


class Pending(NamedTuple):
    """Work that needs no slot, and so no pass of its own: a scaling, and then some rules."""

    factors: tuple[Array, ...] = ()
    links: tuple[Link, ...] = ()
    numbers: Mapping[str, Numbers] = {}


@dataclasses.dataclass
class Leaf:
    """One parameter and its update so far.

    ``values``, ``read`` and ``write`` deal in the rows of a sparse update and in the whole array
    otherwise, so stages need not tell the two apart. They are for a leaf that has been resolved.

    Attributes:
        update: An array, rows, or ``None`` to skip the leaf. Resolved rows are coalesced, and their
            padding is zero. Until then a native kernel may take them as they came.
        pending: What is still to be done to the update, in the next run's kernel.
        enabled: Whether the leaf has a gradient, where that is only known at run time.
        drift: Under catch-up, how far the missed steps move it. It joins the finished update.
        passages: In a sparse step under catch-up, what the stages so far have done to it.
        row_shape: In such a step, the shape of the rows that the rules see.
        rounded: Where ``param`` is a master copy, the parameter itself, for a flush to update.
        stepped: The new parameter, once a kernel has applied the update.
    """

    path: Path
    param: Any = None
    update: Any = None
    enabled: Array | None = None
    drift: Array | None = None
    pending: Pending = dataclasses.field(default_factory=Pending)
    stepped: Array | None = None
    passages: tuple[Passage, ...] | None = None
    row_shape: tuple[int, ...] = ()
    rounded: Array | None = None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.update, SparseRows)

    @property
    def values(self) -> Array:
        return self.update.values if self.is_sparse else self.update

    @values.setter
    def values(self, values: Array) -> None:
        values = self.if_enabled(values, 0)
        if self.is_sparse:
            ids = self.update.indices
            self.update = distinct_rows(
                ids, indexing.zero_padding(ids, values), self.update.num_rows
            )
        else:
            self.update = values

    @property
    def dtype(self) -> Any:
        """The dtype to compute in."""
        known = (x for x in (self.update, self.param) if x is not None)
        return dtypes.wide(*map(dtypes.dtype_of, known))

    def read(self, table: Any) -> Array:
        if self.is_sparse:
            return indexing.read_rows(table, self.update.indices, depth_of(self.update))
        return jnp.asarray(table)

    def write(self, table: Any, new: Array) -> Array:
        if self.is_sparse:
            ids = self.if_enabled(self.update.indices, indexing.PADDING)
            return indexing.write_rows(table, ids, new, depth_of(self.update))
        return self.if_enabled(new.astype(dtypes.dtype_of(table)), table)

    def scale(self, factor: Array) -> None:
        """Multiplies the update of every row, of those that catch up later too."""
        self.values = (factor * self.values).astype(self.dtype)
        self.note(Passage(id(factor), None, factor))

    def note(self, passage: Passage) -> None:
        if self.passages is not None:
            self.passages += (passage,)

    def if_enabled(self, value: Any, otherwise: Any) -> Any:
        return value if self.enabled is None else jnp.where(self.enabled, value, otherwise)

    def weights(self, reader: str) -> Array:
        """The parameter as this step finds it, caught up if it lags."""
        if self.param is None:
            raise missing_params_error(reader, self.path)
        weights = self.read(self.param).astype(self.dtype)
        return weights if self.drift is None else weights + self.drift

    def resolve(self) -> None:
        """Does to the update what was left for the next run, for a stage that reads it."""
        if self.is_sparse and not is_coalesced(self.update):
            self.update = self.update.coalesce()
        (factors, links, numbers), self.pending = self.pending, Pending()
        if links and self.update is not None:
            batch = Batch(Scalars(numbers, None, factors, self.enabled), {}, [self.member({})])
            step = LeafStep(links, path=self.path)
            self.update = xla.run_directly(step, batch).update
        elif factors and self.update is not None:
            self.values = rescaled(self.values, factors, self.dtype)

    def member(self, slots: Mapping[str, Arrays], key: Array | None = None) -> Member:
        """As a back end takes it."""
        param = None if self.param is None else jnp.asarray(self.param)
        return Member(self.update, param, self.drift, slots, key)

    def settle(self) -> None:
        """Makes the update whole, with the drift in it."""
        self.resolve()
        if self.drift is not None and self.update is not None:
            self.values, self.drift = self.values + self.drift, None


@dataclasses.dataclass
class Flow:
    """The leaves that a stage acts on. Stages change the leaves in place.

    Attributes:
        grads: The gradients as they were given. For ``init`` and ``flush``, the parameters.
        params: All the parameters, if they were given.
        kernels: Unless it is ``None``, native kernels may run.
        is_final: Whether no later stage changes these updates, so that a kernel may apply them.
        key: The PRNG key that narrow parameters are then rounded with.
        current: The leaves that are known to have no row that lags.
        per_example: Whether updates may have leading axes, for a stage that reduces them.
    """

    leaves: dict[Path, Leaf]
    grads: Leaves
    params: Leaves | None
    extra_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    kernels: Kernels | None = None
    is_final: bool = False
    key: Array | None = None
    current: Collection[Path] = ()
    per_example: bool = False

    @classmethod
    def of_params(cls, tree: PyTree) -> "Flow":
        """Each trainable leaf, with a dense update of which only the shape and dtype count."""
        params = Leaves(tree)
        matching.check_against_params(params, params, "gradient")
        trained = (path for path, param in params.items() if dtypes.is_trainable(param))
        return cls(
            {path: Leaf(path, params[path], params[path]) for path in trained}, params, params
        )

    @classmethod
    def of_grads(
        cls,
        tree: PyTree,
        params_tree: PyTree,
        extra_args: dict[str, Any],
        kernels: Kernels | None = None,
        *,
        coalesce: bool = True,
        per_example: bool = False,
    ) -> "Flow":
        """Without ``coalesce``, rows are left for the first stage that needs them so."""
        grads = Leaves(tree)
        params = None if params_tree is None else Leaves(params_tree)
        if params is not None:
            matching.check_against_params(grads, params, "gradient", per_example=per_example)
        leaves = {}
        for path, grad in grads.items():
            param = None if params is None else params.get(path)
            trained = param is None or dtypes.is_trainable(param)
            update = _as_update(grad, path, coalesce=coalesce) if trained else None
            leaves[path] = Leaf(path, param, update)
        return cls(leaves, grads, params, extra_args, kernels, per_example=per_example)

    def __iter__(self) -> Iterator[Leaf]:
        """The leaves that have an update."""
        return (leaf for leaf in self.leaves.values() if leaf.update is not None)

    @property
    def real_dtype(self) -> Any:
        """The dtype for numbers that all the leaves share."""
        return dtypes.real(dtypes.wide(*(leaf.dtype for leaf in self)))

    def refuse_rows(self, reason: str) -> None:
        for leaf in self:
            if leaf.is_sparse:
                raise TypeError(
                    f"{reason}, but {quote(leaf.path)} has a SparseRows gradient.\n"
                    "  Give that leaf another optimizer with partition(), or put densify() first "
                    "in the chain."
                )

    def loss(self, reader: str) -> Array:
        value = self.extra_args.get("value")
        if dtypes.dtype_of(value) is None or dtypes.shape_of(value):
            raise TypeError(
                f"{reader} needs one number to watch, got {value!r}. "
                "Call update(grads, state, params, value=loss)."
            )
        return jnp.asarray(value)

    def check_reduced(self) -> None:
        """Refuses the leading axes of per-example gradients, where no stage has reduced them."""
        for leaf in (x for x in self if x.param is not None) if self.per_example else ():
            what = f"the gradient of {quote(leaf.path)}"
            matching.check_shape(leaf.update, dtypes.shape_of(leaf.param), what, "the parameter")

    def for_init(self) -> "Flow":
        """The same leaves as ``init`` would see them. It needs the parameters."""
        whole = Flow.of_params(None if self.params is None else self.params.tree)
        own = whole.only({x for x in whole.leaves if self.grads.covering(x) in self.leaves})
        for path in own.leaves.keys() & self.leaves.keys():  # A wrapper may have swapped them.
            own.leaves[path].param = own.leaves[path].update = self.leaves[path].param
        return own

    def copy(self) -> "Flow":
        """With leaves of its own, to be changed inside a branch."""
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
        """Like ``only``, with each ``None`` that may stand for a subtree of those leaves."""
        above = {path[:length] for path in paths for length in range(len(path))}
        return self.only(above.union(paths))

    def own_extra_args(self) -> dict[str, Any]:
        """The extra arguments, with those shaped like the gradients cut down to these leaves."""

        def own(argument: Any) -> Any:
            leaves = Leaves(argument)
            if leaves.keys() != self.grads.keys():
                return argument
            others = {path: MaskedNode() for path, x in leaves.items() if dtypes.is_trainable(x)}
            return leaves.rebuild(others | {path: leaves[path] for path in self.leaves})

        return {name: own(argument) for name, argument in self.extra_args.items()}

    def updates(self) -> PyTree:
        """The finished updates, in the gradients' structure."""
        updates = {}
        for path, leaf in self.leaves.items():
            leaf.settle()
            grad = self.grads[path]
            if leaf.update is not None:
                updates[path] = with_checksum(leaf.update) if leaf.is_sparse else leaf.update
            elif dtypes.dtype_of(grad) is not None:
                # Zeros and not None, so that code which adds with `p + u` leaves integers alone.
                like = grad if leaf.param is None else leaf.param
                usable = dtypes.is_kind(like, jnp.number) or dtypes.is_kind(like, jnp.bool_)
                dtype = dtypes.dtype_of(like) if usable else jnp.int32
                updates[path] = jnp.zeros(dtypes.shape_of(grad), dtype)
        return self.grads.rebuild(updates)


def _as_update(grad: Any, path: Path, *, coalesce: bool) -> Any:
    if grad is None:
        return None
    matching.check_is_array(grad, path, "gradient")
    if isinstance(grad, SparseRows):
        return checked_rows(grad, path, coalesce=coalesce)
    if dtypes.is_trainable(grad):
        return jnp.asarray(grad)
    return jnp.asarray(grad, jnp.float32) if dtypes.is_kind(grad, jnp.integer) else None


def checked_rows(rows: SparseRows, path: Path, *, coalesce: bool = True) -> SparseRows:
    """Coalesced, or at least with a vector of clean ids. Errors have the leaf's path."""
    try:
        rows = without_checksum(rows)
        return rows.coalesce() if coalesce else rows
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"at {quote(path)}, {error}") from None
