"""Matching PyTorch's parameters to pytree leaves, and its state tensors to slots.

A slot is a per-parameter array in the optimizer's state, such as Adam's first moment.
"""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradtx.base import dtypes
from gradtx.base.aliases import Selector
from gradtx.base.paths import Leaves, Path, join, quote, quote_all
from gradtx.base.selectors import freeze_selector, select

_ADAM = {"mu": "exp_avg", "nu": "exp_avg_sq"}
TORCH_SLOT_NAMES = {
    "trace": {"trace": "momentum_buffer"},
    "scale_by_adam": _ADAM,
    "scale_by_radam": _ADAM,
    "scale_by_amsgrad": {**_ADAM, "nu_max": "max_exp_avg_sq"},
    "scale_by_nadam": {**_ADAM, "product": "mu_product"},
    "scale_by_adamax": {"mu": "exp_avg", "nu": "exp_inf"},
    "scale_by_rms": {"nu": "square_avg"},
    "scale_by_stddev": {"mu": "grad_avg", "nu": "square_avg"},
    "scale_by_rss": {"sum_of_squares": "sum"},
    "scale_by_adadelta": {"e_g": "square_avg", "e_x": "acc_delta"},
    "scale_by_rprop": {"step_sizes": "step_size", "prev_updates": "prev"},
    "torch_adafactor": {"v": "variance", "v_row": "row_var", "v_col": "col_var"},
    "scale_by_torch_muon": {"mu": "momentum_buffer"},
}
"""For each stage, PyTorch's name for each of its slots."""


def paths_of(names: object, leaves: Leaves, count: int) -> list[Path]:
    if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
        raise TypeError(
            f"names must be a list of paths, such as 'dense/kernel', got {names!r:.80}."
        )
    known = {join(path): path for path, leaf in leaves.items() if dtypes.is_trainable(leaf)}
    paths = []
    for name in map(str, names):
        if (path := known.get(name, known.get(name.replace(".", "/")))) is None:
            near = difflib.get_close_matches(name, known, n=1)
            guess = f"Did you mean {near[0]!r}? " if near else ""
            raise ValueError(
                f"names: no leaf is {name!r}. {guess}The paths are {quote_all(known.values())}."
            )
        if path in paths:
            raise ValueError(f"names has {name!r} twice. PyTorch lists a tied weight once.")
        paths.append(path)
    if len(paths) != count:
        raise ValueError(
            f"names has {len(paths)} paths, but the optimizer has {count} parameters. Give one "
            "path for each, group by group, in the order that they were passed to the optimizer."
        )
    return paths


def select_transposed(transposed: Selector, leaves: Leaves, unchecked: Iterable[Path]) -> set[Path]:
    """Returns the paths that ``transposed`` selects.

    No shape check would catch a wrong layout in an ``unchecked`` leaf, so ``transposed`` must not
    have overlooked one.
    """
    if transposed is None:
        selected, unstated = set(), list(unchecked)
        advice = (
            "Pass transposed='*/kernel' or other globs for the leaves that are [inputs, outputs], "
            "as in Flax, or transposed=False if every leaf has PyTorch's layout."
        )
    else:
        selector = freeze_selector(transposed, "transposed")
        selected = select(selector, leaves, "transposed")
        # A tree of booleans speaks of every leaf, but globs can miss one of several kernels.
        kernel_names = {("kernel",), *(path[-1:] for path in selected)}
        stated = _mentioned(selector, leaves)
        unstated = [x for x in unchecked if x[-1:] in kernel_names and x not in stated]
        advice = (
            "Add a glob to the end of transposed for each: its path if the leaf is [inputs, "
            "outputs], as in Flax, or '!' and its path if the leaf has PyTorch's layout."
        )
    if unstated:
        raise ValueError(
            f"the saved state does not show whether the layout of {quote_all(unstated)} is "
            f"PyTorch's [outputs, inputs], and the updates depend on it. {advice}"
        )
    return selected


def _mentioned(selector: Selector, leaves: Leaves) -> set[Path]:
    """Returns the paths that a selector either picks or rules out."""
    globs = (selector,) if isinstance(selector, str) else selector
    if not (isinstance(globs, tuple) and globs and all(isinstance(x, str) for x in globs)):
        return set(leaves)
    if globs[0].startswith("!"):
        return set(leaves)
    return select(tuple(x.removeprefix("!") for x in globs), leaves, "transposed")


def hides_layout(saved: Mapping[str, Any], shape: tuple[int, ...]) -> bool:
    """Returns whether a leaf has saved tensors that fit it in both layouts, as a square's do."""
    return (
        len(shape) > 1
        and shape[0] > 1
        and shape == (*shape[2:], shape[1], shape[0])
        and any(x is not None for key, x in saved.items() if key != "step")
    )


def as_array(tensor: object, what: str) -> np.ndarray:
    try:
        return np.asarray(tensor)
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            f"{what} cannot be read as an array: {error} Convert each tensor first, with "
            "x.detach().to_dense().float().cpu()."
        ) from None


def convert_tensor(
    saved: Mapping[str, Any], key: str, path: Path, shape: tuple[int, ...], is_transposed: bool
) -> np.ndarray:
    """Returns a saved tensor as the slot of a leaf of this shape, in the leaf's axis order."""
    if is_transposed and key in ("row_var", "col_var"):
        key = "row_var" if key == "col_var" else "col_var"
    array = as_array(saved[key], what := f"{key} of {quote(path)}")
    if array.dtype.kind == "c" and key != "momentum_buffer":
        raise ValueError(
            f"{what} is complex, which PyTorch treats as two real numbers. Keep the parameter as "
            "real pairs, and convert its tensors with torch.view_as_real."
        )
    if key == "mu_product":
        return array
    result = _transpose(array) if is_transposed else array
    if not _fits(result, shape, key):
        if _fits(array if is_transposed else _transpose(array), shape, key):
            advice = (
                "Leave it out of transposed." if is_transposed else "Select it with transposed=."
            )
        else:
            advice = "Check the order of names, and that transposed selects the right leaves."
        raise ValueError(
            f"{what} has shape {array.shape}, but the leaf has shape {shape}. {advice}"
        )
    return result


def _transpose(array: np.ndarray) -> np.ndarray:
    """Reorders ``[outputs, inputs, *window]`` to ``[*window, inputs, outputs]``."""
    return np.moveaxis(array, (0, 1), (-1, -2)) if array.ndim > 1 else array


def _fits(array: np.ndarray, shape: tuple[int, ...], key: str) -> bool:
    if key in ("row_var", "col_var"):
        return array.shape in ((*shape[:-1], 1), (*shape[:-2], 1, *shape[-1:]))
    return array.shape == shape
