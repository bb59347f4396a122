"""All that depends on JAX's version, or on its extension points, which any release may change."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn as JaxprEqn
from jax.extend.core import Literal as Literal
from jax.extend.core import Primitive, jaxprs_in_params
from jax.extend.core import jaxpr_as_fun as jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

CPU_KEEPS_BARRIERS = jax.__version_info__ >= (0, 12, 1)
"""Older releases drop optimization barriers on the CPU before they fuse."""

JIT = {"jit": "jaxpr"}
"""An operation that calls another jaxpr, with the parameter that holds it."""
CHECKPOINT = {"remat2": "jaxpr"}
PLAIN_CALLS = {"closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
"""One operation, under its old name and its new one."""
CUSTOM_DERIVATIVES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether it was closed or not."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def equations(program: Any) -> Iterator[JaxprEqn]:
    """All of a jaxpr's, those of nested jaxprs included."""
    for eqn in opened(program)[0].eqns:
        yield eqn
        yield from inner_equations(eqn)


def inner_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Those of the jaxprs that an equation holds, at any depth."""
    for jaxpr in inner_jaxprs(eqn):
        yield from equations(jaxpr)


def inner_jaxprs(eqn: JaxprEqn) -> list[Any]:
    return list(jaxprs_in_params(eqn.params))


def argument_names(program: Any) -> Sequence[str]:
    """Of a jitted function's flat arguments, such as ``params['table']``."""
    return opened(program)[0].debug_info.arg_names


def bind(eqn: JaxprEqn, *arrays: Any, **changes: Any) -> Any:
    """Runs an equation as JAX would, perhaps with some of its parameters changed."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        return eqn.primitive.bind(*arrays, **params)


def frames_of(eqn: JaxprEqn) -> list[str]:
    """Where it was traced, outermost first, as ``file:line:column (function)``."""
    return source_info_util.summarize(eqn.source_info, num_frames=64).splitlines()


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many constants and carries a scan has."""

    # Its parameters differ between releases, but what is scanned over always has one more axis
    # outside than inside.
    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([len(getattr(x, "shape", ())) for x in xs] for xs in (outer, inner))
        return sum(a > b for a, b in zip(*ranks, strict=True))

    body = eqn.params["jaxpr"]
    xs = count_stacked([x.aval for x in eqn.invars], body.in_avals)
    carries = len(eqn.outvars) - count_stacked([x.aval for x in eqn.outvars], body.out_avals)
    return len(eqn.invars) - xs - carries, carries


def recomputes(eqn: JaxprEqn) -> bool:
    """Whether it is a ``jax.checkpoint`` that XLA must not merge with the forward pass."""
    return bool(eqn.params.get("differentiated") and eqn.params.get("prevent_cse"))


def will_recompute(eqn: JaxprEqn) -> bool:
    """Whether it is a ``jax.checkpoint`` that nothing has differentiated so far."""
    return eqn.primitive.name in CHECKPOINT and not eqn.params["differentiated"]


def checkpointed_like(eqn: JaxprEqn, fn: Callable[[], Any]) -> Callable[[], Any]:
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=eqn.params["policy"])


def chooses_a_platform(eqn: JaxprEqn) -> bool:
    """Whether a ``cond`` is from ``lax.platform_dependent``, whose other branches never lower."""
    return eqn.params.get("branches_platforms") is not None


class Target:
    """The whole program that an operation is being lowered into."""

    def __init__(self, context: Any) -> None:
        self._module = context.module_context
        self.platforms: tuple[str, ...] = tuple(self._module.platforms)
        self.is_export: bool = self._module.lowering_parameters.for_export
        self.is_one_device: bool = getattr(self._module.axis_context, "num_devices", None) == 1

    def arguments(self) -> list["Argument"]:
        """Those of the outermost ``jit`` or ``pmap``."""
        main = self._module.symbol_table["main"]
        attributes = (
            map(str, main.attributes["arg_attrs"]) if "arg_attrs" in main.attributes else ()
        )
        donated = [("tf.aliasing_output" in x or "jax.buffer_donor" in x) for x in attributes]
        return [
            Argument(tuple(getattr(x.type, "shape", ())), bool(donated) and donated[n])
            for n, x in enumerate(main.arguments)
        ]


class Argument(NamedTuple):
    shape: tuple[int, ...]
    is_donated: bool


def new_operation(
    name: str,
    *,
    types: Callable[..., Any],
    eager: Callable[..., Callable[..., Any]],
    compiled: Callable[..., Callable[..., Any]],
    differentiated: Callable[..., Callable[..., Any]],
    vectorised: Callable[..., Callable[..., Any]],
) -> Callable[..., list[Any]]:
    """A primitive ``operation(*arrays, **params) -> arrays`` that stands for a JAX function.

    Each of the last four takes the parameters, ``compiled`` after the ``Target``, and gives the
    function to use in that situation. ``types`` takes the operands' types and the parameters.
    """

    def lowering(context: Any, *operands: Any, **params: Any) -> Any:
        run = compiled(Target(context), **params)
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        run = differentiated(**params)
        moving = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

        def of_moving(arrays: dict[int, Any]) -> list[Any]:
            return run(*(arrays.get(n, x) for n, x in enumerate(primals)))

        return jax.jvp(of_moving, ({n: primals[n] for n in moving},), (moving,))

    def batched(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
        results = jax.vmap(vectorised(**params), tuple(axes))(*operands)
        return results, [0] * len(results)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, **params: eager(**params)(*arrays))
    primitive.def_abstract_eval(types)
    mlir.register_lowering(primitive, lowering)
    ad.primitive_jvps[primitive] = derivative
    batching.primitive_batchers[primitive] = batched
    return primitive.bind
