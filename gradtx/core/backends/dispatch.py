"""Giving each batch of leaves to a back end."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from gradtx import jaxprs
from gradtx.core.backends import xla
from gradtx.core.backends.batch import Batch, Result
from gradtx.core.backends.native import fused
from gradtx.core.backends.native.availability import Unavailable
from gradtx.core.backends.native.choice import required_error
from gradtx.core.leaf.step import LeafStep
from gradtx.paths import Path, quote


@dataclasses.dataclass
class Kernels:
    """Permission to use native kernels during one call, and the record of where they were used.

    Attributes:
        required: Whether it is an error if something prevents one.
        is_dry_run: Whether the step is only traced for this record, and skips foreign stages.
        sources: The code of each leaf's kernels, in the order in which they run.
        reasons: For each leaf that XLA runs some stage of, why it does.
        staying: The leaves that stay with XLA for the rest of the step.
    """

    required: bool = False
    is_dry_run: bool = False
    sources: dict[Path, list[str]] = dataclasses.field(default_factory=dict)
    reasons: dict[Path, str] = dataclasses.field(default_factory=dict)
    staying: set[Path] = dataclasses.field(default_factory=set)

    def prevented(self, paths: Sequence[Path], reason: str) -> None:
        if self.required and paths:
            raise required_error(f"{quote(paths[0])} cannot have one: {reason}")
        self.leave_to_xla(paths, reason)

    def keep_on_xla(self, paths: Sequence[Path], reason: str) -> None:
        self.leave_to_xla(paths, reason)
        self.staying.update(paths)

    def leave_to_xla(self, paths: Sequence[Path], reason: str) -> None:
        for path in paths:
            self.reasons.setdefault(path, reason)


def run(
    step: LeafStep,
    batch: Batch,
    paths: Sequence[Path],
    kernels: Kernels | None,
    *,
    reusable: bool,
) -> list[Result]:
    """Each member's result. A native kernel applies a final step's update to the parameter too.

    Args:
        reusable: Whether equal steps compute the same thing for good, as those of gradtx's own
            rules do. Outside ``jit``, such a step is compiled once and not run op by op.
    """
    staging = jaxprs.is_staging()
    compiles = reusable and not jax.config.jax_debug_nans
    if kernels and (staging or compiles or kernels.required):
        try:
            if not staging:
                if reusable:
                    return _fused(step, kernels.required, batch)
                return jax.jit(functools.partial(_out_of_place, step, True))(batch)
            results, source = fused.run(step, batch, kernels.required, in_place=True)
            for path in paths:
                kernels.sources.setdefault(path, []).append(source)
            return results
        except Unavailable as reason:
            kernels.prevented(paths, str(reason))
    batch = batch.coalesced()
    if staging and (from_one_trace := xla.run(step, batch)):
        return from_one_trace
    directly = _compiled if compiles and not staging else xla.run_directly
    return [
        directly(dataclasses.replace(step, path=path), batch.only(n, n + 1))
        for n, path in enumerate(paths)
    ]


def _out_of_place(step: LeafStep, required: bool, batch: Batch) -> list[Result]:
    return fused.run(step, batch, required, in_place=False)[0]


_compiled = jax.jit(xla.run_directly, static_argnums=0)
_fused = jax.jit(_out_of_place, static_argnums=(0, 1))
