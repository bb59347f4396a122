"""The jitted step behind ``TrainState.minimize``."""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
from jax import Array

from gradtx.base import dtypes, jax_internals
from gradtx.base.paths import Path, join, quote
from gradtx.core.transformation import cached_with, pipeline_of
from gradtx.engine.dense_cost import LARGE_TABLE
from gradtx.rule.slots import incremented
from gradtx.sparse.indexing import Shape
from gradtx.sparse.split_table import Specs
from gradtx.train_state import lag
from gradtx.train_state.lag import Lag
from gradtx.train_state.plan import LOSS_SCALE, WEIGHTS, Plan, Stored
from gradtx.training.arguments import StaticArguments
from gradtx.training.copies import DonationWatch
from gradtx.training.jitting import ShardingKeepingJit
from gradtx.training.microbatches import Batch
from gradtx.training.step import Options, TrainingStep, plain_loss

_MANY_COMPILATIONS = 10


class Facts(NamedTuple):
    """What tracing a step reveals.

    Attributes:
        tables: The shape of each leaf whose gradient is sparse.
        densified: For each of those whose step is dense all the same, the reason.
        calls_back: Whether the step runs Python code, which may raise an error at any time.
    """

    tables: Mapping[Path, Shape]
    densified: Mapping[Path, str]
    calls_back: bool = False


class Step:
    """One loss's step on the states of one plan.

    It has two forms. The *careful* one checks whether a leaf with a dense gradient lags, and
    whether catch-up is close, and flushes if need be. Where the host knows that no flush is needed,
    the step runs without that code, which is slow to compile.
    """

    def __init__(
        self, plan: Plan, loss: Callable[..., Any], options: Options, static: StaticArguments
    ) -> None:
        self.plan, self.loss, self.options, self.static = plan, loss, options, static
        self._facts: dict[Hashable, Facts] = {}
        self._tables: dict[Path, Shape] = {}
        self._watch = DonationWatch(self._tables, "TrainState.minimize")
        self._jit = functools.cache(self._new_jit)

    def batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
        return self.static.batch(args, kwargs, "minimize")

    def facts(self, stored: Stored, count: Array, batch: Batch, key: Array | None) -> Facts:
        """Traces the step, unless it has seen a batch of these types."""
        leaves, structure = jax.tree.flatten((batch, key))
        types = structure, *((dtypes.shape_of(x), getattr(x, "dtype", type(x))) for x in leaves)
        if types not in self._facts:
            arguments = stored, count, batch, key
            traced = self._jit(False, True).jitted_for(arguments).trace(*arguments)
            facts = traced.out_info[1][2].value
            if jax_internals.calls_back(traced.jaxpr):
                _warn_of_copies(facts := facts._replace(calls_back=True))
            self._facts[types] = facts
        return self._facts[types]

    def prepared(
        self, stored: Stored, count: Array, known: Lag | None, batch: Batch, key: Array | None
    ) -> Callable[[], tuple[Stored, Array, Lag, Any]]:
        """Returns the step on concrete arrays, ready to run. It gives the next ``Lag`` too."""
        facts = self.facts(stored, count, batch, key)
        if known is None or (known is lag.ALL_DENSE and facts.tables):
            known = lag.lag_of(self.plan, stored)
        careful = not (known.stays_close and known.lagging <= facts.tables.keys())
        if not (known.stays_close or isinstance(self.options.sparse, bool)):
            self._check_selected(
                lag.inexact(self.plan, stored, known.tracked & facts.tables.keys())
            )
        # A step that can fail while it runs must leave the old arrays whole.
        may_fail = facts.calls_back or jax_internals.checks_numbers()
        lagging = known.tracked.intersection(facts.tables)
        after = known if known is lag.ALL_DENSE else known._replace(lagging=lagging)

        def run() -> tuple[Stored, Array, Lag, Any]:
            result = self._jit(careful, not may_fail)(stored, count, batch, key)
            new, (new_count, output, _) = jax.block_until_ready(result) if may_fail else result
            return new, new_count, after, output

        return run

    def traced(
        self, stored: Stored, count: Array, batch: Batch, key: Array | None
    ) -> tuple[Stored, Array, Any]:
        """Takes the step inside one of JAX's transformations."""
        stored, (count, output, facts) = self._jit(True, False)(stored, count, batch, key)
        sparse = (x for x in facts.value.tables.items() if x[0] not in facts.value.densified)
        self._tables.update({(join(path) or "root",): shape for path, shape in sparse})
        if jax_internals.is_staging():
            others = {name: x for name, x in stored.items() if name != WEIGHTS}
            stored = {**others, WEIGHTS: self._watch.attach(stored[WEIGHTS], others)}
        return stored, count, output

    def _new_jit(self, careful: bool, donates: bool) -> ShardingKeepingJit:
        def minimize(state: Stored, count: Array, batch: Batch, key: Array | None) -> Any:
            return self._pure(state, count, batch, key, careful)

        return ShardingKeepingJit(minimize, kept=1, donates=donates)

    def _pure(
        self, stored: Stored, count: Array, batch: Batch, key: Array | None, careful: bool
    ) -> tuple[Stored, tuple[Array, Any, "_Result"]]:
        plan = self.plan
        densified: dict[Path, str] = {}
        if careful:
            stored = lag.flushed_unless_close(plan, stored)
        params, state = plan.unpack(stored)
        tx, state, split = plan.with_loss_scale(stored, state)
        pipeline_of(tx).on_densified = lambda reasons, grads: densified.update(reasons)
        step = TrainingStep(plain_loss(self.loss), tx, self.options, careful, plan.specs)
        key = plan.rounding_key(count) if key is None else key
        params, state, _, output = step(params, state, {}, batch, key)
        self._check_selected(densified)
        scale, state = split(state)
        new = {**plan.pack(stored, params, state), LOSS_SCALE: scale}
        return new, (incremented(count), output, _Result(Facts(step.tables, densified)))

    def _check_selected(self, densified: Mapping[Path, str]) -> None:
        for path, reason in lag.costly(densified).items():
            if not isinstance(self.options.sparse, bool):
                raise ValueError(
                    f"minimize: {quote(path)} is in sparse=, but its step would be dense: {reason}."
                    "\n  Give that table another optimizer with partition(), or wrap the optimizer "
                    "in lazy(), which trains differently. To accept the cost, pass sparse=True."
                )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Result:
    """Carries ``Facts`` out of ``jit``."""

    value: Facts


