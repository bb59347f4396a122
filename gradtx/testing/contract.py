"""Running the checks."""

from collections.abc import Callable, Collection
from typing import Any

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
    tx: Any, *, skip: Collection[str] = (), extra_args: dict[str, Any] | None = None
) -> None:
    """Raises an ``AssertionError`` that names the first check that ``tx`` fails.

    The parameters are a matrix ``"table"`` and a vector ``"bias"``. A transformation may refuse
    ``SparseRows``, with a ``TypeError`` that names the leaf and points to ``densify()``. A stage
    that needs per-example gradients or a loss function is given them.

    Args:
        tx: The transformation.
        skip: Names from ``CHECKS`` that do not apply to it.
        extra_args: Keyword arguments that its ``update`` needs.
    """
    as_transform(tx, "check_contract: tx")
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := sorted(set(skip) - set(CHECKS)):
        raise ValueError(f"check_contract: cannot skip {unknown}. The checks are {CHECKS}.")
    subject = Subject(with_its_inputs(tx), extra_args or {})
    for name, check in _CHECKS.items():
        if name in skip:
            continue
        try:
            check(subject)
        except AssertionError as error:
            raise AssertionError(f"{tx!r} fails {name}. {check.__doc__}\n{error}") from error
