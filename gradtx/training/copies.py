"""Detecting that a sparse step copies its tables, which makes it as slow as a dense step."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from gradtx.backends.native.choice import xla_form
from gradtx.base import dtypes, jax_internals
from gradtx.base.aliases import OptState, Params
from gradtx.base.paths import Leaves, Path, quote_all
from gradtx.engine.dense_cost import LARGE_TABLE
from gradtx.sparse.indexing import Shape, is_known_greater

_WARNING = "is inside another jit or pmap"
_SAME_BUFFER = (
    "optimization_barrier",
    "pvary",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
)

_NOT_DONATED = "it is not donated. Add its argument to donate_argnums of the outermost jit"
_IN_PLACE_ADVICE = (
    "Return the parameters and the state in the order that the step takes them, and do not read "
    "or return a table's old value after the update"
)

# These match a parameter and a copy in XLA's HLO text, and capture the array's dtype and shape.
_PARAMETER = re.compile(r'(%\S+) = (\w+\[[\d,]*\])\S* parameter\(.*op_name="(.*?)(?<!\\)"')
_COPY = re.compile(r"= (\w+\[[\d,]*\])\S* copy\((%[^)]+)\)")


def explain_copies(step: Callable[..., object]) -> Callable[..., dict[str, str]]:
    """Compiles a jitted step, and reports each table that is copied instead of updated in place.

    Use it when you write your own sparse training step, since one copy of a table makes the step as
    slow as a dense one. A table here is any argument in which the step writes some rows: an
    embedding table, or an array of the optimizer's state for it, such as a moment. XLA copies a
    table if the outermost ``jit`` does not donate it, if the step returns the tables in a different
    order than it takes them, or if the step uses a table's old value after the update.

    Args:
        step: The outermost jitted function, from ``jax.jit`` or ``train_step``, with the
            ``donate_argnums`` that you train with.

    Returns:
        A function with the arguments of ``step``, in which a ``jax.ShapeDtypeStruct`` may replace
        any array. It compiles the step without running it, and returns a dict from the name of each
        copied argument to the reason. The dict is empty if no table is copied.

    Raises:
        TypeError: If ``step`` is not a jitted function.

    Examples:
        The table is copied until the step donates it.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> def step(table, ids):
        ...     return table - gradtx.grad(lambda table: table[ids].sum())(table)
        >>> arguments = jnp.ones((1000, 8)), jnp.array([7, 3])
        >>> gradtx.explain_copies(jax.jit(step))(*arguments)
        {'table': 'it is not donated. Add its argument to donate_argnums of the outermost jit'}
        >>> gradtx.explain_copies(jax.jit(step, donate_argnums=0))(*arguments)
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
            warnings.filterwarnings("ignore", f".* {_WARNING}")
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
    """Returns the positions of the inputs that a jaxpr scatters into."""
    jaxpr, _ = jax_internals.open_jaxpr(program)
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
                # Extra operands, such as a branch index, come first, so match from the end.
                count = len(jax_internals.open_jaxpr(inner)[0].invars)
                written |= {given[n - count] for n in _written_inputs(inner)}
    return {n for n in written if n is not None}


def _copied(compiled: str, donated: Mapping[str, bool]) -> dict[str, str]:
    """Finds the tables that the compiled program copies even though they are donated."""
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
            found |= dict.fromkeys(certain, f"it is donated, but XLA copies it. {_IN_PLACE_ADVICE}")
        elif len(sources) > sum(not donated[name] for name in names):
            found |= dict.fromkeys(
                names, f"XLA copies it, or a table of the same shape. {_IN_PLACE_ADVICE}"
            )
    return found


class DonationWatch:
    """Warns once if a step is compiled into an outer program that does not donate its tables.

    Donation is not visible during tracing. So the step passes one table through an identity
    primitive, whose lowering rule inspects the arguments of the outermost program.

    Args:
        tables: The shapes of the leaves that have sparse gradients. Tracing the step fills it in.
        name: The step's name in the warning.
    """

    def __init__(self, tables: Mapping[Path, Shape], name: str) -> None:
        self.tables, self.name, self.has_warned = tables, name, False

    def attach(self, params: Params, state: OptState) -> Params:
        """Returns ``params`` with the same values, and with the check attached to a large table."""
        leaves = Leaves(params)
        large = {
            path: shape
            for path, shape in self.tables.items()
            if dtypes.shape_of(leaves.get(path)) == shape
            and is_known_greater(math.prod(shape), LARGE_TABLE)
        }
        if not large:
            return params
        shapes = tuple(map(dtypes.shape_of, jax.tree.leaves((params, state))))
        first, check = next(iter(large)), _DonationCheck(self, large, shapes)
        return leaves.rebuild({**leaves, first: _watched(leaves[first], check=check)[0]})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _DonationCheck:
    """The parameter of the identity primitive, which runs the check during lowering.

    Attributes:
        watch: Remembers whether the warning has been given.
        tables: The shapes of the tables that are large enough for a warning.
        shapes: The shapes of all the arrays in the parameters and the state.
    """

    watch: DonationWatch
    tables: Mapping[Path, Shape]
    shapes: Sequence[Shape]

    def __repr__(self) -> str:
        return "donation"

    def lowered_into(self, target: jax_internals.Target) -> Callable[..., list[Array]]:
        arguments = [] if self.watch.has_warned or target.is_export else target.arguments()
        if copied := [
            path for path, shape in self.tables.items() if self._lacks_donation(shape, arguments)
        ]:
            self.watch.has_warned = True
            warnings.warn(
                f"{self.watch.name} {_WARNING}, which does not donate {quote_all(copied)} and the "
                "optimizer's state. Each call copies those tables, and so costs as much as a dense "
                "step.\n"
                "  Give the outermost jit or pmap donate_argnums for the parameters and the state.",
                stacklevel=2,
            )
        return _unchanged

    def _lacks_donation(self, shape: Shape, arguments: Sequence[jax_internals.Argument]) -> bool:
        """Returns whether fewer arguments of this shape are donated than the step updates.

        The check counts arguments because others of this shape, such as a frozen table, need no
        donation.
        """
        alike = [x.is_donated for x in arguments if shape in (x.shape, x.shape[1:])]
        return sum(alike) < min(len(alike), self.shapes.count(shape))


def _unchanged(*arrays: Array) -> list[Array]:
    return list(arrays)


_watched = jax_internals.new_operation(
    "gradtx_watch_donation",
    types=lambda *avals, check: avals,
    eager=lambda check: _unchanged,
    compiled=lambda target, check: check.lowered_into(target),
    differentiated=lambda check: _unchanged,
    vectorized=lambda check: _unchanged,
)
