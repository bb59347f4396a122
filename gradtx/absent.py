"""What to say when a program asks for a name that optax has and gradtx does not."""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

_IN_A_CHAIN = "optax's own works inside gradtx.chain, on dense gradients."
_ADVICE = {
    r".*(_loss|entropy|divergence).*|losses|cosine_(distance|similarity)|log_cosh|ntxent"
    r"|squared_error|smooth_labels": "Losses are out of its scope: import them from optax.",
    r"projections|assignment|perturbations|second_order|nnls|microbatch.*|power_iteration"
    r"|multi_normal|matrix_inverse_pth_root": "That is out of its scope: import it from optax.",
    r"tree|tree_utils|tree_map_params": "Its state is plain dicts, so jax.tree works on it. See "
    "also gradtx.hyperparams, gradtx.set_hyperparams and gradtx.global_norm.",
    r"[A-Z].*State|MaskedNode": "Its state is nested dicts, as in state['scale_by_adam']['mu'].",
    r"safe_.*|bias_correction|update_.*moment.*|init_empty_state|Transform.*Fn": "To write a "
    "stage, subclass gradtx.Rule.",
    r"experimental": "Its stages are all at the top level.",
}
_ABSENT = """
    apply_every conditionally_mask conditionally_transform flatten fromage keep_params_nonnegative
    inject_stateful_hyperparams lbfgs lookahead LookaheadParams measure_with_ema monitor noisy_sgd
    normalize_by_update_norm optimistic_adam optimistic_adam_v2 optimistic_gradient_descent
    per_example_global_norm_clip per_example_layer_norm_clip polyak_sgd scale_gradient signum sm3
    snapshot stateless_with_tree_map value_and_grad_from_state with_extra_args_support
    scale_by_backtracking_linesearch scale_by_distance_over_gradients scale_by_lbfgs scale_by_polyak
    scale_by_optimistic_gradient scale_by_param_block_norm scale_by_sm3 scale_by_zoom_linesearch
    ApplyEvery ArrayTree MaskOrFn ShouldSkipUpdateFunction WrappedSchedule ZoomLinesearchInfo
    acprop ademamix adopt cocob dadapt_adamw differentially_private_aggregate dog dowg dpsgd galore
    hutchinson_estimator_diag_hessian madgrad mechanize momo momo_adam normalize sam schedule_free
    scale_by_acprop scale_by_ademamix scale_by_adopt scale_by_cocob scale_by_galore scale_by_madgrad
    scale_by_simplified_ademamix schedule_free_sgd simplified_ademamix sophia GaLoreDimensionNumbers
    split_real_and_imaginary
"""


def explain_absence(module: str, present: Sequence[str]) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``."""

    def missing(name: str) -> NoReturn:
        advice = next((text for names, text in _ADVICE.items() if re.fullmatch(names, name)), None)
        near = difflib.get_close_matches(name, present, n=1, cutoff=0.9 if advice else 0.7)
        if name in _ABSENT.split() or (advice and not (near and name.islower())):
            raise AttributeError(
                f"{module} does not have optax's {name!r}. {advice or _IN_A_CHAIN}"
            )
        guess = f" Did you mean {near[0]!r}?" if near else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}.{guess}")

    return missing
