"""``TrainState.evaluate``: calling a function with caught-up rows."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from gradtx.base.jax_internals import is_outside_any_trace
from gradtx.core.transformation import cached_with
from gradtx.interop.frameworks import is_array
from gradtx.sparse.indexing import check_fits_32_bits
from gradtx.sparse.split_table import Specs
from gradtx.state.flush import reading_caught_up_rows
from gradtx.train_state.plan import Plan, Stored

T = TypeVar("T")


def evaluated(plan: Plan, stored: Stored, fn: Callable[..., T], arguments: Any) -> T:
    """Calls ``fn(params, *args, **kwargs)``, where ``arguments`` is ``(args, kwargs)``.

    A function that is jitted stays one program, whose operations XLA can fuse.
    """
    if not callable(fn):
        raise TypeError(f"evaluate: fn must be a function, got {fn!r:.80}.")
    check_fits_32_bits(arguments, "evaluate")
    if not (isinstance(fn, jax.stages.Wrapped) and is_outside_any_trace()):
        return _call(plan, plan.specs, fn, stored, arguments)
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {n: x for n, x in enumerate(leaves) if is_array(x)}
    # Any of the others may be static in fn.
    others = tuple((n, type(x), x) for n, x in enumerate(leaves) if n not in arrays)
    specs = plan.seeing(stored).specs
    return cached_with(plan.transform, _jitted)(plan, specs, fn, structure, others)(stored, arrays)


def _call(plan: Plan, specs: Specs, fn: Callable[..., T], stored: Stored, arguments: Any) -> T:
    (params, state), (args, kwargs) = plan.unpack(stored), arguments
    return reading_caught_up_rows(fn, plan.sparse_tx, state, None, specs)(params, *args, **kwargs)


def _jitted(
    plan: Plan, specs: Specs, fn: Callable[..., T], structure: Any, others: tuple[Any, ...]
) -> Callable[..., T]:
    def evaluate(stored: Stored, arrays: dict[int, Any]) -> T:
        leaves = arrays | {n: x for n, _, x in others}
        return _call(plan, specs, fn, stored, structure.unflatten(map(leaves.get, sorted(leaves))))

    return jax.jit(evaluate)
