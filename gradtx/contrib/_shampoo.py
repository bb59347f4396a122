"""Shampoo and SOAP, which precondition each side of a matrix."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar, ScalarOrSchedule, Selector
from gradtx.contrib import _kronecker
from gradtx.contrib._groups import matrices_and_others
from gradtx.contrib._kronecker import SIDES, adjoint, gram, product, refreshed, with_unit_scale
from gradtx.core.leaf.arithmetic import norm, normalized, square
from gradtx.core.leaf.squares import squarable
from gradtx.core.min_rank import min_rank
from gradtx.core.rule import LeafRule
from gradtx.core.spec.fields import (
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
    whole_number,
)
from gradtx.core.spec.slots import Arrays, Slot, Slots, WideSlot
from gradtx.core.spec.step import Step
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.paths import Path, quote
from gradtx.selectors import FrozenMap
from gradtx.transforms.adam import scale_by_adam, scaled
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class _TwoSided(LeafRule):
    """Keeps Adam's moments, the statistic of each side, and a matrix that is computed from it."""

    b1: Scalar = decay_rate()
    b2: Scalar = decay_rate()
    eps: Scalar = non_negative()
    precondition_frequency: int = whole_number(at_least=1)
    max_precond_dim: int = whole_number(at_least=0)

    derived: ClassVar[str]

    def slots(self) -> Slots:
        slots = {"mu": Slot(), "nu": Slot(real=True)}
        for side in SIDES:
            slot = functools.partial(_kronecker.side_slot, side, self.max_precond_dim)
            slots |= {side: slot(), f"{side}_{self.derived}": slot(identity=True)}
        return slots

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        for leaf in (x for x in flow if x.update.ndim < 2):
            raise ValueError(
                f"{user_facing_name}: matrices selects {quote(leaf.path)}, of shape {leaf.update.shape}. "
                "Select only leaves of rank 2 or more."
            )
        return {}

    def _statistics(self, grad: Array, slots: Arrays) -> Arrays:
        return {x: self.blend("b2", slots[x], gram(grad, x)) for x in SIDES if x in slots}

    def _adam(self, mu: Array, nu: Array, step: Step) -> Array:
        mean = mu / self.one_minus("b1", step.count)
        return scaled(mean, nu, self.one_minus("b2", step.count), self.eps)


class scale_by_shampoo(_TwoSided):
    matrix_eps: Scalar = hyperparameter(above=0)

    derived = "root"

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu, nu = self.blend("b1", slots["mu"], grad), self.blend("b2", slots["nu"], square(grad))
        statistics = self._statistics(grad, slots)
        # The first statistics are of low rank, and a root of those goes stale in a single step.
        period = self.precondition_frequency
        roots = refreshed(
            (step.count <= period) | (step.count % period == 0),
            lambda: {
                f"{k}_root": self._root(x, 2 * len(statistics)) for k, x in statistics.items()
            },
            {f"{side}_root": slots[f"{side}_root"] for side in statistics},
        )
        matrix = -2, -1
        direction = product(roots.get("left_root"), normalized(mu, matrix), roots.get("right_root"))
        adam = self._adam(mu, nu, step)
        update = normalized(direction, matrix) * norm(adam, matrix) if roots else adam
        return update, {"mu": mu, "nu": nu, **statistics, **roots}

    def _root(self, statistic: Array, order: int) -> Array:
        """``statistic ** (-1 / order)``, up to a factor."""
        values, vectors = jnp.linalg.eigh(with_unit_scale(statistic))
        shares = jnp.maximum(values, 0) / jnp.maximum(values[..., -1:], 1)
        powers = (shares + self.matrix_eps) ** (-1 / order)
        return product(vectors * powers[..., None, :], adjoint(vectors))


