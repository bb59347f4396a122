"""Choosing a back end for each batch of leaves."""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from gradtx.backends import xla
from gradtx.backends.batch import Batch, Result
from gradtx.backends.native import build, fused
from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.choice import required_error
from gradtx.base import jax_internals
from gradtx.base.paths import Path, quote
from gradtx.engine.leaf_step import LeafStep


@dataclasses.dataclass
class Kernels:
    """Permission to use native kernels during one call, and a record of where they were used.

    Attributes:
        required: Whether it is an error if something prevents a kernel, as with ``fused=True``.
        is_dry_run: Whether the step is traced only to fill in this record, for ``summary``. Stages
            that are not gradtx's own are then skipped.
        sources: The C++ of each leaf's kernels, in the order in which they run.
        reasons: For each leaf that runs at least partly on XLA, the first reason why.
        staying: The leaves that stay on XLA for the rest of the step.
    """

    required: bool = False
    is_dry_run: bool = False
    sources: dict[Path, list[str]] = dataclasses.field(default_factory=dict)
    reasons: dict[Path, str] = dataclasses.field(default_factory=dict)
    staying: set[Path] = dataclasses.field(default_factory=set)

    def prevented(self, paths: Sequence[Path], reason: str) -> None:
        """Records why these leaves cannot have a kernel, or raises if kernels are required."""
        if self.required and paths:
            raise required_error(f"{quote(paths[0])} cannot have one: {reason}")
        self.note_xla_stage(paths, reason)

    def keep_on_xla(self, paths: Sequence[Path], reason: str) -> None:
        """Keeps these leaves on XLA for the rest of the step."""
        self.note_xla_stage(paths, reason)
        self.staying.update(paths)

    def note_xla_stage(self, paths: Sequence[Path], reason: str) -> None:
        """Records that XLA runs one stage of these leaves. Later stages may still get a kernel."""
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
    """Runs the step on each member. A final step's native kernel also updates the parameter.

    Args:
        step: The step of one leaf.
        batch: The leaves, all of one type.
        paths: Each member's path.
        kernels: Permission to use native kernels, or ``None`` for XLA alone.
        reusable: Whether equal steps always compute the same function, as those of gradtx's own
            rules do. Outside ``jit``, such a step is compiled once and not run op by op.
    """
    staging = jax_internals.is_staging()
    compiles = reusable and not jax.config.jax_debug_nans
    if kernels and (staging or compiles or kernels.required):
        try:
            if not staging:
                if reusable:
                    with build.attempt(step):  # jit would trace a failing step in every call.
                        return _jitted_native_step(step, kernels.required, batch)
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
    directly = _jitted_xla_step if compiles and not staging else xla.run_directly
    return [
        directly(dataclasses.replace(step, path=path), batch.only(n, n + 1))
        for n, path in enumerate(paths)
    ]


def _out_of_place(step: LeafStep, required: bool, batch: Batch) -> list[Result]:
    return fused.run(step, batch, required, in_place=False)[0]


_jitted_xla_step = jax.jit(xla.run_directly, static_argnums=0)
_jitted_native_step = jax.jit(_out_of_place, static_argnums=(0, 1))
