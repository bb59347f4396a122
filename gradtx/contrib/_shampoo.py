"""Shampoo and SOAP, which precondition each side of a matrix."""

import functools
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import Scalar, ScalarOrSchedule, Selector
from gradtx.base.paths import Path, quote
from gradtx.base.selectors import FrozenMap
from gradtx.contrib import _kronecker
from gradtx.contrib._kronecker import SIDES, adjoint, gram, product, refreshed, with_unit_scale
from gradtx.contrib._matrix_partition import matrices_and_others
from gradtx.core.min_rank import min_rank
from gradtx.core.rule import LeafRule
from gradtx.engine.flow import Flow
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.rule.arithmetic import clip_for_squaring, norm, normalized, square
from gradtx.rule.fields import (
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
    whole_number,
)
from gradtx.rule.shards import check_whole
from gradtx.rule.slots import Arrays, Slot, Slots, WideSlot
from gradtx.rule.step import Step
from gradtx.transforms.adam import divide_by_rms, scale_by_adam
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class _TwoSided(LeafRule):
    """Keeps Adam's moments and, for each side of a matrix, a statistic and its root or basis."""

    b1: Scalar = decay_rate()
    b2: Scalar = decay_rate()
    eps: Scalar = non_negative()
    precondition_frequency: int = whole_number(at_least=1)
    max_precond_dim: int = whole_number(at_least=0)

    derived: ClassVar[str]
    """The name of the matrix that is computed from each statistic: "root" or "basis"."""

    def slots(self) -> Slots:
        slots = {"mu": Slot(), "nu": Slot(real=True)}
        for side in SIDES:
            slot = functools.partial(_kronecker.side_slot, side, self.max_precond_dim)
            slots |= {side: slot(), f"{side}_{self.derived}": slot(identity=True)}
        return slots

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        for leaf in (x for x in flow if x.update.ndim < 2):
            raise ValueError(
                f"{user_facing_name}: matrices selects {quote(leaf.path)}, of shape "
                f"{leaf.update.shape}. Select only leaves of rank 2 or more."
            )
        return {}

    def _statistics(self, grad: Array, slots: Arrays) -> Arrays:
        return {x: self.blend("b2", slots[x], gram(grad, x)) for x in SIDES if x in slots}

    def _adam(self, mu: Array, nu: Array, step: Step) -> Array:
        mean = mu / self.one_minus("b1", step.count)
        return divide_by_rms(mean, nu, self.one_minus("b2", step.count), self.eps)


class scale_by_shampoo(_TwoSided):
    matrix_eps: Scalar = hyperparameter(above=0)

    derived = "root"

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        check_whole(self.stage_name, step)
        mu, nu = self.blend("b1", slots["mu"], grad), self.blend("b2", slots["nu"], square(grad))
        statistics = self._statistics(grad, slots)
        # Early statistics have low rank, and their inverse roots go stale in a single step.
        period = self.precondition_frequency
        roots = refreshed(
            (step.count <= period) | (step.count % period == 0),
            lambda: {
                f"{k}_root": self._inverse_root(x, 2 * len(statistics))
                for k, x in statistics.items()
            },
            {f"{side}_root": slots[f"{side}_root"] for side in statistics},
        )
        matrix = -2, -1
        direction = product(roots.get("left_root"), normalized(mu, matrix), roots.get("right_root"))
        adam = self._adam(mu, nu, step)
        update = normalized(direction, matrix) * norm(adam, matrix) if roots else adam
        return update, {"mu": mu, "nu": nu, **statistics, **roots}

    def _inverse_root(self, statistic: Array, order: int) -> Array:
        """Computes the matrix power ``statistic ** (-1 / order)``, up to a constant factor."""
        values, vectors = jnp.linalg.eigh(with_unit_scale(statistic))
        relative = jnp.maximum(values, 0) / jnp.maximum(values[..., -1:], 1)
        powers = (relative + self.matrix_eps) ** (-1 / order)
        return product(vectors * powers[..., None, :], adjoint(vectors))


