"""optax's ``tree`` functions, extended to ``SparseRows`` gradients and to gradtx's state.

``gradtx.tree.add`` is the same function as ``gradtx.tree_utils.tree_add``, and so on.
"""

from gradtx import tree_utils as _utils

add = _utils.tree_add
add_scale = _utils.tree_add_scale
allclose = _utils.tree_allclose
batch_shape = _utils.tree_batch_shape
bias_correction = _utils.tree_bias_correction
cast = _utils.tree_cast
cast_like = _utils.tree_cast_like
clip = _utils.tree_clip
conj = _utils.tree_conj
div = _utils.tree_div
dtype = _utils.tree_dtype
full_like = _utils.tree_full_like
get = _utils.tree_get
get_all_with_path = _utils.tree_get_all_with_path
map_params = _utils.tree_map_params
max = _utils.tree_max
min = _utils.tree_min
mul = _utils.tree_mul
norm = _utils.tree_norm
ones_like = _utils.tree_ones_like
random_like = _utils.tree_random_like
real = _utils.tree_real
scale = _utils.tree_scale
set = _utils.tree_set
size = _utils.tree_size
split_key_like = _utils.tree_split_key_like
sub = _utils.tree_sub
sum = _utils.tree_sum
unwrap_random_key_data = _utils.tree_unwrap_random_key_data
update_infinity_moment = _utils.tree_update_infinity_moment
update_moment = _utils.tree_update_moment
update_moment_per_elem_norm = _utils.tree_update_moment_per_elem_norm
vdot = _utils.tree_vdot
where = _utils.tree_where
zeros_like = _utils.tree_zeros_like

__all__ = [
    "add",
    "add_scale",
    "allclose",
    "batch_shape",
    "bias_correction",
    "cast",
    "cast_like",
    "clip",
    "conj",
    "div",
    "dtype",
    "full_like",
    "get",
    "get_all_with_path",
    "map_params",
    "max",
    "min",
    "mul",
    "norm",
    "ones_like",
    "random_like",
    "real",
    "scale",
    "set",
    "size",
    "split_key_like",
    "sub",
    "sum",
    "unwrap_random_key_data",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "vdot",
    "where",
    "zeros_like",
]
