"""All code that depends on JAX's version or on its extension APIs, which may change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.core import ShapedArray as ShapedArray
from jax.core import Tracer as Tracer
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn as JaxprEqn
from jax.extend.core import Literal as Literal
from jax.extend.core import Primitive, jaxprs_in_params
from jax.extend.core import get_opaque_trace_state as current_trace
from jax.extend.core import jaxpr_as_fun as jaxpr_as_fun
from jax.extend.random import define_prng_impl
from jax.interpreters import ad, batching, mlir

CPU_KEEPS_BARRIERS = jax.__version_info__ >= (0, 12, 1)
"""On the CPU, older releases remove optimization barriers before the fusion pass."""

JIT = {"jit": "jaxpr"}
"""Maps a primitive that calls a jaxpr to the parameter that holds it, as do the next three."""
CHECKPOINT = {"remat2": "jaxpr"}
PLAIN_CALLS = {"closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}
"""One primitive, under its old name and its new one."""
CUSTOM_DERIVATIVES = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@jax.jit(inline=True)
def shared_zero() -> jax.Array:
    """Returns a zero that lets a GPU compute all the scalars that depend on it in one kernel.

    XLA merges kernels only if they read the same vector, and here that is one for the program.
    """
    return jax.lax.platform_dependent(cpu=lambda: np.int32(0), default=lambda: zero_after(())[1])


def zero_after(arrays: Any) -> tuple[Any, jax.Array]:
    """Returns the arrays, and a zero that is read from a vector once they are all computed."""
    # XLA would compute evenly spaced numbers in a kernel of their own.
    arrays, vector = jax.lax.optimization_barrier((arrays, np.array([0, 7, 3], np.int32)))
    return arrays, vector[0]


def open_jaxpr(program: Any) -> tuple[Any, Sequence[Any]]:
    """Returns the open jaxpr and the constants of a jaxpr that may be closed."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def call_jaxpr(jaxpr: Any, constants: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    return list(jax.core.eval_jaxpr(jaxpr, constants, *arrays))


def equations(program: Any) -> Iterator[JaxprEqn]:
    """Yields all the equations of a jaxpr, including those of nested jaxprs."""
    for eqn in open_jaxpr(program)[0].eqns:
        yield eqn
        yield from inner_equations(eqn)


def inner_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields the equations of the jaxprs nested in ``eqn``, at any depth."""
    for jaxpr in inner_jaxprs(eqn):
        yield from equations(jaxpr)


def inner_jaxprs(eqn: JaxprEqn) -> list[Any]:
    return list(jaxprs_in_params(eqn.params))


def varying_axes_of(variable: Any) -> frozenset[Any]:
    """Returns the ``shard_map`` axes along which a variable of a jaxpr varies."""
    kind = getattr(variable.aval, "manual_axis_type", None)
    return frozenset() if kind is None else kind.varying


def argument_names(program: Any) -> Sequence[str]:
    """Returns the names of a jitted function's flat arguments, such as ``params['table']``."""
    return open_jaxpr(program)[0].debug_info.arg_names


def bind(eqn: JaxprEqn, *arrays: Any, **changes: Any) -> Any:
    """Runs an equation on ``arrays`` as JAX would. ``changes`` overrides its parameters."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        return eqn.primitive.bind(*arrays, **params)


def frames_of(eqn: JaxprEqn) -> list[str]:
    """Returns the equation's traceback, outermost first, as ``file:line:column (function)``."""
    return source_info_util.summarize(eqn.source_info, num_frames=64).splitlines()


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns a scan's number of constants and number of carries."""

    # Scan's parameters differ between JAX releases, but a scanned array always has one more axis
    # outside the body than inside.
    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([len(getattr(x, "shape", ())) for x in xs] for xs in (outer, inner))
        return sum(a > b for a, b in zip(*ranks, strict=True))

    body = eqn.params["jaxpr"]
    xs = count_stacked([x.aval for x in eqn.invars], body.in_avals)
    carries = len(eqn.outvars) - count_stacked([x.aval for x in eqn.outvars], body.out_avals)
    return len(eqn.invars) - xs - carries, carries


def recomputes(eqn: JaxprEqn) -> bool:
    """Returns whether ``eqn`` is a ``jax.checkpoint`` that XLA must recompute, and not merge."""
    return bool(eqn.params.get("differentiated") and eqn.params.get("prevent_cse"))


def will_recompute(eqn: JaxprEqn) -> bool:
    """Returns whether ``eqn`` is a ``jax.checkpoint`` that has not been differentiated yet."""
    return eqn.primitive.name in CHECKPOINT and not eqn.params["differentiated"]


def checkpointed_like(eqn: JaxprEqn, fn: Callable[[], Any]) -> Callable[[], Any]:
    """Wraps ``fn`` in a ``jax.checkpoint`` with the same options as ``eqn``."""
    prevent_cse = any(jax.tree.leaves(eqn.params["prevent_cse"]))
    return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=eqn.params["policy"])


def chooses_a_platform(eqn: JaxprEqn) -> bool:
    """Returns whether a ``cond`` is from ``lax.platform_dependent``, which lowers one branch."""
    return eqn.params.get("branches_platforms") is not None


def calls_back(program: Any) -> bool:
    """Returns whether a jaxpr calls Python functions while it runs, other than to print."""
    return any(eqn.primitive.name.endswith("_callback") for eqn in equations(program))


def outside_any_trace() -> AbstractContextManager[Any]:
    """Returns a context in which operations on concrete arrays run, and are not staged."""
    return jax.core.eval_context()


with outside_any_trace():
    _NO_TRACE = current_trace()


def is_outside_any_trace() -> bool:
    """Returns whether no transformation is active, so that no value can be a tracer."""
    return bool(current_trace() == _NO_TRACE)


