"""Refusing code that would take one device's shard of a parameter for the whole of it.

Inside ``shard_map`` an array's type says over which mesh axes it is split, but not along which of
its own axes. So gradtx can complete a reduction over a whole leaf, and no other.
"""

from collections.abc import Callable

import jax

from gradtx.base import jax_internals
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Path, quote
from gradtx.rule.step import Step

_COLLECTIVES = "psum", "pmax", "pmin", "all_gather", "all_to_all"
_MIXING = "reduce_", "arg", "cum", "dot_general", "conv_general", "sort", "top_k", "fft"


def split_error(name: str, path: Path, over: MeshAxes) -> ValueError:
    return ValueError(
        f"{name} combines the elements of {quote(path)}, but shard_map has split it over "
        f"{', '.join(map(repr, over))}, so each device would see only its own shard.\n"
        "  Run the optimizer outside shard_map, under jit on the sharded arrays. Code of your own "
        "can instead finish each reduction with lax.psum."
    )


def check_whole(name: str, step: Step) -> None:
    if step.split_over:
        raise split_error(name, step.path, step.split_over)


def check_no_local_reduction(
    fn: Callable[[], object], name: str, path: Path, over: MeshAxes
) -> None:
    """Raises ``split_error`` if ``fn`` reduces a shard, and never asks the other devices."""
    equations = list(jax_internals.equations(jax.make_jaxpr(fn)()))
    if any(x.primitive.name.startswith(_COLLECTIVES) for x in equations):
        return
    for eqn in equations:
        operation = eqn.primitive.name
        mixes = operation.startswith(_MIXING) and operation != "reduce_precision"
        varying = {axis for x in eqn.invars for axis in jax_internals.varying_axes_of(x)}
        if mixes and eqn.params.get("axes") != () and varying.intersection(over):
            raise split_error(name, path, over)