class scale_by_soap(_TwoSided):
    derived = "basis"

    def slots(self) -> Slots:
        # mu is never stored narrow: the rotation would carry its rounding error from the steep
        # directions into the flat ones.
        return {**super().slots(), "mu": WideSlot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        check_whole(self.stage_name, step)
        bases = {side: slots[f"{side}_basis"] for side in SIDES if side in slots}
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], _rotated_square(grad, bases))
        rotated_update = self._adam(_rotated(mu, bases), nu, step)
        update = product(bases.get("left"), rotated_update, adjoint(bases.get("right")))
        statistics = self._statistics(grad, slots)
        for side, statistic in statistics.items():
            # A null space's basis is arbitrary, and would mix in rows that never had a gradient.
            is_used = jnp.diagonal(statistic, 0, -2, -1) != 0
            update = jnp.where(jnp.expand_dims(is_used, -3 - SIDES[side]), update, 0)
        if statistics:
            due = step.count % self.precondition_frequency == 0
            bases, nu = refreshed(due, lambda: _power_iteration(statistics, bases, nu), (bases, nu))
            side = next(iter(statistics))
            is_first = _is_zero(slots[side]) & ~_is_zero(statistics[side])
            old = bases, nu
            bases, nu = refreshed(
                jnp.any(is_first), lambda: self._first_bases(is_first, statistics, grad, *old), old
            )
        new = {f"{side}_basis": basis for side, basis in bases.items()}
        return update, {"mu": mu, "nu": nu, **statistics, **new}

    def _first_bases(
        self, is_first: Array, statistics: Arrays, grad: Array, bases: Arrays, nu: Array
    ) -> tuple[Arrays, Array]:
        """Computes exact eigenbases, and ``nu`` in them, where a matrix got its first gradient."""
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
    return square(clip_for_squaring(_rotated(grad, bases)))


def _power_iteration(statistics: Arrays, bases: Arrays, nu: Array) -> tuple[Arrays, Array]:
    """Refines the bases by one step of orthogonal iteration.

    The iteration needs the eigenvectors sorted by falling eigenvalue, so ``nu`` is reordered to
    match.
    """
    new = {}
    for side, basis in bases.items():
        image = product(with_unit_scale(statistics[side]), basis)
        order = jnp.argsort(-jnp.sum(basis.conj() * image, -2, keepdims=True).real)
        new[side] = jnp.linalg.qr(jnp.take_along_axis(image, order, -1))[0]
        nu = jnp.take_along_axis(nu, order.mT if side == "left" else order, SIDES[side])
    return new, nu


def _with_adam(optimizer: "shampoo | soap", rule: type[_TwoSided]) -> Sequence[Stage]:
    name, no_catch_up = type(optimizer).__name__, {"catch_up": False}
    decay, descend = add_decayed_weights, scale_by_learning_rate
    matrices = stage(optimizer, rule), *(stage(optimizer, x, no_catch_up) for x in (decay, descend))
    others = tuple(stage(optimizer, kind) for kind in (scale_by_adam, decay, descend))
    selected = min_rank(2) if optimizer.matrices is None else optimizer.matrices
    return [matrices_and_others(name, matrices, others, FrozenMap({name: selected, "adam": "*"}))]


