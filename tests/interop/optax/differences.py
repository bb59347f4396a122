"""optax's own tests that gradtx fails, by the difference in the manual that causes it.

Each pattern matches ``file::test``.
"""

DIFFERENCES = {
    "A state is a dict by name, and every stage counts its steps": r"""
        base_test::test_(set_to_zero_is_stateless|init_returns_emptystate)
        (combine|_combining)_test::test_chain
        lookahead_test::test_lookahead_state_reset\d
        transform_test::test_(lion_modes_variants|scale_by_yogi_zero_grads_give_zero_updates)\w*
        _muon_test::test_dim_nums_combinations_\w+
        _reduce_on_plateau_test::test_learning_rate_(is_not|not|reduced_after)\w+
        _schedule_free_test::test_explicit_dtype\d+
        _accumulation_test::test_ema_debias
        _conditionality_test::test_statefull_inner
        _constraining_test::test_zero_nans
        _freezing_test::test_freeze_updates_\w+
        _masking_test::test_(masked_state_structure|tree_map_params)
        _state_utils_test::test_(adam|dict_based_optimizers|inject_hparams|map_\w+_to_none)
        _state_utils_test::test_tree_(get|get_all_with_path|set)
    """,
    "Slots, updates and injected hyperparameters are float32 for 16-bit parameters": r"""
        (alias|factorized|_common)_test::test_preserve_dtype\d+
        (alias|lbfgs|_common)_test::test_state_shape_dtype_shard_stability\d+
        alias_test::test_explicit_dtype\d+
        transform_test::test_float16_normal_eps_zero_gradient_\w+
        (transform|factorized|_common)_test::test_eps\w*_underflow_raises\w*
        _inject_test::test_hyperparam_default_dtype_\w+
    """,
    "Mistakes are errors, as early as possible": r"""
        (combine|_combining)_test::test_labels_mismatch\d
        transform_test::test_(lion_invalid_mode_raises|scale_by_polyak_l1_norm)
        update_test::test_none_argument_apply_updates
        _adding_test::test_none_argument
    """,
    "masked around an optimizer, with no stage for the other leaves, is an error": r"""
        _inject_test::test_static_args_(list|string)
        _masking_test::test_(masked|nested_mask|prefix_mask)_(stateful_)?sgd(_w_mask_fn)?
        _masking_test::test_mask_compatible_callable_pytree
    """,
    "Errors, warnings and printed lines are gradtx's own": r"""
        linesearch_test::test_(zoom_)?linesearch_raises_on_unused_extra_args
        linesearch_test::test_failure_(descent_direction|flat_fun|too_small_max_stepsize)
        linesearch_test::test_value_and_grad_from_state
        _privacy_test::test_dpsgd_accepts_seed_\w+
        _schedule_test::test_nonpositive_transition_steps
    """,
    "Norms are scaled against overflow: 50 clips in a row are 1.01e-6 apart, and it wants 1e-6": """
        _clipping_test::test_(adaptive_grad_clip|clip_by_block_rms)
    """,
    "A schedule with a state needs optax's inject_hyperparams": """
        _inject_test::test_inject_stateful_hyperparams
    """,
    "It fails with optax too, on the newest scikit-learn": r"""
        lbfgs_test::test_binary_logreg\d
    """,
}
