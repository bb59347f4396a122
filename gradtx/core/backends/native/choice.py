"""An operation that is a native kernel where that is safe, and ordinary JAX everywhere else.

While a step is traced, nothing tells whether it will be differentiated, vectorised, exported, or
compiled for several devices or an accelerator. This primitive holds both forms until that is known.
It is the only part of the back end that uses JAX's extension points.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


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
    return jax.tree.unflatten(results, _fused_p.bind(*arrays, forms=forms))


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


def _lowering(context: Any, *operands: Any, forms: _Forms) -> Any:
    module, obstacle = context.module_context, None
    if tuple(module.platforms) != ("cpu",):
        obstacle = f"they are for the CPU, and the step is compiled for {module.platforms}"
    elif module.lowering_parameters.for_export:
        obstacle = "they live in this process, and jax.export cannot take them along"
    elif getattr(module.axis_context, "num_devices", None) != 1:
        obstacle = "they are for one device, and the step is compiled for several"
    return mlir.lower_fun(forms.given(obstacle), multiple_results=True)(context, *operands)


def _derivative(primals: Sequence[Any], tangents: Sequence[Any], *, forms: _Forms) -> Any:
    run = forms.given("they have no derivative, and the step is differentiated")
    moving = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(arrays: dict[int, Any]) -> list[Any]:
        return run(*(arrays.get(n, x) for n, x in enumerate(primals)))

    return jax.jvp(of_moving, ({n: primals[n] for n in moving},), (moving,))


def _vectorised(operands: Sequence[Any], axes: Sequence[Any], *, forms: _Forms) -> Any:
    results = jax.vmap(forms.given("they do not run under vmap"), tuple(axes))(*operands)
    return results, [0] * len(results)


_fused_p = Primitive("gradtx_fused")
_fused_p.multiple_results = True
_fused_p.def_impl(lambda *arrays, forms: (forms.native if forms.required else forms.xla)(*arrays))
_fused_p.def_abstract_eval(lambda *avals, forms: forms.avals)
mlir.register_lowering(_fused_p, _lowering)
ad.primitive_jvps[_fused_p] = _derivative
batching.primitive_batchers[_fused_p] = _vectorised
