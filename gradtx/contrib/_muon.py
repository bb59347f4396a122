"""Muon: momentum whose matrices are orthogonalized."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.aliases import DType, PyTree, Scalar, ScalarOrSchedule, Selector
from gradtx.contrib._groups import matrices_and_others
from gradtx.contrib._newton_schulz import orthogonalized
from gradtx.core.leaf.squares import squarable
from gradtx.core.rule import LeafRule
from gradtx.core.spec.fields import (
    as_axes,
    as_number,
    checked,
    decay_rate,
    non_negative,
    one_of,
    rate,
    selector,
    slot_dtype,
    whole_number,
)
from gradtx.core.spec.slots import Arrays, Shape, Slot, Slots
from gradtx.core.spec.step import Step
from gradtx.core.spec.value import Value
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.paths import Leaves, Path, quote
from gradtx.selectors import FrozenMap, FrozenTree, spread
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate

_STANDARD = (3.4445, -4.775, 2.0315)
_PRESETS = {
    "standard": _STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}
_PRECONDITIONINGS = "frobenius", "spectral", "aol", "schatten"


class MuonDimensionNumbers(Value):
    """Which axes of a leaf are a matrix's inputs and outputs. The others are a stack of them."""

    reduction_axis: Any = checked(as_axes, default=0)
    output_axis: Any = checked(as_axes, default=1)


def _as_coefficients(value: Any, what: str) -> Any:
    value = _PRESETS.get(value, value) if isinstance(value, str) else value
    if np.ndim(value) not in (1, 2) or np.shape(value)[-1] != 3:
        raise ValueError(
            f"{what} must be three numbers, three for each step, or one of {list(_PRESETS)}, "
            f"got {value!r}."
        )
    if np.ndim(value) == 2:
        return tuple(_as_coefficients(row, what) for row in value)
    return tuple(as_number(number, what) for number in value)


def _as_layouts(value: Any, what: str) -> Any:
    if value is None or isinstance(value, FrozenTree):
        return value
    if all(isinstance(leaf, MuonDimensionNumbers) for leaf in jax.tree.leaves(value)):
        return FrozenTree.of(value)
    if not callable(value):
        raise TypeError(
            f"{what} must be a tree of gradtx's MuonDimensionNumbers and None, or a function that "
            f"returns one, got {value!r}."
        )
    return value


def _layouts(given: Any, params: Leaves) -> dict[Path, MuonDimensionNumbers | None]:
    if given is None:
        ranks = {path: len(dtypes.shape_of(x)) for path, x in params.items() if x is not None}
        return {path: MuonDimensionNumbers() if rank == 2 else None for path, rank in ranks.items()}
    tree = given.thaw() if isinstance(given, FrozenTree) else given(params.tree)
    return spread(tree, params, "muon: the dimension numbers", whole=False)


def _layout_of_each(given: Any, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
    """Each leaf's own dimension numbers, as the rule's field, once they are known to fit it."""
    layouts = _layouts(given, flow.reference)
    for leaf in flow:
        layout, shape = layouts.get(leaf.path), leaf.update.shape
        named = (*layout.reduction_axis, *layout.output_axis) if layout else ()
        axes = {axis % len(shape) for axis in named if -len(shape) <= axis < len(shape)}
        if not layout or len(axes) < len(named):
            raise ValueError(
                f"{user_facing_name} needs matrices, but {quote(leaf.path)} has shape {shape} and the "
                f"dimension numbers {layout}. Name distinct axes of it with MuonDimensionNumbers, "
                "or give that leaf another optimizer."
            )
    return {path: {"weight_dimension_numbers": layout} for path, layout in layouts.items()}


def _arranged(layout: MuonDimensionNumbers, shape: Shape) -> tuple[list[int], Shape]:
    """The axes in the order stack, inputs, outputs, and the size of each of the three."""
    inputs, outputs = (
        [axis % len(shape) for axis in axes] for axes in (layout.reduction_axis, layout.output_axis)
    )
    stack = [axis for axis in range(len(shape)) if axis not in inputs + outputs]
    sizes = tuple(math.prod(shape[axis] for axis in axes) for axes in (stack, inputs, outputs))
    return stack + inputs + outputs, sizes


class scale_by_muon(LeafRule):
    """Muon's direction (Jordan et al., 2024): the debiased mean of the gradient, orthogonalized.

    Args:
        ns_coeffs: The Newton-Schulz polynomial's three coefficients, or three for each step, or
            ``"standard"`` or ``"dion"``.
        ns_steps: The number of steps.
        beta: The decay of the mean.
        eps: Added to the norm that the mean is first divided by.
        mu_dtype: How the mean is stored. By default float32 or wider.
        nesterov: Whether the mean looks one step ahead.
        adaptive: Whether the result is scaled by its inner product with the mean.
        preconditioning: That norm: ``"frobenius"``, ``"spectral"``, ``"aol"`` or ``"schatten"``.
        weight_dimension_numbers: A tree of ``MuonDimensionNumbers``, or a function from the
            parameters to one. Leaves of rank 2 need none.

    >>> tx, weights = scale_by_muon(), jnp.ones((1, 2))
    >>> print(tx.update(jnp.array([[3.0, -4.0]]), tx.init(weights), weights)[0].round(2))
    [[ 0.42 -0.56]]
    """

    ns_coeffs: Any = checked(_as_coefficients, default=_STANDARD)
    ns_steps: int = whole_number(at_least=0, default=5)
    beta: Scalar = decay_rate(default=0.95)
    eps: Scalar = non_negative(default=1e-8)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    weight_dimension_numbers: Any = checked(_as_layouts, default=None)
    nesterov: bool = True
    adaptive: bool = False
    preconditioning: str = one_of(*_PRECONDITIONINGS, default="frobenius")

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.ns_coeffs) == 2 and len(self.ns_coeffs) > self.ns_steps:
            raise ValueError(
                f"muon: ns_coeffs are for {len(self.ns_coeffs)} steps, but ns_steps is "
                f"{self.ns_steps}. Raise ns_steps, or give fewer."
            )

    def slots(self) -> Slots:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        return _layout_of_each(self.weight_dimension_numbers, flow, user_facing_name)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        grad = squarable(grad)  # Debiasing it would otherwise overflow.
        mu = self.blend("beta", slots["mu"], grad)
        mean = mu / self.one_minus("beta", step.count + int(self.nesterov))
        if self.nesterov:
            mean = self.blend("beta", mean, grad / self.one_minus("beta", step.count))
        order, sizes = _arranged(self.weight_dimension_numbers, grad.shape)
        moved = mean.transpose(order)
        steps = self.ns_coeffs if np.ndim(self.ns_coeffs) == 2 else [self.ns_coeffs] * self.ns_steps
        stack = orthogonalized(moved.reshape(sizes), steps, self.preconditioning, self.eps)
        update = stack.reshape(moved.shape).transpose(np.argsort(order))
        if self.adaptive:
            update *= jnp.sum(mean.conj() * update)
        return update, {"mu": mu}


