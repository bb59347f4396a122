"""Handles the names that optax has and gradtx does not define.

Names that are not optimizers, such as losses, are forwarded from optax. Optimizers that gradtx
lacks raise an error that points to ``gradtx.optax``.
"""

import difflib
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_FORWARDED = re.compile(
    r"""
    [A-Z]\w*State | ApplyEvery | StatefulSchedule | WrappedSchedule | GaLoreDimensionNumbers
    | losses | \w+_loss(_with_forward_probs)? | \w+_cross_entropy(_with_integer_labels)?
    | (convex_|generalized_)?kl_divergence | cosine_distance | cosine_similarity | log_cosh | ntxent
    | squared_error | smooth_labels
    | projections | assignment | perturbations | second_order | microbatching | microbatch
    | experimental | nnls | power_iteration | matrix_inverse_pth_root | multi_normal
    | scale_gradient | safe_norm | safe_root_mean_squares | unitwise_clip | unitwise_norm
    | per_example_layer_norm_clip | hutchinson_estimator_diag_hessian
    """,
    re.VERBOSE,
)
_ABSENT = """
    apply_every flatten measure_with_ema monitor optimistic_adam optimistic_adam_v2 snapshot
    optimistic_gradient_descent scale_by_distance_over_gradients scale_by_optimistic_gradient
    acprop adopt cocob dadapt_adamw dog dowg galore madgrad mechanize momo momo_adam sophia
    scale_by_acprop scale_by_adopt scale_by_cocob scale_by_galore scale_by_madgrad
    scale_by_simplified_ademamix simplified_ademamix split_real_and_imaginary
"""


def other_names(
    module: str, present: Sequence[str], elsewhere: Mapping[str, Sequence[str]] = {}
) -> Callable[[str], Any]:
    """Builds the ``__getattr__`` of one of gradtx's modules.

    Args:
        module: The module's name, such as ``"gradtx.contrib"``.
        present: The names that the module defines, to suggest after a typo.
        elsewhere: Maps another gradtx module to the names to take from it, because optax also has
            them in this module.
    """
    optax_module = module.replace("gradtx", "optax", 1)

    def find(name: str) -> Any:
        for home in (x for x, names in elsewhere.items() if name in names):
            return getattr(importlib.import_module(home), name)
        if name in _ABSENT.split():
            raise AttributeError(
                f"{module} does not have optax's {name!r}. Write `from gradtx import optax`, which "
                "has every name. That one also works inside gradtx.chain, on dense gradients."
            )
        if (
            _FORWARDED.fullmatch(name)
            and (found := _from_optax(module, optax_module, name)) is not None
        ):
            return found
        near = difflib.get_close_matches(name, present, n=1, cutoff=0.7)
        guess = f" Did you mean {near[0]!r}?" if near else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}.{guess}")

    return find


def _from_optax(module: str, optax_module: str, name: str) -> Any:
    try:
        optax = importlib.import_module("optax")
    except ModuleNotFoundError:
        raise AttributeError(
            f"{module}.{name} is forwarded from optax, which is not installed. "
            "Run: pip install 'gradtx[optax]'"
        ) from None
    return getattr(functools.reduce(getattr, optax_module.split(".")[1:], optax), name, None)
