"""Translating JAX's elementwise operations and dtypes to C++ that calls ``kernel.h``."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from gradtx.backends.native.availability import Unavailable
from gradtx.base.aliases import ArrayLike
from gradtx.base.jaxprs import Node, source_line

_NARROW = "bfloat16", "float16"
_TYPES = {
    **dict.fromkeys(("float32", *_NARROW), "float"),
    **{f"{sign}int{n}": f"{sign}int{n}_t" for sign in ("", "u") for n in (8, 16, 32, 64)},
    "float64": "double",
    "bool": "bool",
}

_FOR_ALL = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "max": "maximum({1}, {0})",
    "min": "minimum({1}, {0})",
    "clamp": "minimum({2}, maximum({0}, {1}))",
    "sign": "sign({0})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
}
_IN_LIBM = """
    cbrt exp exp2 expm1 log log2 log1p erf erfc sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh
"""
# {f} is the suffix of the C function: "f" for float, and empty for double.
_FOR_FLOATS = {
    **{name: f"{name}{{f}}({{0}})" for name in _IN_LIBM.split()},
    **{name: f"__builtin_{name}{{f}}({{0}})" for name in ("sqrt", "floor", "ceil")},
    "div": "{0} / {1}",
    "rem": "__builtin_fmod{f}({0}, {1})",
    "abs": "__builtin_fabs{f}({0})",
    "pow": "pow{f}({0}, {1})",
    "atan2": "atan2{f}({0}, {1})",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "logistic": "1 / (1 + exp{f}(-{0}))",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "is_finite": "{0} - {0} == 0",
}
# {s} and {u} are the signed and the unsigned type of this size.
_FOR_INTEGERS = {
    "div": "quotient({0}, {1})",
    "rem": "remainder_of({0}, {1})",
    "abs": "{0} < 0 ? -{0} : {0}",
    "not": "~{0}",
    "shift_left": "shift_left<{u}>({0}, {1})",
    "shift_right_logical": "shift_right<{u}>({0}, {1})",
    "shift_right_arithmetic": "{s}({0}) >> minimum<{u}>(8 * sizeof({u}) - 1, {1})",
}
_FOR_BOOLEANS = {"not": "!{0}"}


def value_type(dtype: np.dtype) -> str:
    """Returns the C++ type to compute in, which is ``float`` for 16-bit floats."""
    if dtype.name not in _TYPES:
        raise Unavailable(f"native kernels have no {dtype.name} numbers")
    return _TYPES[dtype.name]


def stored_type(dtype: np.dtype) -> str:
    """Returns the C++ type of an array's elements in memory."""
    if dtype.name == "bool":
        return "uint8_t"
    return "uint16_t" if dtype.name in _NARROW else value_type(dtype)


def loaded(element: str, dtype: np.dtype) -> str:
    return f"from_{dtype.name}({element})" if dtype.name in _NARROW else element


def stored(value: str, dtype: np.dtype) -> str:
    return f"to_{dtype.name}({value})" if dtype.name in _NARROW else value


def literal(value: ArrayLike, dtype: np.dtype) -> str:
    kind, number = value_type(dtype), np.asarray(value).astype(dtype).item()
    if kind == "bool":
        return str(number).lower()
    if kind not in ("float", "double"):
        exact = f"{number}" if abs(number) < 2**31 else f"{number % 2**64}u"
        return f"{kind}({exact})"
    if not math.isfinite(number):
        text = '__builtin_nan("")' if math.isnan(number) else "-" * (number < 0) + "__builtin_inf()"
        return f"{kind}({text})"
    text = repr(number) if kind == "double" else f"{np.float32(number)!s}f"
    return f"({text})" if text.startswith("-") else text


def expression(node: Node, operands: Sequence[str]) -> str:
    """Returns C++ that computes the node from its operands, or raises ``Unavailable``."""
    assert node.eqn
    name, params = node.operation, node.eqn.params
    source, dtype = node.operands[0].aval.dtype, node.aval.dtype
    floats = jnp.issubdtype(source, jnp.floating)
    suffix = "f" * (value_type(source) == "float")
    templates = _FOR_FLOATS if floats else _FOR_BOOLEANS if source == np.bool_ else _FOR_INTEGERS
    if name == "select_n":
        return _selected(*operands)
    if name == "bitcast_convert_type":
        return loaded(f"bitcast<{stored_type(dtype)}>({stored(operands[0], source)})", dtype)
    if name == "convert_element_type":
        text = _converted(operands[0], source, dtype)
    elif name == "integer_pow":
        text = _power(operands[0], params["y"])
    elif name == "round":
        to_even = params["rounding_method"] == 1
        text = f"__builtin_{'nearbyint' if to_even else 'round'}{suffix}({operands[0]})"
    elif name and (form := templates.get(name) or _FOR_ALL.get(name)):
        signed = f"int{8 * source.itemsize}_t"
        text = form.format(*operands, f=suffix, s=signed, u=f"u{signed}")
    else:
        raise no_translation(node)
    return loaded(stored(text, dtype), dtype)


def no_translation(node: Node) -> Unavailable:
    line = source_line(node.site) if node.site else ""
    where = f" ({line})" * bool(line)
    return Unavailable(f"its rule uses {node.operation}, which has no translation to C++{where}")


def _selected(which: str, *cases: str) -> str:
    if len(cases) == 2:
        return f"{which} ? {cases[1]} : {cases[0]}"
    return "".join(f"{which} == {n} ? {x} : " for n, x in enumerate(cases[:-1])) + cases[-1]


def _converted(value: str, source: np.dtype, dtype: np.dtype) -> str:
    if jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
        least, most = (literal(x, dtype) for x in (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max))
        return f"saturated({value}, {least}, {most})"
    if source == np.bool_:  # GCC does not vectorize the cast.
        return f"{value} ? {literal(1, dtype)} : {literal(0, dtype)}"
    return f"{value_type(dtype)}({value})"


def _power(base: str, exponent: int) -> str:
    """Writes an integer power by repeated squaring, which rounds as XLA does."""
    if exponent < 0:
        return f"1 / ({_power(base, -exponent)})"
    if exponent < 2:
        return base if exponent else "1"
    if exponent > 64:
        raise Unavailable(f"its rule takes a power of {exponent}, which has no translation to C++")
    half = _power(f"({base} * {base})", exponent // 2)
    return f"{base} * ({half})" if exponent % 2 else half
