"""Users' rules in native kernels: each operation that translates to C++, and those that do not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import gradtx as g
from gradtx.testing import check_contract
from tests.backends.native.steps import calls, stepper, steps
from tests.runs import assert_close, normal, run, sparse_gradients

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, 3e9, -3e9, np.inf, -np.inf, np.nan]


def rule_of(function):
    class Mine(g.Rule):
        def apply(self, grad, slots, step):
            return function(grad, step.param).astype(grad.dtype), {}

    return Mine()


def results_of(functions, x, y):
    """Computes each function on both back ends, as the slots of one rule."""

    class All(g.Rule):
        def slots(self):
            return dict.fromkeys(functions, g.Slot())

        def apply(self, grad, slots, step):
            results = {
                name: f(grad, step.param).astype(grad.dtype) for name, f in functions.items()
            }
            return grad, {k: jnp.broadcast_to(v, grad.shape) for k, v in results.items()}

    return [steps(All(), y, [x], fused)[1]["all"] for fused in (True, False)]


def unary(function, **options):
    return lambda x, y: function(x, **options)


def as_int(x):
    return x.astype(jnp.int32)


UNARY = """
    abs negative sign square sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil round rint
    trunc sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh isfinite isinf
    isnan nan_to_num reciprocal
"""
BINARY = """
    add subtract multiply divide power maximum minimum fmax fmod remainder arctan2 hypot logaddexp
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor
    copysign
