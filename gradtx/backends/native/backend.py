"""``Native``: the back end that runs a step in a C++ kernel, or on XLA where no kernel can."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import Array

from gradtx.backends.native import build, kernel_step, lookup
from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.choice import required_error
from gradtx.backends.xla import Xla
from gradtx.base import jax_internals
from gradtx.base.paths import Path, quote
from gradtx.engine.backend import Backend
from gradtx.engine.leaf_step import APPLIED, Goal, LeafArrays, LeafStep, Paths
from gradtx.sparse.bags import Lookup
from gradtx.sparse.rows import SparseRows, bags_of, is_rows

_Leaves = list[LeafArrays[Array]]


@dataclasses.dataclass
class Native(Backend):
    """Uses native kernels during one call, and keeps a record of where it did.

    Attributes:
        required: Whether it is an error if something prevents a kernel, as with ``fused=True``.
        sources: The C++ of each leaf's kernels, in the order in which they run.
        reasons: For each leaf that runs at least partly on XLA, the first reason why.
        staying: The leaves that stay on XLA for the rest of the call.
    """

    required: bool = False
    sources: dict[Path, list[str]] = dataclasses.field(default_factory=dict)
    reasons: dict[Path, str] = dataclasses.field(default_factory=dict)
    staying: set[Path] = dataclasses.field(default_factory=set)

    def run(self, step: LeafStep, leaves: _Leaves) -> _Leaves:
        if reason := self._why_stay_on_xla(step, leaves[0]):
            self._note(step.paths, reason)
            self.staying.update(step.paths)
        for rule in (x for x in step.rules if x.runs_alone):
            self._note(step.paths, f"{rule.name} runs on its own")
            return Xla().run(step, leaves)
        results: dict[int, LeafArrays[Array]] = {}
        for stays, run in (True, Xla().run), (False, self._in_kernel):
            if own := [n for n, x in enumerate(step.paths) if (x in self.staying) == stays]:
                results |= zip(own, run(step.only(own), [leaves[n] for n in own]), strict=True)
        return [results[n] for n in range(len(leaves))]

    def postpones(self, step: LeafStep) -> bool:
        """A kernel of its own would cost a pass over memory."""
        is_apart = any(rule.needs_whole_leaf or rule.runs_alone for rule in step.rules)
        return step.goal is Goal.NEXT_STAGE and not is_apart

    def coalesce(self, each: list[SparseRows], paths: Sequence[Path]) -> list[SparseRows]:
        """A kernel with no rules only sums the repeated ids."""
        leaves: _Leaves = [LeafArrays(rows, bags=bags_of(rows)) for rows in each]
        return [x.update for x in Native(self.required).run(LeafStep(paths=Paths(paths)), leaves)]

    def lookup(self) -> Lookup:
        return lookup.read_rows

    def with_the_same_norm(self, rows: SparseRows) -> Array | None:
        return lookup.with_the_same_norm(rows) if jax_internals.is_staging() else None

    def bypassed(self, paths: Sequence[Path], reason: str) -> None:
        if self.required and paths:
            raise required_error(f"{quote(paths[0])} cannot have one: {reason}")
        self._note(paths, reason)

    def _note(self, paths: Sequence[Path], reason: str) -> None:
        for path in paths:
            self.reasons.setdefault(path, reason)

    def _why_stay_on_xla(self, step: LeafStep, leaf: LeafArrays[Array]) -> str | None:
        for rule in (x for x in step.rules if x.needs_whole_leaf):
            return f"{rule.name} needs the whole leaf"
        if 0 in kernel_step.sizes_of(leaf.update):
            return "it has no elements"
        is_alone = any(rule.runs_alone for rule in step.rules)
        if is_alone or step.goal in APPLIED or is_rows(leaf.update) or self.required:
            return None
        # A kernel would write the whole update to memory, which XLA avoids by fusing.
        return "a later stage reads its dense update"

    def _in_kernel(self, step: LeafStep, leaves: _Leaves) -> _Leaves:
        try:
            if jax_internals.is_staging():
                results, source = kernel_step.run(step, leaves, self.required, in_place=True)
                for path in step.paths:
                    self.sources.setdefault(path, []).append(source)
                return results
            if all(rule.is_reusable for rule in step.all_rules):
                if self.required or not jax.config.jax_debug_nans:
                    # jit would trace a step whose build fails in every call.
                    with build.attempt(jax.tree.structure(step)):
                        return _compiled_once(self.required, step, leaves)
            elif self.required:
                return _compiled_anew(step, leaves)
        except Unavailable as reason:
            self.bypassed(step.paths, str(reason))
        return Xla().run(step, leaves)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_once(required: bool, step: LeafStep, leaves: _Leaves) -> _Leaves:
    return kernel_step.run(step, leaves, required, in_place=False)[0]


def _compiled_anew(step: LeafStep, leaves: _Leaves) -> _Leaves:
    """Passes only arrays to ``jit``, whose caches would compare a user's rule and keep it alive."""
    arrays, structure = jax.tree.flatten((step, leaves))

    def run(arrays: list[Array]) -> _Leaves:
        step, leaves = jax.tree.unflatten(structure, arrays)
        return kernel_step.run(step, leaves, True, in_place=False)[0]

    return jax.jit(run)(arrays)
