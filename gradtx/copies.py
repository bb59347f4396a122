"""Finding out that a sparse step copies its tables, which costs as much as a dense step."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from gradtx import dtypes, jax_internals
from gradtx.aliases import PyTree
from gradtx.core.backends.native.choice import xla_form
from gradtx.paths import Leaves, Path, quote_all
from gradtx.sparse.indexing import Shape, is_more

_WORTH_A_WARNING = 2**18  # Elements.
_WARNING = "train_step is inside another jit or pmap"
_SAME_BUFFER = (
    "optimization_barrier",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
)

_NOT_DONATED = "it is not donated. Add its argument to donate_argnums of the outermost jit"
_NOT_IN_PLACE = (
    "Return the parameters and the state in the order in which they came, and do not read or "
    "return a table's old value after the update"
)

# In XLA's text, with the array's shape.
_PARAMETER = re.compile(r'(%\S+) = (\w+\[[\d,]*\])\S* parameter\(.*op_name="(.*?)(?<!\\)"')
_COPY = re.compile(r"= (\w+\[[\d,]*\])\S* copy\((%[^)]+)\)")


def explain_copies(step: Any) -> Callable[..., dict[str, str]]:
    """Compiles a jitted step of your own, and names each table that it copies.

    A table here is an argument of which the step writes some rows: an embedding table, or one of
    its slots in the optimizer's state. Copying one makes the step as slow as a dense one.

    Args:
        step: The outermost jitted function, from ``jax.jit`` or ``train_step``.

    Returns:
        A function of the step's arguments, in which a ``jax.ShapeDtypeStruct`` may stand for an
        array. It runs nothing, and returns ``{argument: reason}``, which is empty if all is well.

    >>> import gradtx, jax.numpy as jnp
    >>> def step(table, ids):
    ...     return table - gradtx.grad(lambda table: table[ids].sum())(table)
    >>> arguments = jnp.ones((1000, 8)), jnp.array([7, 3])
    >>> explain_copies(jax.jit(step))(*arguments)
    {'table': 'it is not donated. Add its argument to donate_argnums of the outermost jit'}
    >>> explain_copies(jax.jit(step, donate_argnums=0))(*arguments)
    {}
    """
    if not hasattr(step, "trace"):
        raise TypeError(
            f"explain_copies: step must be a jitted function, got {step!r}. Pass what jax.jit "
            "returned, with the donate_argnums that you train with. For pmap, pass one device's "
            "step to jax.jit in the same way."
        )

    def explain(*args: Any, **kwargs: Any) -> dict[str, str]:
        traced = step.trace(*args, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _WARNING)
            lowered = traced.lower()
        names, infos = (
            jax_internals.argument_names(traced.jaxpr),
            jax.tree.leaves(lowered.args_info),
        )
        donated = {names[n]: infos[n].donated for n in sorted(_written_inputs(traced.jaxpr))}
        found = _copied(lowered.compile().as_text(), donated)
        found |= {name: _NOT_DONATED for name in donated if not donated[name]}
        return {name: found[name] for name in donated if name in found}

    return explain


def _written_inputs(program: Any) -> set[int]:
    """The positions of the inputs that it scatters into."""
    jaxpr, _ = jax_internals.opened(program)
    sources = {var: n for n, var in enumerate(jaxpr.invars)}
    written = set()
    for eqn in jaxpr.eqns:
        given = [
            None if isinstance(x, jax_internals.Literal) else sources.get(x) for x in eqn.invars
        ]
        if eqn.primitive.name in _SAME_BUFFER:
            sources |= {x: n for x, n in zip(eqn.outvars, given, strict=False) if n is not None}
        elif eqn.primitive.name.startswith("scatter"):
            written.add(given[0])
        elif set(given) != {None}:
            for inner in xla_form(eqn) or jax_internals.inner_jaxprs(eqn):
                # Whatever else a call, a loop or a branch takes comes first.
                count = len(jax_internals.opened(inner)[0].invars)
                written |= {given[n - count] for n in _written_inputs(inner)}
    return {n for n in written if n is not None}


def _copied(compiled: str, donated: Mapping[str, bool]) -> dict[str, str]:
    """The donated tables that the compiled program copies all the same."""
    parameters = _PARAMETER.findall(compiled[compiled.index("\nENTRY ") :])
    named = ((x, shape, name.replace("\\", "")) for x, shape, name in parameters)
    tables = {x: (shape, name) for x, shape, name in named if name in donated}
    copies = _COPY.findall(compiled)
    found: dict[str, str] = {}
    for shape in {shape for shape, _ in tables.values()}:
        names = [name for own, name in tables.values() if own == shape]
        sources = [source for own, source in copies if own == shape]
        certain = [tables[x][1] for x in sources if x in tables and donated[tables[x][1]]]
        if certain:
            found |= dict.fromkeys(certain, f"it is donated, but XLA copies it. {_NOT_IN_PLACE}")
        elif len(sources) > sum(not donated[name] for name in names):
            found |= dict.fromkeys(names, f"XLA copies it, or a table like it. {_NOT_IN_PLACE}")
    return found


class DonationWatch:
    """Warns once if a step ends up in a compiled program that does not donate its tables.

    A trace cannot see that. So the step passes a table through an operation that does nothing,
    except to look at the outermost program when it is lowered.

    Args:
        tables: The shapes of the leaves that have sparse gradients, once the step has been traced.
    """

    def __init__(self, tables: Mapping[Path, Shape]) -> None:
        self.tables, self.has_warned = tables, False

    def attached(self, params: PyTree, state: Any) -> PyTree:
        """The step's new parameters, unchanged."""
        leaves = Leaves(params)
        large = {
            path: shape
            for path, shape in self.tables.items()
            if dtypes.shape_of(leaves.get(path)) == shape
            and is_more(math.prod(shape), _WORTH_A_WARNING)
        }
        if not large:
            return params
        shapes = tuple(map(dtypes.shape_of, jax.tree.leaves((params, state))))
        first, check = next(iter(large)), _Check(self, large, shapes)
        return leaves.rebuild({**leaves, first: _watched(leaves[first], check=check)[0]})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Check:
    """``shapes`` are those of all the arrays that the step replaces."""

    watch: DonationWatch
    tables: Mapping[Path, Shape]
    shapes: Sequence[Shape]

    def __repr__(self) -> str:
        return "donation"

    def lowered_into(self, target: jax_internals.Target) -> Callable[..., list[Any]]:
        arguments = [] if self.watch.has_warned or target.is_export else target.arguments()
        if copied := [
            path for path, shape in self.tables.items() if self._is_kept(shape, arguments)
        ]:
            self.watch.has_warned = True
            warnings.warn(
                f"{_WARNING}, which does not donate {quote_all(copied)} and the optimizer's state. "
                "Each call copies those tables, and so costs as much as a dense step.\n"
                "  Give the outermost jit or pmap donate_argnums for the parameters and the state.",
                stacklevel=2,
            )
        return _unchanged

    def _is_kept(self, shape: Shape, arguments: Sequence[jax_internals.Argument]) -> bool:
        """Other arguments, such as a frozen table, may have this shape and need no donation."""
        alike = [x.is_donated for x in arguments if shape in (x.shape, x.shape[1:])]
        return sum(alike) < min(len(alike), self.shapes.count(shape))


def _unchanged(*arrays: Any) -> list[Any]:
    return list(arrays)


_watched = jax_internals.new_operation(
    "gradtx_watch_donation",
    types=lambda *avals, check: avals,
    eager=lambda check: _unchanged,
    compiled=lambda target, check: check.lowered_into(target),
    differentiated=lambda check: _unchanged,
    vectorised=lambda check: _unchanged,
)