"""
FUNCTIONS = {
    **{name: unary(getattr(jnp, name)) for name in UNARY.split()},
    **{name: getattr(jnp, name) for name in BINARY.split()},
    **{
        name: unary(getattr(jax.nn, name))
        for name in ("relu", "sigmoid", "softplus", "silu", "gelu", "elu", "soft_sign")
    },
    "rsqrt": lambda x, y: lax.rsqrt(x),
    "erf": lambda x, y: lax.erf(x),
    "erfc": lambda x, y: lax.erfc(x),
    "round_away": lambda x, y: lax.round(x),
    "powers": lambda x, y: x**5 + y**-2 + x**0,
    "clip": lambda x, y: jnp.clip(x, -1, y),
    "select": lambda x, y: lax.select_n(jnp.clip(as_int(x), 0, 2), x, y, x * y),
    "not": lambda x, y: ~(x > y),
    "stop_gradient": lambda x, y: lax.stop_gradient(jnp.array(x)),
    "bfloat16": lambda x, y: (
        lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16) * (x == x)
    ),
    "to_int8": lambda x, y: x.astype(jnp.int8),
    "to_uint32": lambda x, y: x.astype(jnp.uint32),
    "quotient": lambda x, y: lax.div(as_int(x), as_int(y)),
    "floor_divide": lambda x, y: as_int(x) // as_int(y),
    "rem": lambda x, y: lax.rem(as_int(x), as_int(y)),
    "wraps": lambda x, y: abs(as_int(x)) * as_int(y) - 1,
    "bits": lambda x, y: (~as_int(x) & as_int(y)) ^ 5,
    "shift_left": lambda x, y: as_int(x) << as_int(y),
    "shift_right": lambda x, y: as_int(x) >> as_int(y),
    "shift_logical": lambda x, y: lax.shift_right_logical(as_int(x), as_int(y)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-12)])
def test_each_elementwise_operation_gives_xlas_result_also_at_special_values(dtype, tolerance):
    numbers = np.array([*SPECIAL, *np.random.default_rng(0).normal(size=20) * 3], dtype)
    with jax.enable_x64(dtype is np.float64):
        got, want = results_of(FUNCTIONS, *np.meshgrid(numbers, numbers))
    for name in FUNCTIONS:
        np.testing.assert_allclose(got[name], want[name], tolerance, tolerance, err_msg=name)


@pytest.mark.slow
def test_each_reduction_along_a_row_gives_xlas_result_and_shows_nan():
    names = "sum", "mean", "max", "min", "prod", "var", "any", "all"
    functions = {
        f"{name}{axis}": unary(getattr(jnp, name), axis=axis, keepdims=True)
        for name in names
        for axis in (2, (1, 2))
    }
    functions["softmax"] = lambda x, y: jax.nn.softmax(x * y)
    functions["positives"] = lambda x, y: jnp.sum(x > 0, (1, 2), keepdims=True)
    x = normal(0, 5, 3, 37).at[1, 1, 20].set(jnp.nan).at[2].set(0)
    got, want = results_of(functions, x, normal(1, 5, 3, 37))
    for name in functions:
        np.testing.assert_allclose(got[name], want[name], 1e-5, 1e-5, err_msg=name)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, y: jnp.cumsum(x, 1), "cumsum, which has no translation"),
        (lambda x, y: lax.lgamma(x * x), "lgamma, which has no translation"),
        (lambda x, y: x * jnp.arange(4.0)[None], "iota, which has no translation"),
        (lambda x, y: x * np.float32([[1, 2, 3, 4]]), "an array that is not the leaf's"),
        (lambda x, y: x.T, "transpose, which has no translation"),
        (lambda x, y: x - x.mean(0, keepdims=True), "axes other than a row's trailing"),
        (lambda x, y: x / jnp.linalg.norm(x), "axes other than a row's trailing"),
        (lambda x, y: x * x.sum(1)[None], "axes other than a row's trailing"),
        (lambda x, y: jnp.broadcast_to(x.sum(1), (4, 4)), "axes other than a row's trailing"),
        (
            lambda x, y: (x.reshape(2, 8) / x.reshape(2, 8).sum(1)[:, None]).reshape(4, 4),
            "axes other than a row's trailing",
        ),
        (lambda x, y: (jax.debug.callback(lambda _: None, x), x)[1], "a side effect"),
        (lambda x, y: lax.complex(y, x).imag, "no complex64 numbers"),
    ],
)
def test_anything_else_leaves_the_leaf_to_xla_and_says_why(function, reason):
    tx, params = rule_of(function), normal(0, 4, 4)
    assert_close(steps(tx, params, [params], None)[0], params + function(params, params))
    backend = g.summary(tx, params).backends[""]
    assert backend.name == "XLA"
    assert reason in backend.reason
    with pytest.raises(ValueError, match=f"the root leaf cannot have one: .*{reason}"):
        steps(tx, params, [params], True)


def test_the_reason_gives_the_line_that_has_no_translation():
    def sorts(x, y):
        return jnp.sort(x)

    reason = g.summary(rule_of(sorts), normal(0, 4, 4)).backends[""].reason
    assert reason.endswith("`return jnp.sort(x)`)")


def test_fast_math_among_the_users_flags_is_undone(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -ffast-math")
    got, _ = steps(g.adam(0.1), jnp.ones(3), [jnp.array([jnp.nan, jnp.inf, 1])], True)
    np.testing.assert_allclose(got, [np.nan, np.nan, 0.9], 1e-6)
    assert np.float64(5e-324) * 2 > 0


class Cautious(g.Rule):
    decay: float = g.hyperparameter(0.9, at_least=0, below=1)

    def slots(self):
        return {"secret_mean": g.Slot(), "secret_hits": g.Slot(0, dtype=jnp.int32, per_row=True)}

    def apply(self, grad, slots, step):
        mean = self.blend("decay", slots["secret_mean"], grad) * lax.lgamma(step.count + 2)
        new = {"secret_mean": mean, "secret_hits": slots["secret_hits"] + 1}
        return jnp.where(mean * grad > 0, mean, 0), new


@pytest.mark.slow
def test_a_users_rule_is_fused_with_any_operation_on_its_scalars_and_no_name_in_the_source():
    tx, params = g.lazy(g.chain(Cautious(), g.sgd(0.1))), {'secret"; #include <x>': normal(0, 9, 3)}
    grads = [dict.fromkeys(params, rows) for rows in sparse_gradients(3, 9, 4)]
    assert_close(steps(tx, params, grads, True), run(tx, params, grads))
    assert calls(stepper(tx, None), params, grads[0], tx.init(params)) == 1
    (backend,) = g.summary(tx, params, sparse=True).backends.values()
    assert "prefetch(param" in backend.source
    assert not any(word in backend.source.lower() for word in ("secret", "cautious", "decay"))


def test_a_rule_may_close_over_a_traced_value():
    def step(size, params):
        tx = rule_of(lambda x, y: size * x)
        return g.apply_gradients(tx, params, params, tx.init(params), fused=True)[0]

    assert_close(jax.jit(step)(2.0, normal(0, 5)), 3 * normal(0, 5))


@pytest.mark.slow
def test_the_contract_catches_a_kernel_that_differs_from_xla(monkeypatch):
    from gradtx.backends.native import operations

    monkeypatch.setitem(operations._FOR_ALL, "sign", "{0}")
    with pytest.raises(AssertionError, match="fails backends_agree"):
        check_contract(g.sign_sgd(0.1), skip=set(g.testing.CHECKS) - {"backends_agree"})