class scale_by_soap(_TwoSided):
    derived = "basis"

    def slots(self) -> Slots:
        # The rotation would carry its rounding from the steep directions into the flat ones.
        return {**super().slots(), "mu": WideSlot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        bases = {side: slots[f"{side}_basis"] for side in SIDES if side in slots}
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], _rotated_square(grad, bases))
        inside = self._adam(_rotated(mu, bases), nu, step)
        update = product(bases.get("left"), inside, adjoint(bases.get("right")))
        statistics = self._statistics(grad, slots)
        for side, statistic in statistics.items():
            # A null space's basis is arbitrary, and would mix in rows that never had a gradient.
            is_used = jnp.diagonal(statistic, 0, -2, -1) != 0
            update = jnp.where(jnp.expand_dims(is_used, -3 - SIDES[side]), update, 0)
        if statistics:
            due = step.count % self.precondition_frequency == 0
            bases, nu = refreshed(due, lambda: _iterated(statistics, bases, nu), (bases, nu))
            side = next(iter(statistics))
            is_first = _is_zero(slots[side]) & ~_is_zero(statistics[side])
            old = bases, nu
            bases, nu = refreshed(
                jnp.any(is_first), lambda: self._started(is_first, statistics, grad, *old), old
            )
        new = {f"{side}_basis": basis for side, basis in bases.items()}
        return update, {"mu": mu, "nu": nu, **statistics, **new}

    def _started(
        self, is_first: Array, statistics: Arrays, grad: Array, bases: Arrays, nu: Array
    ) -> tuple[Arrays, Array]:
        """For a matrix that has had its first gradient: its eigenvectors, and ``nu`` in them."""
        exact = {
            k: jnp.linalg.eigh(with_unit_scale(x))[1][..., ::-1] for k, x in statistics.items()
        }
        first = self.one_minus("b2") * _rotated_square(grad, exact)
        bases = {side: jnp.where(is_first, exact[side], basis) for side, basis in bases.items()}
        return bases, jnp.where(is_first, first, nu)


def _is_zero(stack: Array) -> Array:
    return jnp.all(stack == 0, (-2, -1), keepdims=True)


def _rotated(matrix: Array, bases: Arrays) -> Array:
    return product(adjoint(bases.get("left")), matrix, bases.get("right"))


def _rotated_square(grad: Array, bases: Arrays) -> Array:
    return square(squarable(_rotated(grad, bases)))


def _iterated(statistics: Arrays, bases: Arrays, nu: Array) -> tuple[Arrays, Array]:
    """One step of orthogonal iteration. That needs the largest first, and ``nu`` is sorted too."""
    new = {}
    for side, basis in bases.items():
        image = product(with_unit_scale(statistics[side]), basis)
        order = jnp.argsort(-jnp.sum(basis.conj() * image, -2, keepdims=True).real)
        new[side] = jnp.linalg.qr(jnp.take_along_axis(image, order, -1))[0]
        nu = jnp.take_along_axis(nu, order.mT if side == "left" else order, SIDES[side])
    return new, nu


def _with_adam(optimizer: Any, rule: type[_TwoSided]) -> Sequence[Stage]:
    name, whole = type(optimizer).__name__, {"catch_up": False}
    decay, descend = add_decayed_weights, scale_by_learning_rate
    matrices = stage(optimizer, rule), *(stage(optimizer, x, whole) for x in (decay, descend))
    others = tuple(stage(optimizer, kind) for kind in (scale_by_adam, decay, descend))
    selected = min_rank(2) if optimizer.matrices is None else optimizer.matrices
    return [matrices_and_others(name, matrices, others, FrozenMap({name: selected, "adam": "*"}))]


