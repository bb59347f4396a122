"""Finding a loss whose mean over the parts of a batch is not its value on the whole batch.

The usual cause is a division by a *count* from the batch, such as the number of real tokens.
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.backends.program import label_of
from gradtx.base import dtypes, jax_internals, jaxprs, meshes
from gradtx.base.aliases import PyTree
from gradtx.base.jaxprs import Node
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import with_leaves
from gradtx.interop import frameworks
from gradtx.sparse.lookup import RAGGED
from gradtx.training.microbatches import Batch

_TOTALS = "reduce_sum", "reduce_max", "reduce_min", "dot_general"
_CALLS = jaxprs.CALLS_WITH_DERIVATIVES | jax_internals.PLAIN_CALLS | jaxprs.BRANCHES
_LINEAR = "add", "add_any", "sub", "neg", "convert_element_type", "pvary"
_WEIGHT = (
    "weight=, a function that takes the loss's arguments after the parameters and returns that "
    "number, such as lambda tokens, mask: mask.sum()"
)


class _Count(enum.IntEnum):
    AVERAGED = enum.auto()  # Over the devices, by pmean.
    SUMMED = enum.auto()  # Over the devices, by psum.
    OWN = enum.auto()


class LossGraph:
    """The operations that lead to a loss on one part of the batch.

    Args:
        loss: A function of the model and the part.
        over: The axes of devices that split the batch.
        parts: The number of microbatches.
    """

    def __init__(
        self,
        loss: Callable[[PyTree, Batch], Array],
        model: PyTree,
        part: Batch,
        over: MeshAxes,
        parts: int,
    ) -> None:
        self.over, self.parts = over, parts
        leaves = enumerate(jax.tree.leaves((model, part)))
        arrays = {n: x for n, x in leaves if frameworks.is_array(x)}

        def of_arrays(*given: Any) -> Array:
            return loss(*with_leaves((model, part), dict(zip(arrays, given, strict=True))))

        closed = jax.make_jaxpr(of_arrays)(*arrays.values())
        inputs = dict(zip(arrays, map(Node, closed.in_avals), strict=True))
        (self.loss,) = jaxprs.graph(closed, list(inputs.values()), _CALLS)
        self.nodes, first = jaxprs.needed([self.loss]), len(jax.tree.leaves(model))
        floats = [x for x in self.nodes if dtypes.is_trainable(x.aval)]
        weights = (x for n, x in inputs.items() if n < first and dtypes.is_trainable(x.aval))
        self.trained = jaxprs.downstream(floats, weights)
        data = (x for n, x in inputs.items() if n >= first and self._differs(arrays[n]))
        self.from_data = jaxprs.downstream(self.nodes, data)
        self.counts: dict[Node, _Count] = {}
        for node in self.nodes:
            if node in self.from_data and (kind := self._kind_of_count(node)):
                self.counts[node] = kind
        self.divisions = {
            x: self.counts[d] for x in self.nodes if (d := _divisor(x)) in self.counts
        }

    def check_counts(self, *, has_weight: bool) -> None:
        """Raises an error unless the parts' mean, with or without weights, is the whole's loss."""
        sums = [x for x in self.nodes if _is_psum(x) and x in self.trained]
        for division, kind in self.divisions.items():
            if kind is _Count.OWN and any(division in jaxprs.needed([x]) for x in sums):
                fact = "It then averages over the devices, as if all had the same number"
                raise _error(division, fact, f"Leave out the pmean or psum, and pass {_WEIGHT}")
            if kind is not _Count.OWN and not sums:
                if kind is _Count.SUMMED or has_weight or self.parts > 1:
                    fact = "That number is of all the devices, and the step weighs them again"
                    raise _error(division, fact, f"Divide by the part's own, and pass {_WEIGHT}")
            elif not has_weight and (kind is _Count.OWN or self.parts > 1):
                fact = (
                    "Each microbatch or device would divide by its own, and the mean of the parts "
                    "would not be the whole batch's loss"
                )
                advice = f"Pass {_WEIGHT}. If it returns 1, all the parts count alike"
                raise _error(division, fact, advice)
        if has_weight and self.divisions and len(set(map(self._sources, self._terms()))) > 1:
            raise _error(
                next(iter(self.divisions)),
                "Another term of the loss does not divide by that number, and one weight cannot "
                "suit both",
                "Leave out weight. Before the step, divide each mask by its mean over the whole "
                "batch, and in the loss take plain means",
            )

    def check_bags_are_whole(self) -> None:
        """Raises an error if microbatches would cut the flat ids of ragged bags into parts."""
        for ids in (x for x in self.nodes if self.parts > 1 and label_of(x) == RAGGED):
            given = (x for x in jaxprs.needed([ids]) if x.is_input and x in self.from_data)
            if any(x.aval.shape == ids.aval.shape for x in given):
                raise ValueError(
                    "microbatches would split the flat ids of lookup(offsets=) without regard to "
                    "their bags.\n  Stack the ids and the offsets of each microbatch along a new "
                    "first axis, and in the loss read ids[0] and offsets[0]."
                )

    def check_averages_only_over(self, named: MeshAxes) -> None:
        """Raises an error if the loss is a mean over devices whose gradients nothing averages."""
        for term in filter(_is_psum, self._terms(of_data=False)):
            axes = term.eqn.params["axes"] if term.eqn else ()
            for axis in (x for x in axes if x not in named and not meshes.tracks_variance(x)):
                raise ValueError(
                    f"the loss is a mean over the devices along {axis!r}, but under pmap or "
                    "check_vma=False each device gets only its own gradient.\n"
                    f"  Pass axis_name={axis!r}."
                )

    def _differs(self, x: Any) -> bool:
        """Returns whether an argument of the loss may differ between the parts of the batch."""
        is_split = bool(dtypes.shape_of(x)) or dtypes.is_kind(x, jax.dtypes.prng_key)
        varying = meshes.varying_axes(x)
        by_device = any(axis in varying or not meshes.tracks_variance(axis) for axis in self.over)
        return by_device or (self.parts > 1 and is_split)

    def _kind_of_count(self, node: Node) -> _Count | None:
        is_scalar = not dtypes.shape_of(node.aval)
        if node.is_input:
            varies = not node.aval.manual_axis_type.varying.isdisjoint(self.over)
            is_number = is_scalar and dtypes.is_kind(node.aval, jnp.number)
            return _Count.OWN if varies and is_number else None
        if node.operation in ("scan", "while"):  # A loop may count beside what it trains.
            return _Count.OWN if is_scalar else None
        if any(x in self.trained and x not in self.counts for x in node.operands):
            return None
        kind = max((self.counts[x] for x in node.operands if x in self.counts), default=None)
        if is_scalar and node.operation in _TOTALS:
            return _Count.OWN
        if _is_psum(node) and is_scalar:
            return _Count.SUMMED
        is_mean = node.operation == "div" and node.operands[1] not in self.from_data
        return _Count.AVERAGED if kind is _Count.SUMMED and is_mean else kind

    def _terms(self, *, of_data: bool = True) -> Iterator[Node]:
        """Yields the trained terms of which the loss is a weighted sum."""
        waiting = [self.loss]
        while waiting:
            node = waiting.pop()
            factors = [x for x in node.operands if x in self.trained]
            is_scaled = node.operation in ("mul", "div") and len(factors) == 1
            is_scaled &= all(x in factors or x not in self.from_data for x in node.operands)
            if node.operation in _LINEAR or is_scaled:
                waiting.extend(factors)
            elif node in self.from_data or not of_data:
                yield node

    def _sources(self, term: Node) -> frozenset[Node]:
        """Returns the arguments from which the counts that divide a term come."""
        divisors = (_divisor(x) for x in jaxprs.needed([term]) if x in self.divisions)
        needed = jaxprs.needed(filter(None, divisors))
        return frozenset(x for x in needed if x.is_input and x in self.from_data)


def _is_psum(node: Node) -> bool:
    return (node.operation or "").startswith("psum")


def _divisor(node: Node) -> Node | None:
    if node.operation == "div" and dtypes.is_trainable(node.aval):
        return node.operands[1]
    is_reciprocal = node.eqn and node.operation == "integer_pow" and node.eqn.params["y"] < 0
    return node.operands[0] if is_reciprocal else None


def _error(division: Node, fact: str, advice: str) -> ValueError:
    line = jaxprs.source_line(division.site) if division.site else ""
    return ValueError(
        f"the loss divides by a number that comes from its batch{f' ({line})' * bool(line)}. "
        f"{fact}.\n  {advice}."
    )
