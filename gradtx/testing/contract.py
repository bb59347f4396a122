"""Runs the checks of the contract on one transformation."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from gradtx.base.aliases import TransformationLike
from gradtx.core.foreign import as_transform
from gradtx.testing import catch_up, convergence, hard_input, structure
from gradtx.testing.inputs import with_its_inputs
from gradtx.testing.subject import Subject

_CHECKS: dict[str, Callable[[Subject], None]] = {
    check.__name__: check
    for check in (
        structure.stable_types,
        structure.donation,
        structure.transformations,
        structure.none_leaves,
        structure.all_rows_equal_dense,
        catch_up.catches_up,
        structure.backends_agree,
        structure.no_table_scratch,
        convergence.converges,
        hard_input.mismatches,
        hard_input.odd_leaves,
        hard_input.narrow_parameters,
        hard_input.extreme_gradients,
        hard_input.strict_modes,
        hard_input.differentiable,
        hard_input.last_count,
    )
}

CHECKS = tuple(_CHECKS)
"""The names of the checks."""


def check_contract(
    tx: TransformationLike,
    *,
    skip: Collection[str] = (),
    extra_args: dict[str, Any] | None = None,
    is_optimizer: bool | None = None,
) -> None:
    """Tests a transformation in the situations that a training step can put it in.

    Call it from a test of your own rule or ``(init, update)`` pair. It takes several seconds. The
    parameters are a matrix ``"table"`` and a vector ``"bias"``. A stage that needs per-example
    gradients, the loss or a loss function is given them. The checks of a sparse step run it under
    ``lazy``, unless it catches up or needs whole arrays.

    The checks, whose names are also in ``gradtx.testing.CHECKS``:

    - ``stable_types``: a step changes no shape or dtype.
    - ``donation``: the parameters and the state can be donated together.
    - ``transformations``: eager mode, ``jit``, ``scan`` and ``vmap`` give the same numbers.
    - ``none_leaves``: a ``None`` gradient leaves its parameter and its slots alone.
    - ``all_rows_equal_dense``: sparse and dense gradients agree, and rows are independent.
    - ``catches_up``: rows that catch up end within 0.5% of the dense run.
    - ``backends_agree``: native kernels and XLA agree.
    - ``no_table_scratch``: a sparse step allocates nothing of the table's size.
    - ``converges``: it removes 95% of a quadratic loss, at its own learning rate, in at most
      300,000 steps. If it is too slow but still improving, it gets one more run, with steps
      scaled up to cover ten times the distance to the minimum.
    - ``mismatches``: gradients and states that do not fit raise clear errors.
    - ``odd_leaves``: empty, scalar, complex, integer and PRNG-key leaves work.
    - ``narrow_parameters``: 16-bit parameters get the same updates as float32 ones.
    - ``extreme_gradients``: gradients of 1e-30 and 1e20 leave everything finite.
    - ``strict_modes``: it runs under strict dtype and rank promotion, and ``jax_debug_nans``.
    - ``differentiable``: the derivative of a step is finite at a zero gradient.
    - ``last_count``: step counts stop at the limit of int32.

    Args:
        tx: The transformation to test.
        skip: The names of checks that do not apply to it.
        extra_args: Keyword arguments that its ``update`` needs.
        is_optimizer: Whether its updates are ready to add to the parameters. If not, it is a stage,
            which may have either sign: ``converges`` scales an uphill direction by -0.05. By
            default it is an optimizer if it has a hyperparameter named ``learning_rate``, or its
            last stage, after others, is ``scale`` or ``scale_by_schedule``. Pass ``True`` for any
            other optimizer, such as an ``(init, update)`` pair, or a wrong sign goes unnoticed.

    Raises:
        AssertionError: For the first check that fails, with its name and the cause.

    Examples:
        This optimizer climbs the loss, because the sign of its update is wrong.

        >>> import gradtx, gradtx.testing
        >>> tx = gradtx.scale_by_learning_rate(0.1, flip_sign=False)
        >>> others = set(gradtx.testing.CHECKS) - {"converges"}
        >>> try:
        ...     gradtx.testing.check_contract(tx, skip=others)
        ... except AssertionError as error:
        ...     print(str(error).partition(". ")[0])
        scale_by_learning_rate(learning_rate=0.1, flip_sign=False) fails converges
    """
    as_transform(tx, "check_contract: tx")
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := sorted(set(skip) - set(CHECKS)):
        raise ValueError(f"check_contract: cannot skip {unknown}. The checks are {CHECKS}.")
    subject = Subject(with_its_inputs(tx), extra_args or {}, is_optimizer)
    subject.extra_args = subject.extra_args_at(1.0) | subject.extra_args
    for name, check in _CHECKS.items():
        if name in skip:
            continue
        try:
            check(subject)
        except AssertionError as error:
            raise AssertionError(f"{tx!r} fails {name}. {check.__doc__}\n{error}") from error
        except Exception as error:
            error.add_note(f"This was in the check {name}. {check.__doc__}")
            raise