class shampoo(Optimizer):
    """Shampoo (Gupta et al., 2018) for matrices, and ``adamw`` for the other leaves.

    ``L`` and ``R`` are running means of ``G G^T`` and ``G^T G``. The direction is
    ``L**(-1/4) mu R**(-1/4)``, and is given the length of Adam's step for that matrix (grafting;
    Anil et al., 2020), so Adam's learning rate is a good start. A leaf's last two axes are the
    matrix, and any before them are a stack of layers. Only Adam's leaves may have ``SparseRows``.

    Args:
        learning_rate: A number or a schedule.
        b1: The decay of ``mu``, the running mean of the gradient.
        b2: The decay of ``L``, ``R`` and Adam's second moment.
        eps: As in Adam.
        weight_decay: As in ``adamw``, for the leaves that ``mask`` selects.
        precondition_frequency: The roots are computed in each of this many first steps, and then
            once in this many.
        max_precond_dim: A longer side is not preconditioned, and the other gets the power -1/2. If
            both are longer, the step is Adam's. A side of ``n`` keeps ``2 * n**2`` numbers.
        matrix_eps: Added to the eigenvalues, as a share of the largest.
        matrices: A selector of the leaves to precondition. By default those of rank 2 or more.
        catch_up: Whether the rows of the other leaves make up for the steps that they missed.

    >>> tx, weights = shampoo(0.1), jnp.zeros((2, 2))
    >>> grad = jnp.array([[3.0, 4.0], [-0.4, 0.3]])
    >>> print(tx.update(grad, tx.init(weights), weights)[0].round(2))
    [[-0.08 -0.11]
     [ 0.11 -0.08]]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.95)
    eps: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)
    _: KW_ONLY
    precondition_frequency: int = whole_number(at_least=1, default=10)
    max_precond_dim: int = whole_number(at_least=0, default=4096)
    matrix_eps: Scalar = hyperparameter(1e-6, above=0)
    matrices: Selector = selector(default=None)
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        return _with_adam(self, scale_by_shampoo)


class soap(Optimizer):
    """SOAP (Vyas et al., 2024) for matrices, and ``adamw`` for the other leaves.

    It runs Adam on each matrix in the eigenbases of ``L`` and ``R``, the running means of ``G G^T``
    and ``G^T G``. The first step is plain Adam's, and finds the bases. A leaf's last two axes are
    the matrix, and any before them are a stack of layers. Only Adam's leaves may have
    ``SparseRows``. Until a matrix's gradients span both its sides, some of the basis is arbitrary,
    so two runs that differ only in rounding soon take different steps.

    Args:
        learning_rate: A number or a schedule. Adam's is a good start.
        b1: The decay of the running mean of the gradient.
        b2: The decay of ``L``, ``R`` and the second moment.
        eps: As in Adam.
        weight_decay: As in ``adamw``, for the leaves that ``mask`` selects.
        precondition_frequency: Once in this many steps, a power iteration and a QR decomposition
            refresh the bases.
        max_precond_dim: A longer side is not rotated. If both are longer, the step is Adam's. A
            side of ``n`` keeps ``2 * n**2`` numbers.
        matrices: A selector of the leaves to precondition. By default those of rank 2 or more.
        catch_up: Whether the rows of the other leaves make up for the steps that they missed.

    >>> import gradtx
    >>> tx, weights = soap(gradtx.linear_schedule(0.1, 0.0, 200)), jnp.zeros((2, 2))
    >>> inputs = jnp.array([[1.0, 1.0], [1.0, 1.1]])  # Nearly collinear.
    >>> step = gradtx.train_step(lambda w: jnp.sum((inputs @ w - inputs) ** 2), tx)
    >>> state = tx.init(weights)
    >>> for _ in range(200):
    ...     weights, state, loss = step(weights, state)
    >>> print(abs(weights).round(1))
    [[1. 0.]
     [0. 1.]]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.95)
    b2: Scalar = decay_rate(default=0.95)
    eps: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)
    _: KW_ONLY
    precondition_frequency: int = whole_number(at_least=1, default=10)
    max_precond_dim: int = whole_number(at_least=0, default=4096)
    matrices: Selector = selector(default=None)
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        return _with_adam(self, scale_by_soap)
