"""A JAX primitive that is a native kernel where that is safe, and ordinary JAX everywhere else.

While a step is traced, nothing tells whether it will be differentiated, vectorized, exported, or
compiled for several devices or an accelerator. This primitive holds both forms until that is known.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from gradtx.base import jax_internals
from gradtx.base.aliases import PyTree
from gradtx.base.jax_internals import ShapedArray


def native_or_xla(
    native: Callable[..., PyTree],
    xla: Callable[..., PyTree],
    like: PyTree,
    *operands: PyTree,
    required: bool,
    under_pmap: Callable[..., PyTree] | None = None,
) -> PyTree:
    """Computes ``native(*operands)`` or ``xla(*operands)``, whichever can run.

    Both must return the shapes and dtypes of ``like``, and must not close over tracers. With
    ``required``, falling back to ``xla`` is an error. ``under_pmap`` replaces ``native`` where the
    program's arguments have a first axis of devices, which the operands lack.
    """
    arrays, structure = jax.tree.flatten(operands)
    types, results = jax.tree.flatten(like)
    avals = tuple(ShapedArray(x.shape, x.dtype) for x in types)
    x64 = jax.config.jax_enable_x64

    def flat(fn: Callable[..., PyTree]) -> Callable[..., list[Array]]:
        def run(*arrays: Array) -> list[Array]:
            # This may run long after the trace, outside the configuration that held then.
            with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
                got = jax.tree.leaves(fn(*jax.tree.unflatten(structure, arrays)))
                return [x.astype(aval.dtype) for x, aval in zip(got, avals, strict=True)]

        return run

    if jax.sharding.get_abstract_mesh().manual_axes:  # The types also say what varies by device.
        avals = tuple(jax.make_jaxpr(flat(xla))(*arrays).out_avals)
    forms = _Forms(flat(native), flat(under_pmap or native), flat(xla), avals, required)
    return jax.tree.unflatten(results, _fused(*arrays, forms=forms))


def xla_form(eqn: jax_internals.JaxprEqn) -> list[Any]:
    """Returns ``[jaxpr]`` for the XLA form of a ``native_or_xla`` equation, or else ``[]``."""
    if not isinstance(forms := eqn.params.get("forms"), _Forms):
        return []
    return [jax.make_jaxpr(forms.xla)(*(x.aval for x in eqn.invars))]


def required_error(fact: str) -> ValueError:
    return ValueError(
        f"fused=True asks for native kernels, but {fact}.\n"
        "  Leave fused at None, and XLA runs whatever a kernel cannot."
    )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Forms:
    native: Callable[..., list[Array]]
    under_pmap: Callable[..., list[Array]]
    xla: Callable[..., list[Array]]
    avals: tuple[ShapedArray, ...]
    required: bool

    def __repr__(self) -> str:
        return "native" if self.required else "native or XLA"

    def __call__(self, obstacle: str | None) -> Callable[..., list[Array]]:
        """Picks a form. JAX's caches would keep a parameter that is not callable alive."""
        if obstacle and self.required:
            raise required_error(obstacle)
        return self.xla if obstacle else self.native


def _compiled(target: jax_internals.Target, forms: _Forms) -> Callable[..., list[Array]]:
    form = forms(_obstacle(target))
    if form is forms.xla or not jax.sharding.get_abstract_mesh().manual_axes:
        return form
    largest = max(forms.avals, key=lambda x: x.size)
    shapes = [argument.shape for argument in target.arguments()]
    is_stacked = largest.shape not in shapes and largest.shape in (x[1:] for x in shapes)
    return forms.under_pmap if is_stacked else form


def _obstacle(target: jax_internals.Target) -> str | None:
    if target.platforms != ("cpu",):
        return f"they are for the CPU, and the step is compiled for {target.platforms}"
    if target.is_export:
        return "they are loaded in this process only, so jax.export cannot serialize them"
    if not target.is_per_device:
        return "the step is compiled for several devices, outside pmap and shard_map"
    return None


_fused = jax_internals.new_operation(
    "gradtx_fused",
    types=lambda *avals, forms: forms.avals,
    eager=lambda forms: forms.native if forms.required else forms.xla,
    compiled=_compiled,
    differentiated=lambda forms: forms("they have no derivative, and the step is differentiated"),
    vectorized=lambda forms: forms("they do not run under vmap"),
)
