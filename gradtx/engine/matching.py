"""Checks that gradients, updates, parameters and state belong together."""

from collections.abc import Collection, Mapping

import jax.numpy as jnp

from gradtx.base import dtypes
from gradtx.base.paths import Leaves, Path, quote, quote_all
from gradtx.sparse.rows import SparseRows


def check_paths(
    given: Mapping[Path, object], required: Collection[Path], known: Collection[Path], words: str
) -> None:
    """Checks that every required path is given, and that no given path is unknown.

    A ``None`` stands for all the paths below it. ``words`` starts the error message, as in
    ``"the gradients do not match the parameters"``.
    """

    def is_given(path: Path) -> bool:
        return path in given or any(given.get(path[:n], True) is None for n in range(len(path)))

    missing = [path for path in required if not is_given(path)]
    extra = [path for path, leaf in given.items() if leaf is not None and path not in known]
    if missing or extra:
        raise ValueError(
            f"{words}."
            + (f"\n  Missing: {quote_all(missing)}. To skip a leaf, give it None." * bool(missing))
            + (f"\n  Not expected: {quote_all(extra)}." * bool(extra))
        )


def check_against_params(
    changes: Leaves, params: Leaves, noun: str, *, per_example: bool = False
) -> None:
    """Checks the paths, shapes and dtypes of gradients or updates against the parameters.

    ``noun`` is ``"gradient"`` or ``"update"``, for errors. With ``per_example``, the arrays may
    have leading batch axes.
    """
    for path, param in params.items():
        if isinstance(param, SparseRows):
            raise TypeError(
                f"the parameter {quote(path)} is SparseRows. Are the parameters and the {noun}s "
                "swapped?"
            )
    trained = [path for path, param in params.items() if dtypes.is_trainable(param)]
    known = {path for path, param in params.items() if param is not None}
    check_paths(changes, trained, known, f"the {noun}s do not match the parameters")
    for path in trained:
        change, param = changes.get(path), params[path]
        if change is None:
            continue
        check_is_array(change, path, noun)
        shape = dtypes.shape_of(param)
        if not (per_example and has_leading_axes(change, shape)):
            check_shape(change, shape, f"the {noun} of {quote(path)}", "the parameter")
        check_not_complex(change, param, path, noun)


def has_leading_axes(change: object, shape: tuple[int, ...]) -> bool:
    """Returns whether ``change`` is a dense stack of arrays of this shape."""
    own = dtypes.shape_of(change)
    is_rows = isinstance(change, SparseRows)
    return not is_rows and len(own) > len(shape) and own[len(own) - len(shape) :] == shape


def check_broadcasts(rates: tuple[int, ...], shape: tuple[int, ...], path: Path, what: str) -> None:
    sizes = zip(reversed(rates), reversed(shape), strict=False)
    if len(rates) > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"{what} has shape {rates}, which does not broadcast to {quote(path)}, of shape "
            f"{shape}. Give that leaf an optimizer of its own, with partition()."
        )


def check_is_array(change: object, path: Path, noun: str) -> None:
    if dtypes.dtype_of(change) is None:
        raise TypeError(
            f"the {noun} of {quote(path)} must be an array, SparseRows or None, got {change!r}."
        )


def check_not_complex(change: object, target: object, path: Path, noun: str) -> None:
    if dtypes.is_kind(change, jnp.complexfloating) and dtypes.is_kind(target, jnp.floating):
        raise TypeError(
            f"the {noun} of {quote(path)} is complex, but the parameter is real. "
            "Take its real part first."
        )


def check_shape(change: object, shape: tuple[int, ...], what: str, against: str) -> None:
    if dtypes.shape_of(change) == shape:
        return
    if isinstance(change, SparseRows):
        raise ValueError(
            f"{what} is SparseRows of a table of shape {change.shape}, but {against} has shape "
            f"{shape}. num_rows must be table.shape[0], or tables.shape[:2] for stacked tables, "
            "and the values must have one row for each id."
        )
    raise ValueError(
        f"{what} has shape {dtypes.shape_of(change)}, but {against} has shape {shape}."
    )


def check_keys(state: object, expected: Collection[str], what: str) -> None:
    """Checks that ``state`` is a dict with exactly the expected keys."""
    if isinstance(state, Mapping) and set(state) == set(expected):
        return
    got = sorted(map(str, state)) if isinstance(state, Mapping) else type(state).__name__
    raise foreign_state_error(f"{what} should hold {sorted(expected)}, got {got}")


def foreign_state_error(fact: str) -> ValueError:
    return ValueError(
        "this is the state of another optimizer or of an earlier release, or not a state at "
        f"all: {fact}.\n"
        "  Pass what this optimizer's init(params) returned, or convert it with gradtx.migrate."
    )
