"""optax's own tests that gradtx fails, by the difference in the manual that causes it.

Each pattern matches ``file::test``.
"""

DIFFERENCES = {
    "16-bit parameters have float32 moments and hyperparameters, so no eps underflows": r"""
        alias_test::test_explicit_dtype(9|10|11)
        _schedule_free_test::test_explicit_dtype3
        (transform|factorized)_test::test_eps\w*_underflow_raises\w*
        _common_test::test_eps_underflow_raises_ademamix\w*
        _inject_test::test_hyperparam_default_dtype_\w+
    """,
    "masked around an optimizer, with no stage for the other leaves, is an error": r"""
        _inject_test::test_static_args_(list|string)
        _masking_test::test_(masked|nested_mask|prefix_mask)_(stateful_)?sgd(_w_mask_fn)?
        _masking_test::test_mask_compatible_callable_pytree
    """,
    "Mistakes are errors, as early as possible": r"""
        (combine|_combining)_test::test_labels_mismatch2
        transform_test::test_(lion_invalid_mode_raises|scale_by_polyak_l1_norm)
        update_test::test_none_argument_apply_updates
    """,
    "Errors and printed lines are gradtx's own": r"""
        linesearch_test::test_(zoom_)?linesearch_raises_on_unused_extra_args
        linesearch_test::test_failure_(descent_direction|flat_fun|too_small_max_stepsize)
        _schedule_test::test_nonpositive_transition_steps
    """,
    "Norms are scaled against overflow: 50 clips in a row are 1.01e-6 apart, and it wants 1e-6": """
        _clipping_test::test_(adaptive_grad_clip|clip_by_block_rms)
    """,
    "It fails with optax too, on the newest scikit-learn": r"""
        lbfgs_test::test_binary_logreg\d
    """,
}
