"""An operation that is a native kernel where that is safe, and ordinary JAX everywhere else.

While a step is traced, nothing tells whether it will be differentiated, vectorised, exported, or
compiled for several devices or an accelerator. This primitive holds both forms until that is known.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from gradtx import jax_internals


def either(
    native: Callable[..., Any], xla: Callable[..., Any], like: Any, *operands: Any, required: bool
) -> Any:
    """``native(*operands)`` or ``xla(*operands)``, whose results have the types of ``like``.

    The two functions must not close over tracers. With ``required``, using ``xla`` is an error.
    """
    arrays, structure = jax.tree.flatten(operands)
    types, results = jax.tree.flatten(like)
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in types)
    x64 = jax.config.jax_enable_x64

    def flat(fn: Callable[..., Any]) -> Callable[..., list[Any]]:
        def run(*arrays: Any) -> list[Any]:
            # This may run long after the trace, outside the contexts that held then.
            with jax.enable_x64(x64), jax.numpy_dtype_promotion("standard"):
                got = jax.tree.leaves(fn(*jax.tree.unflatten(structure, arrays)))
                return [x.astype(aval.dtype) for x, aval in zip(got, avals, strict=True)]

        return run

    forms = _Forms(flat(native), flat(xla), avals, required)
    return jax.tree.unflatten(results, _fused(*arrays, forms=forms))


def xla_form(eqn: jax_internals.JaxprEqn) -> list[Any]:
    """For an equation that ``either`` made, the one jaxpr of its other form."""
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
    native: Callable[..., list[Any]]
    xla: Callable[..., list[Any]]
    avals: tuple[Any, ...]
    required: bool

    def __repr__(self) -> str:
        return "native" if self.required else "native or XLA"

    def given(self, obstacle: str | None) -> Callable[..., list[Any]]:
        if obstacle and self.required:
            raise required_error(obstacle)
        return self.xla if obstacle else self.native


def _obstacle(target: jax_internals.Target) -> str | None:
    if target.platforms != ("cpu",):
        return f"they are for the CPU, and the step is compiled for {target.platforms}"
    if target.is_export:
        return "they live in this process, and jax.export cannot take them along"
    if not target.is_one_device:
        return "they are for one device, and the step is compiled for several"
    return None


_fused = jax_internals.new_operation(
    "gradtx_fused",
    types=lambda *avals, forms: forms.avals,
    eager=lambda forms: forms.native if forms.required else forms.xla,
    compiled=lambda target, forms: forms.given(_obstacle(target)),
    differentiated=lambda forms: forms.given(
        "they have no derivative, and the step is differentiated"
    ),
    vectorised=lambda forms: forms.given("they do not run under vmap"),
)