def is_staging() -> bool:
    """Returns whether operations are being traced, as under ``jit``, and not run eagerly."""
    if is_outside_any_trace():  # The test below runs an operation, which is slow.
        return False
    return isinstance(jax.lax.neg(np.int32(0)), Tracer)


def is_traced(tree: Any) -> bool:
    """Returns whether any leaf is a tracer."""
    return any(isinstance(x, Tracer) for x in jax.tree.leaves(tree))


def is_deleted(x: object) -> bool:
    """Returns whether ``x`` is an array whose buffer is gone, as after a step that donated it."""
    return isinstance(x, jax.Array) and not isinstance(x, Tracer) and x.is_deleted()


def checks_numbers() -> bool:
    """Returns whether JAX raises an error for a NaN or an infinity that a computation returns."""
    config: Any = jax.config
    return config.jax_debug_nans or config.jax_debug_infs


def opaque_key_type(name: str) -> Any:
    """Defines a kind of PRNG key that holds two 32-bit words, and gives no random numbers."""
    functions = dict.fromkeys(("seed", "split", "random_bits", "fold_in"), _not_random)
    return define_prng_impl(key_shape=(2,), name=name, tag=name, **functions)


def _not_random(*args: object, **kwargs: object) -> NoReturn:
    raise TypeError("this array only has the dtype of a PRNG key, and gives no random numbers.")


class Target:
    """The whole program that an operation is being lowered into."""

    def __init__(self, context: Any, operands: Sequence[Any]) -> None:
        self._module, self._operands = context.module_context, operands
        self.platforms: tuple[str, ...] = tuple(self._module.platforms)
        self.is_export: bool = self._module.lowering_parameters.for_export

    @property
    def is_per_device(self) -> bool:
        """Whether the operation is one device's own, and XLA will not partition it."""
        axes = self._module.axis_context
        if not hasattr(axes, "manual_axes"):
            return getattr(axes, "num_devices", None) == 1
        return all(name in axes.manual_axes or size == 1 for name, size in axes.mesh.shape.items())

    def arguments(self) -> list["Argument"]:
        """Returns the arguments of the outermost ``jit`` or ``pmap``."""
        main = self._module.symbol_table["main"]
        attributes = (
            map(str, main.attributes["arg_attrs"]) if "arg_attrs" in main.attributes else ()
        )
        donated = [("tf.aliasing_output" in x or "jax.buffer_donor" in x) for x in attributes]
        return [
            Argument(tuple(getattr(x.type, "shape", ())), bool(donated) and donated[n])
            for n, x in enumerate(main.arguments)
        ]

    def origin(self, operands: slice) -> "Origin":
        """Follows some of the operation's operands back to the start of the enclosing function."""
        seen, waiting = set(), list(self._operands[operands])
        arguments, operations = set(), []
        while waiting:
            if (value := waiting.pop()) in seen:
                continue
            seen.add(value)
            if isinstance(value.owner, mlir.ir.Block):
                arguments.add(value)
            else:
                operations.append(value.owner)
                waiting.extend(_values_read_by(value.owner))
        return Origin(arguments, operations, self._module.symbol_table)


class Origin(NamedTuple):
    """The arguments of a lowered function, and its operations, that some values depend on."""

    arguments: set[Any]
    operations: list[Any]
    functions: Any

    @property
    def has_backward_pass(self) -> bool:
        waiting, called = list(self.operations), set()
        while waiting:
            if "transpose(jvp(" in str((operation := waiting.pop()).location):
                return True
            name = operation.attributes["callee"].value if "callee" in operation.attributes else ""
            if name and name not in called:
                called.add(name)
                waiting.extend(self.functions[name].regions[0].blocks[0])
        return False


def _values_read_by(operation: Any) -> Iterator[Any]:
    """Yields the operands, and those inside a branch or a loop, which may come from outside it."""
    yield from operation.operands
    for block in (block for region in operation.regions for block in region):
        for inner in block:
            yield from _values_read_by(inner)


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
    vectorized: Callable[..., Callable[..., Any]],
    reads_origins: bool = False,
) -> Callable[..., list[Any]]:
    """Defines a primitive ``operation(*arrays, **params) -> arrays`` in terms of JAX functions.

    Each of ``eager`` to ``vectorized`` takes ``**params``, and returns the function of the arrays
    to run in one situation.

    Args:
        name: The primitive's name in jaxprs.
        types: The abstract evaluation: maps the operands' types and ``**params`` to the results'
            types.
        eager: Used outside any transformation.
        compiled: Used when lowering. It takes the ``Target`` before ``**params``.
        differentiated: Used under ``jvp`` and ``grad``.
        vectorized: Used under ``vmap``.
        reads_origins: Whether ``compiled`` calls ``Target.origin``.
    """

    def lowering(context: Any, *operands: Any, **params: Any) -> Any:
        run = compiled(Target(context, operands), **params)
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)

    def derivative(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        run = differentiated(**params)
        nonzero_tangents = {n: x for n, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

        def of_perturbed(arrays: dict[int, Any]) -> list[Any]:
            return run(*(arrays.get(n, x) for n, x in enumerate(primals)))

        return jax.jvp(
            of_perturbed, ({n: primals[n] for n in nonzero_tangents},), (nonzero_tangents,)
        )

    def batched(operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
        results = jax.vmap(vectorized(**params), tuple(axes))(*operands)
        return results, [0] * len(results)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *arrays, **params: eager(**params)(*arrays))
    primitive.def_abstract_eval(types)
    # A cached lowering gets a function of its own, which hides its operands' origins.
    mlir.register_lowering(primitive, lowering, cacheable=not reads_origins)
    ad.primitive_jvps[primitive] = derivative
    batching.primitive_batchers[primitive] = batched
    return primitive.bind