class scale_by_shape(LeafRule):
    """Sizes an orthogonal update by its matrix's shape."""

    consistent_rms: Scalar | None = non_negative(default=None)
    _: KW_ONLY
    weight_dimension_numbers: Any = checked(_as_layouts, default=None)

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        return _layout_of_each(self.weight_dimension_numbers, flow, user_facing_name)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        _, (_, inputs, outputs) = _arranged(self.weight_dimension_numbers, grad.shape)
        if self.consistent_rms is None:
            return math.sqrt(max(1, outputs / max(inputs, 1))) * grad, {}
        return math.sqrt(max(inputs, outputs)) * self.consistent_rms * grad, {}


def _labels(given: Any, params: PyTree) -> PyTree:
    leaves = Leaves(params)
    labels = {path: "muon" if x else "adam" for path, x in _layouts(given, leaves).items()}
    return leaves.rebuild(labels, unboxed=labels)


class muon(Optimizer):
    """Muon (Jordan et al., 2024) for matrices, and ``adamw`` for the other leaves.

    Embeddings and the output layer usually do better with Adam: leave them out of
    ``matrices``. Only Adam's leaves may have ``SparseRows``.

    Args:
        learning_rate: A number or a schedule.
        weight_decay: That of the matrices, which ``weight_decay_mask`` selects among.
        adam_learning_rate: If the other leaves have one of their own. The other arguments that
            start with ``adam_`` are theirs too.
        matrices: A selector of Muon's leaves, such as ``["*/kernel", "!head/*"]``. By default, it
            takes the leaves of rank 2.
        muon_weight_dimension_numbers: For leaves of other ranks, a tree of
            ``MuonDimensionNumbers``, or a function from the parameters to one. Without
            ``matrices``, ``None`` in that tree gives a leaf to Adam.
        catch_up: Whether the rows of the other leaves make up for the steps that they missed.
        consistent_rms: If given, updates are scaled by ``sqrt(max(inputs, outputs))`` times this.
            Otherwise by ``sqrt(max(1, outputs / inputs))``. The rest is as in ``scale_by_muon``.

    >>> tx, weights = muon(0.02), jnp.ones((1, 2))
    >>> print(tx.update(jnp.array([[3.0, -4.0]]), tx.init(weights), weights)[0].round(2))
    [[-0.01  0.02]]
    """

    learning_rate: ScalarOrSchedule = rate()
    ns_coeffs: Any = checked(_as_coefficients, default=_STANDARD)
    ns_steps: int = whole_number(at_least=0, default=5)
    beta: Scalar = decay_rate(default=0.95)
    eps: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_decay_mask: Selector = selector(default=None)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = True
    adaptive: bool = False
    preconditioning: str = one_of(*_PRECONDITIONINGS, default="frobenius")
    adam_b1: Scalar = decay_rate(default=0.9)
    adam_b2: Scalar = decay_rate(default=0.999)
    adam_eps_root: Scalar = non_negative(default=0.0)
    adam_weight_decay: ScalarOrSchedule = rate(default=0.0)
    adam_learning_rate: ScalarOrSchedule | None = rate(default=None)
    muon_weight_dimension_numbers: Any = checked(_as_layouts, default=None)
    consistent_rms: Scalar | None = non_negative(default=None)
    catch_up: bool = False
    matrices: Selector = selector(default=None)

    def _stages(self) -> Sequence[Stage]:
        layouts = "muon_weight_dimension_numbers"
        matrices = (
            stage(self, scale_by_muon, weight_dimension_numbers=layouts),
            stage(self, scale_by_shape, weight_dimension_numbers=layouts),
            stage(self, add_decayed_weights, {"catch_up": False}, mask="weight_decay_mask"),
            stage(self, scale_by_learning_rate, {"catch_up": False}),
        )
        own_rate = "learning_rate" if self.adam_learning_rate is None else "adam_learning_rate"
        others = (
            stage(self, scale_by_adam, b1="adam_b1", b2="adam_b2", eps_root="adam_eps_root"),
            stage(self, add_decayed_weights, weight_decay="adam_weight_decay"),
            stage(self, scale_by_learning_rate, learning_rate=own_rate),
        )
        labels: Any = functools.partial(_labels, self.muon_weight_dimension_numbers)
        if self.matrices is not None:
            labels = FrozenMap({"muon": self.matrices, "adam": "*"})
        return [matrices_and_others("muon", matrices, others, labels)]
