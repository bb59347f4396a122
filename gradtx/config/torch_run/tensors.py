"""Matching PyTorch's parameters to pytree leaves, and its state tensors to slots.

A slot is a per-parameter array in the optimizer's state, such as Adam's first moment.
"""

import difflib
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from gradtx import dtypes
from gradtx.paths import Leaves, Path, join, quote, quote_all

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


def warn_of_square_matrices(
    paths: Iterable[Path], leaves: Leaves, transposed_paths: Collection[Path]
) -> None:
    """Warns of square kernels that are not transposed, since no shape check can catch those."""
    kernel_names = {("kernel",), *(path[-1:] for path in transposed_paths)}
    for path in paths:
        shape = dtypes.shape_of(leaves[path])
        if (
            len(shape) == 2
            and shape[0] == shape[1] > 1
            and path[-1:] in kernel_names
            and path not in transposed_paths
        ):
            warnings.warn(
                f"from_torch: {quote(path)} is square, and transposed does not select it. Select "
                "it if PyTorch stores it transposed, as it does a Linear layer's weight.",
                stacklevel=3,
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
        if len(shape) > 2:
            raise ValueError(
                f"Adafactor factors the last two axes, which transposing {quote(path)} would "
                "change. Keep that leaf in PyTorch's layout."
            )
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
