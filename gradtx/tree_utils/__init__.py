"""The functions of ``gradtx.tree``, under their names in ``optax.tree_utils``."""

import functools

from gradtx.tree_utils.arithmetic import (
    tree_add,
    tree_add_scale,
    tree_allclose,
    tree_clip,
    tree_conj,
    tree_div,
    tree_max,
    tree_min,
    tree_mul,
    tree_norm,
    tree_real,
    tree_scale,
    tree_size,
    tree_sub,
    tree_sum,
    tree_vdot,
    tree_where,
)
from gradtx.tree_utils.creation import (
    tree_batch_shape,
    tree_cast,
    tree_cast_like,
    tree_dtype,
    tree_full_like,
    tree_ones_like,
    tree_random_like,
    tree_split_key_like,
    tree_unwrap_random_key_data,
    tree_zeros_like,
)
from gradtx.tree_utils.map_params import tree_map_params
from gradtx.tree_utils.moments import bias_correction as tree_bias_correction
from gradtx.tree_utils.moments import update_infinity_moment as tree_update_infinity_moment
from gradtx.tree_utils.moments import update_moment as tree_update_moment
from gradtx.tree_utils.moments import (
    update_moment_per_elem_norm as tree_update_moment_per_elem_norm,
)
from gradtx.tree_utils.search import NamedTupleKey, tree_get, tree_get_all_with_path, tree_set

# optax has deprecated these names, but programs still use them.
tree_scalar_mul, tree_add_scalar_mul, tree_l2_norm = tree_scale, tree_add_scale, tree_norm
tree_l1_norm = functools.partial(tree_norm, ord=1)
tree_linf_norm = functools.partial(tree_norm, ord="inf")

__all__ = [
    "NamedTupleKey",
    "tree_add",
    "tree_add_scale",
    "tree_allclose",
    "tree_batch_shape",
    "tree_bias_correction",
    "tree_cast",
    "tree_cast_like",
    "tree_clip",
    "tree_conj",
    "tree_div",
    "tree_dtype",
    "tree_full_like",
    "tree_get",
    "tree_get_all_with_path",
    "tree_map_params",
    "tree_max",
    "tree_min",
    "tree_mul",
    "tree_norm",
    "tree_ones_like",
    "tree_random_like",
    "tree_real",
    "tree_scale",
    "tree_set",
    "tree_size",
    "tree_split_key_like",
    "tree_sub",
    "tree_sum",
    "tree_unwrap_random_key_data",
    "tree_update_infinity_moment",
    "tree_update_moment",
    "tree_update_moment_per_elem_norm",
    "tree_vdot",
    "tree_where",
    "tree_zeros_like",
]