class shampoo(Optimizer):
    """Shampoo: preconditions both sides of each weight matrix, and uses AdamW for the rest.

    Use it when steps are costly or data is scarce, and memory is not. For a matrix with the
    gradient ``G``:

        mu = b1 * mu + (1 - b1) * G
        L = b2 * L + (1 - b2) * G @ G.T
        R = b2 * R + (1 - b2) * G.T @ G
        shampoo = L**(-1/4) @ mu @ R**(-1/4)
        direction = shampoo * norm(adam_direction) / norm(shampoo)
        param -= learning_rate * (direction + weight_decay * param)

    The original paper sums ``L`` and ``R`` and has no momentum. This version keeps running means,
    and gives each matrix's step the length of Adam's step (grafting), so Adam's learning rate is a
    good start. A parameter's last two axes are the matrix, and any axes before them are a stack of
    layers. ``update`` needs ``params``.

    Sparse gradients: the step is dense for the matrices, so leave embedding tables out of
    ``matrices``. For the other parameters it is as sparse as Adam's. A stage beside it in a chain
    cannot catch up.

    Papers: Gupta et al., 2018, https://arxiv.org/abs/1802.09568, and for grafting Anil et al.,
    2020, https://arxiv.org/abs/2002.09018

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of ``L``, ``R`` and Adam's second moment, in [0, 1).
        eps: Added to Adam's denominator, outside the square root, to avoid dividing by zero.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        precondition_frequency: The number of steps between two computations of the inverse roots.
            They are also computed in each of the first ``precondition_frequency`` steps.
        max_precond_dim: The longest side to precondition. If one side of a matrix is longer, the
            other gets the power -1/2. If both are longer, the step is Adam's. A side of length
            ``n`` adds ``2 * n**2`` numbers to the state.
        matrix_eps: Added to the eigenvalues of ``L`` and ``R``, as a fraction of the largest.
        matrices: The parameters to precondition: a glob such as ``"*/kernel"``, a list of globs, a
            pytree of booleans, or a function that returns one. By default, those of rank 2 or more.
            AdamW trains the others.
        catch_up: Whether skipped rows of Adam's parameters make up their steps later, which keeps
            their step sparse. See ``flush``.

    Examples:
        Solve a least-squares problem whose inputs are nearly collinear. The answer is the identity.

        >>> import jax.numpy as jnp, gradtx
        >>> inputs = jnp.array([[1.0, 1.0], [1.0, 1.1]])
        >>> def loss(w):
        ...     return jnp.sum((inputs @ w - inputs) ** 2)
        >>> tx, w = gradtx.contrib.shampoo(gradtx.linear_schedule(0.1, 0.0, 200)), jnp.zeros((2, 2))
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(abs(w).round(1))
        [[1. 0.]
         [0. 1.]]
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
    """SOAP: runs Adam in the eigenbasis of Shampoo's preconditioner, and uses AdamW for the rest.

    Use it when steps are costly or data is scarce, and memory is not. For a matrix with the
    gradient ``G``, where ``QL`` and ``QR`` hold the eigenvectors of ``L`` and ``R``, at step ``t``,
    counted from 1:

        mu = b1 * mu + (1 - b1) * G
        nu = b2 * nu + (1 - b2) * (QL.T @ G @ QR)**2
        rotated = (QL.T @ mu @ QR / (1 - b1**t)) / (sqrt(nu / (1 - b2**t)) + eps)
        param -= learning_rate * (QL @ rotated @ QR.T + weight_decay * param)
        L = b2 * L + (1 - b2) * G @ G.T
        R = b2 * R + (1 - b2) * G.T @ G

    ``QL`` and ``QR`` start as the identity, so the first step is a plain Adam step. At its end they
    become the exact eigenvectors, and ``nu`` is computed again in that basis. At the end of each
    step whose ``t`` is a multiple of ``precondition_frequency``, the columns of ``QL`` are sorted
    by falling ``diag(QL.T @ L @ QL)``, the rows of ``nu`` are put in the same order, and ``QL``
    becomes the Q factor of ``L @ QL``. The same is done for ``QR``, with the columns of ``nu``.

    Until a matrix's gradients span both of its sides, part of the basis is arbitrary, so two runs
    that differ only in rounding soon take different steps. A parameter's last two axes are the
    matrix, and any axes before them are a stack of layers. ``update`` needs ``params``.

    Sparse gradients: the step is dense for the matrices, so leave embedding tables out of
    ``matrices``. For the other parameters it is as sparse as Adam's. A stage beside it in a chain
    cannot catch up.

    Paper: Vyas et al., 2024, https://arxiv.org/abs/2409.11321

    Args:
        learning_rate: The step size, as a number or a schedule. Adam's is a good start.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of ``L``, ``R`` and the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters. The ``mu`` of a matrix always
            keeps that default.
        precondition_frequency: The number of steps between two refreshes of the eigenvectors, each
            by one power iteration and a QR decomposition.
        max_precond_dim: The longest side to rotate. If both sides of a matrix are longer, the step
            is Adam's. A side of length ``n`` adds ``2 * n**2`` numbers to the state.
        matrices: The parameters to precondition: a glob such as ``"*/kernel"``, a list of globs, a
            pytree of booleans, or a function that returns one. By default, those of rank 2 or more.
            AdamW trains the others.
        catch_up: Whether skipped rows of Adam's parameters make up their steps later, which keeps
            their step sparse. See ``flush``.

    Examples:
        Solve a least-squares problem whose inputs are nearly collinear. The answer is the identity.

        >>> import jax.numpy as jnp, gradtx
        >>> inputs = jnp.array([[1.0, 1.0], [1.0, 1.1]])
        >>> def loss(w):
        ...     return jnp.sum((inputs @ w - inputs) ** 2)
        >>> tx, w = gradtx.contrib.soap(gradtx.linear_schedule(0.1, 0.0, 200)), jnp.zeros((2, 2))
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(abs(w).round(1))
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