def _warn_of_copies(facts: Facts) -> None:
    for path, shape in facts.tables.items():
        if path not in facts.densified and math.prod(shape) > LARGE_TABLE:
            warnings.warn(
                f"minimize: each step copies {quote(path)}, because the loss calls back into "
                "Python, where an error would otherwise cost you the state.\n  Return what you log "
                "with has_aux=True, or call minimize inside your own jit that donates the state.",
                stacklevel=2,
            )
            return


class _ByIdentity(NamedTuple):
    """Makes a cache key of a function that has no hash."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def step_for(
    plan: Plan, loss: Callable[..., Any], options: Options, static_argnames: str | Iterable[str]
) -> Step:
    """Returns the step, which is compiled once for each loss function and set of options."""
    names = (static_argnames,) if isinstance(static_argnames, str) else tuple(static_argnames)
    try:
        hash(key := loss)
    except TypeError:
        key = _ByIdentity(loss)  # type: ignore[assignment]
    options = options._replace(weight=_first_alike(plan, options.weight))
    # Checking takes a share of a short step's time, so options that can be hashed are checked once.
    is_plain = isinstance(options.sparse, bool | str) and not isinstance(options.axis_name, list)
    is_plain &= options.weight is None or inspect.isfunction(options.weight)
    given = options if is_plain else options.checked("minimize")
    return cached_with(plan.transform, _new_step)(plan, plan.specs, key, names, *given)


def _new_step(plan: Plan, _: Specs, key: Any, names: tuple[str, ...], *given: Any) -> Step:
    options = Options(*given).checked("minimize")
    loss = key.value if isinstance(key, _ByIdentity) else key
    if not callable(loss):
        raise TypeError(
            f"minimize: the loss must be a function, got {loss!r:.80}. "
            "Call state.minimize(loss, *batch)."
        )
    if not jax_internals.is_staging():
        _warn_of_new_functions(plan, getattr(loss, "func", loss))
    return Step(plan, loss, options, StaticArguments(loss, names))


def _first_alike(plan: Plan, weight: Any) -> Any:
    """Lets ``weight=lambda ...`` stand inside the loop, where each call makes a new function."""
    if not inspect.isfunction(weight) or weight.__closure__ or weight.__defaults__:
        return weight
    return plan.weights.setdefault((weight.__code__, id(weight.__globals__)), weight)


def _warn_of_new_functions(plan: Plan, loss: Callable[..., Any]) -> None:
    source = getattr(loss, "__code__", type(loss))
    plan.compilations[source] += 1
    if plan.compilations[source] == _MANY_COMPILATIONS:
        warnings.warn(
            f"minimize has compiled this loss {_MANY_COMPILATIONS} times, because each call gave "
            "it a new function, such as a lambda or a functools.partial.\n  Define the loss once, "
            "and pass what changes as arguments: state.minimize(loss, *batch).",
            stacklevel=5,
        )
