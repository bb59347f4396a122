"""Stages that bound the update, or the rows that it leads to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.core.catch_up.plan import Idle
from gradtx.core.engine import Step
from gradtx.core.fields import Scalar, limit, selector
from gradtx.core.flow import Flow
from gradtx.core.rule import Rule
from gradtx.core.slots import Arrays
from gradtx.core.tunable import Tunable
from gradtx.selectors import Selector
from gradtx.transforms.arithmetic import divide, root, square


class clip(Rule):
    """Clips each element to ``[-max_delta, max_delta]``; each part of it, if it is complex."""

    max_delta: Scalar = limit()

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        real, imag = (jnp.clip(x, -self.max_delta, self.max_delta) for x in (grad.real, grad.imag))
        return lax.complex(real, imag) if jnp.iscomplexobj(grad) else real, {}


class clip_by_global_norm(Tunable):
    """Scales all updates by one factor, so that their joint L2 norm is at most ``max_norm``.

    From Pascanu et al., 2013. Duplicate rows are summed first, so the norm is the dense one.
    """

    max_norm: Scalar = limit()

    when_idle = Idle.RESTS

    def transform(self, flow: Flow, state: Any) -> dict[str, Any]:
        dtype = dtypes.real(dtypes.wide(*(leaf.dtype for leaf in flow)))
        max_norm = self.in_force(state, dtype).max_norm
        unit, norm = _scaled_norm([leaf.values for leaf in flow], jnp.zeros((), dtype))
        fits = norm <= max_norm * unit
        first = jnp.where(fits, 1, unit)
        second = jnp.where(fits, 1, max_norm) / jnp.where(fits, 1, norm)
        for leaf in flow:
            leaf.values = (leaf.values.astype(leaf.dtype) * first * second).astype(leaf.dtype)
        return {}


class cap_row_norms(Rule):
    """Shortens each touched row of the weights to an L2 norm of ``max_norm``, after its update.

    It goes after the learning rate. Each element of a vector is a row.

    Args:
        max_norm: The longest that a row may be.
        mask: A selector of the leaves to cap. By default all.
    """

    max_norm: Scalar = limit()
    mask: Selector = selector(default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        rows = step.param + grad
        norms = root(jnp.sum(square(rows), axis=tuple(range(1, rows.ndim)), keepdims=True))
        capped = rows * divide(jnp.minimum(self.max_norm, norms), norms)
        return jnp.where(norms > self.max_norm, capped - step.param, grad), {}


@jax.jit
def _scaled_norm(arrays: list[Array], zero: Array) -> tuple[Array, Array]:
    """A power of two, and the norm of the arrays times it, in the dtype of ``zero``.

    The power is 1 unless the squares overflow or vanish, so the usual step takes a single pass.
    """

    def squares(unit: Any) -> Array:
        wide = (x.astype(dtypes.wide(x.dtype, zero.dtype)) for x in arrays)
        return sum((jnp.sum(square(x * unit)) for x in wide), zero)

    far = 2.0 ** (jnp.finfo(zero.dtype).maxexp * 5 // 8)
    total = squares(1)
    unit = jnp.where(jnp.isinf(total), 1 / far, jnp.where(total < 1 / far, far, 1 + zero))
    return unit, root(lax.cond(unit == 1, lambda: total, lambda: squares(unit)))
