"""Muon: momentum that is orthogonalized for each weight matrix."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import DType, Params, PyTree, Scalar, ScalarOrSchedule, Selector
from gradtx.base.paths import Leaves, Path, quote
from gradtx.base.selectors import FrozenMap, FrozenTree, broadcast_prefix
from gradtx.combinators.partition import Labels
from gradtx.contrib._matrix_partition import matrices_and_others
from gradtx.contrib._newton_schulz import orthogonalized
from gradtx.core.rule import LeafRule
from gradtx.engine.flow import Flow
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.rule.arithmetic import clip_norm, square_limit
from gradtx.rule.fields import (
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
from gradtx.rule.slots import Arrays, Shape, Slot, Slots
from gradtx.rule.step import Step
from gradtx.rule.value import Value
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.clipping import Axes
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


Coefficients = TypeAliasType(
    "Coefficients",
    Literal["standard", "dion"]
    | Sequence[Scalar]
    | Sequence[Sequence[Scalar]]
    | np.ndarray
    | Array,
)
"""The name of a preset, one Newton-Schulz triple ``(a, b, c)``, or a triple for each iteration."""

Preconditioning = TypeAliasType(
    "Preconditioning", Literal["frobenius", "spectral", "aol", "schatten"]
)
"""The norm by which a matrix is scaled down before the Newton-Schulz iteration."""

DimensionNumbersTree = TypeAliasType("DimensionNumbersTree", Any)
"""A pytree of ``MuonDimensionNumbers`` and ``None``, or a function from the parameters to one."""


class MuonDimensionNumbers(Value):
    """Tells Muon how to view a parameter of any rank as a matrix.

    The input axes are flattened into the matrix's rows, and the output axes into its columns. Any
    other axes are a stack of matrices, which are orthogonalized separately. The default suits a
    kernel of shape ``(inputs, outputs)``.

    Args:
        reduction_axis: The input axis or axes, which the layer sums over.
        output_axis: The output axis or axes.

    Examples:
        View a convolution kernel of shape ``(3, 3, 2, 4)`` as one 18 by 4 matrix, so that Muon
        trains it and not Adam.

        >>> import jax.numpy as jnp, gradtx
        >>> conv = gradtx.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
        >>> tx = gradtx.contrib.muon(0.02, muon_weight_dimension_numbers={"conv": conv})
        >>> state = tx.init({"conv": jnp.zeros((3, 3, 2, 4))})
        >>> state["muon"]["muon"]["scale_by_muon"]["mu"]["conv"].shape
        (3, 3, 2, 4)
    """

    reduction_axis: Axes = checked(as_axes, default=0)
    output_axis: Axes = checked(as_axes, default=1)


def _named_axes(layout: MuonDimensionNumbers) -> list[tuple[int, ...]]:
    """Returns the input axes and the output axes, each as a tuple."""
    both = layout.reduction_axis, layout.output_axis
    return [tuple(axes) if isinstance(axes, Sequence) else (axes,) for axes in both]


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


def _as_dimension_numbers(value: object, what: str) -> DimensionNumbersTree:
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


def _dimension_numbers_by_path(
    given: DimensionNumbersTree, params: Leaves
) -> dict[Path, MuonDimensionNumbers | None]:
    if given is None:
        ranks = {path: len(dtypes.shape_of(x)) for path, x in params.items() if x is not None}
        return {path: MuonDimensionNumbers() if rank == 2 else None for path, rank in ranks.items()}
    tree = given.thaw() if isinstance(given, FrozenTree) else given(params.tree)
    return broadcast_prefix(tree, params, "muon: the dimension numbers", whole=False)


def _checked_dimension_numbers(
    given: DimensionNumbersTree, flow: Flow, user_facing_name: str
) -> dict[Path, dict[str, Any]]:
    """Checks that each leaf's dimension numbers fit it, and returns them as per-leaf fields."""
    layouts = _dimension_numbers_by_path(given, flow.reference)
    for leaf in flow:
        layout, shape = layouts.get(leaf.path), leaf.update.shape
        named = sum(_named_axes(layout), ()) if layout else ()
        axes = {axis % len(shape) for axis in named if -len(shape) <= axis < len(shape)}
        if not layout or len(axes) < len(named):
            raise ValueError(
                f"{user_facing_name} needs matrices, but {quote(leaf.path)} has shape {shape} "
                f"and the dimension numbers {layout}. Name distinct axes of it with "
                "MuonDimensionNumbers, or give that leaf another optimizer."
            )
    return {path: {"weight_dimension_numbers": layout} for path, layout in layouts.items()}


def _as_matrix_stack(layout: MuonDimensionNumbers, shape: Shape) -> tuple[list[int], Shape]:
    """Returns the axis order and the shape that turn a leaf into ``(stack, inputs, outputs)``."""
    inputs, outputs = ([axis % len(shape) for axis in axes] for axes in _named_axes(layout))
    stack = [axis for axis in range(len(shape)) if axis not in inputs + outputs]
    sizes = tuple(math.prod(shape[axis] for axis in axes) for axes in (stack, inputs, outputs))
    return stack + inputs + outputs, sizes


class scale_by_muon(LeafRule):
    """Replaces each matrix's gradient by its orthogonalized momentum, as Muon does.

    This is the central stage of ``muon``, for building a chain of your own. It has no learning
    rate, no scaling by shape and no Adam, so every leaf must be a matrix or have dimension numbers.
    A Newton-Schulz iteration moves the singular values of the momentum close to 1. At step ``t``,
    counted from 1:

        mu = beta * mu + (1 - beta) * grad
        x = mu / (1 - beta**t)                                                      # plain
        x = beta * mu / (1 - beta**(t + 1)) + (1 - beta) * grad / (1 - beta**t)     # nesterov
        x = x / (norm(x) + eps)
        x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x               # ns_steps times

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Jordan et al., 2024, a blog post, https://kellerjordan.github.io/posts/muon/

    Args:
        ns_coeffs: The coefficients ``(a, b, c)`` of the Newton-Schulz iteration, a sequence with
            one such triple for each iteration, or a preset: ``"standard"`` is the default triple,
            and ``"dion"`` is the five triples that optax takes from Dion (Ahn et al., 2025).
        ns_steps: The number of Newton-Schulz iterations. If ``ns_coeffs`` has a triple for each
            iteration, this is only an upper bound on their number.
        beta: The decay rate of the momentum ``mu``, in [0, 1).
        eps: Added to the Frobenius or spectral norm, to avoid dividing by zero.
        mu_dtype: The dtype in which to store ``mu``. It overrides ``state_dtype``.
        state_dtype: How to store ``mu``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts the steps of the whole tree, as in Keras and
            TensorFlow.js. The count then includes the steps in which a leaf's gradient was
            ``None``.
        weight_dimension_numbers: A pytree of ``MuonDimensionNumbers``, or a function from the
            parameters to one. By default every leaf must have the shape ``(inputs, outputs)``.
        nesterov: Whether to use Nesterov momentum.
        adaptive: Whether to multiply the orthogonalized matrix by its inner product with the
            momentum (Bernstein and Newhouse, 2024, https://arxiv.org/abs/2409.20325).
        preconditioning: How to scale the matrix down before the iteration: by its ``"frobenius"``,
            ``"spectral"`` or ``"schatten"`` (Schatten-4) norm, or with ``"aol"`` each row by
            the root of that row's sum in ``abs(x @ x.T)``. A tall matrix is transposed first.
            As in optax, the last two ignore ``eps``, and divide by at least 1e-4.

    Examples:
        The gradient's singular values differ by a factor of 10, and the update's are both near 1.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grad = gradtx.contrib.scale_by_muon(), jnp.diag(jnp.array([10.0, 1.0]))
        >>> update, state = tx.update(grad, tx.init(jnp.zeros((2, 2))))
        >>> print(jnp.array_str(jnp.diag(update), precision=1))
        [0.7 0.7]
    """

    ns_coeffs: Coefficients = checked(_as_coefficients, default=_STANDARD)
    ns_steps: int = whole_number(at_least=0, default=5)
    beta: Scalar = decay_rate(default=0.95)
    eps: Scalar = non_negative(default=1e-8)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    weight_dimension_numbers: DimensionNumbersTree = checked(_as_dimension_numbers, default=None)
    nesterov: bool = True
    adaptive: bool = False
    preconditioning: Preconditioning = one_of(*_PRECONDITIONINGS, default="frobenius")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._iterations()) > self.ns_steps:
            raise ValueError(
                f"muon: ns_coeffs are for {len(self.ns_coeffs)} steps, but ns_steps is "
                f"{self.ns_steps}. Raise ns_steps, or give fewer triples."
            )

    def _iterations(self) -> Sequence[Sequence[float]]:
        """Returns the coefficients of each Newton-Schulz iteration."""
        given: Any = self.ns_coeffs  # _as_coefficients has made it a triple or a tuple of triples.
        return given if np.ndim(given) == 2 else [given] * self.ns_steps

    def slots(self) -> Slots:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        return _checked_dimension_numbers(self.weight_dimension_numbers, flow, user_facing_name)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        # The bias correction could otherwise overflow. Clipping by norm keeps the direction.
        grad = clip_norm(grad, square_limit(grad.dtype))
        mu = self.blend("beta", slots["mu"], grad)
        mean = mu / self.one_minus("beta", step.count + int(self.nesterov))
        if self.nesterov:
            mean = self.blend("beta", mean, grad / self.one_minus("beta", step.count))
        order, sizes = _as_matrix_stack(self.weight_dimension_numbers, grad.shape)
        moved = mean.transpose(order)
        steps = self._iterations()
        stack = orthogonalized(moved.reshape(sizes), steps, self.preconditioning, self.eps)
        update = stack.reshape(moved.shape).transpose(np.argsort(order))
        if self.adaptive:
            update *= jnp.sum(mean.conj() * update)
        return update, {"mu": mu}


class scale_by_shape(LeafRule):
    """Scales an orthogonalized update by a factor that depends on the shape of its matrix."""

    consistent_rms: Scalar | None = non_negative(default=None)
    _: KW_ONLY
    weight_dimension_numbers: DimensionNumbersTree = checked(_as_dimension_numbers, default=None)

    def _before_run(self, flow: Flow, user_facing_name: str) -> dict[Path, dict[str, Any]]:
        return _checked_dimension_numbers(self.weight_dimension_numbers, flow, user_facing_name)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        _, (_, inputs, outputs) = _as_matrix_stack(self.weight_dimension_numbers, grad.shape)
        if self.consistent_rms is None:
            return math.sqrt(max(1, outputs / max(inputs, 1))) * grad, {}
        return math.sqrt(max(inputs, outputs)) * self.consistent_rms * grad, {}


def _labels(given: DimensionNumbersTree, params: Params) -> PyTree:
    leaves = Leaves(params)
    labels = {
        path: "muon" if x else "adam"
        for path, x in _dimension_numbers_by_path(given, leaves).items()
    }
    return leaves.rebuild(labels, unboxed=labels)


class muon(Optimizer):
    """Muon: orthogonalized momentum for weight matrices, and AdamW for the other parameters.

    Use it when most of a model's weights are in hidden matrices, as in a transformer. Muon moves
    the singular values of each matrix's momentum close to 1 with a Newton-Schulz iteration, so weak
    directions get as large a step as strong ones. For a matrix of shape ``(inputs, outputs)``, at
    step ``t``, counted from 1:

        mu = beta * mu + (1 - beta) * grad
        x = beta * mu / (1 - beta**(t + 1)) + (1 - beta) * grad / (1 - beta**t)     # nesterov
        x = mu / (1 - beta**t)                                                      # otherwise
        x = x / (norm(x) + eps)
        x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x               # ns_steps times
        param -= learning_rate * (x * sqrt(max(1, outputs / inputs)) + weight_decay * param)

    Embedding tables and the output layer usually do better with Adam. Leave them out with
    ``matrices``, an argument that optax lacks. ``update`` needs ``params``.

    Sparse gradients: the step is dense for the matrices, so leave embedding tables out of
    ``matrices``. For the other parameters it is as sparse as Adam's. A stage beside it in a chain
    cannot catch up.

    Paper: Jordan et al., 2024, a blog post, https://kellerjordan.github.io/posts/muon/

    Args:
        learning_rate: The step size, as a number or a schedule.
        ns_coeffs: The coefficients ``(a, b, c)`` of the Newton-Schulz iteration, a sequence with
            one such triple for each iteration, or a preset: ``"standard"`` is the default triple,
            and ``"dion"`` is the five triples that optax takes from Dion (Ahn et al., 2025).
        ns_steps: The number of Newton-Schulz iterations. If ``ns_coeffs`` has a triple for each
            iteration, this is only an upper bound on their number.
        beta: The decay rate of the momentum ``mu``, in [0, 1).
        eps: Added to a matrix's norm, and to Adam's denominator, to avoid dividing by zero.
        weight_decay: The strength of the decay of Muon's matrices, as a number or a schedule.
        weight_decay_mask: Which of Muon's matrices to decay: a glob such as ``"*/kernel"``, a list
            of globs, a pytree of booleans, or a function that returns one. By default, all of them.
        mu_dtype: The dtype in which to store Muon's momentum and Adam's first moment. It overrides
            ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, in both Muon and Adam.
        adaptive: Whether to multiply the orthogonalized matrix by its inner product with the
            momentum (Bernstein and Newhouse, 2024, https://arxiv.org/abs/2409.20325).
        preconditioning: How to scale the matrix down before the iteration: by its ``"frobenius"``,
            ``"spectral"`` or ``"schatten"`` (Schatten-4) norm, or with ``"aol"`` each row by
            the root of that row's sum in ``abs(x @ x.T)``. A tall matrix is transposed first.
            As in optax, the last two ignore ``eps``, and divide by at least 1e-4.
        adam_b1: The decay rate of Adam's first moment, in [0, 1).
        adam_b2: The decay rate of Adam's second moment, in [0, 1).
        adam_eps_root: Added inside Adam's square root. Use it when differentiating through the
            optimizer.
        adam_weight_decay: The strength of the decay of Adam's parameters, as a number or a
            schedule.
        adam_learning_rate: Adam's step size, as a number or a schedule. By default
            ``learning_rate``.
        muon_weight_dimension_numbers: How to view parameters of other ranks as matrices: a pytree
            of ``MuonDimensionNumbers``, or a function from the parameters to one. Without
            ``matrices``, a ``None`` in the pytree gives that parameter to Adam.
        consistent_rms: If given, the direction is scaled by
            ``consistent_rms * sqrt(max(inputs, outputs))`` in place of the factor above, so that
            its root mean square is about this number for any shape. 0.2 matches AdamW (Liu et al.,
            2025, https://arxiv.org/abs/2502.16982).
        catch_up: Whether skipped rows of Adam's parameters make up their steps later, which keeps
            their step sparse. See ``flush``.
        matrices: The parameters that Muon trains: a glob, a list of globs such as
            ``["*/kernel", "!head/*"]``, a pytree of booleans, or a function that returns one. By
            default those of rank 2, or those that have dimension numbers if any are given.

    Examples:
        Fit a matrix with Muon and a bias with Adam. Muon's steps do not shrink with the gradient,
        so the learning rate has to decay.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(p):
        ...     target = jnp.diag(jnp.array([1.0, -2.0]))
        ...     return jnp.sum((p["kernel"] - target) ** 2) + p["bias"] ** 2
        >>> tx = gradtx.contrib.muon(gradtx.linear_schedule(0.1, 0.0, 200))
        >>> params = {"kernel": jnp.zeros((2, 2)), "bias": jnp.ones(())}
        >>> step, state = gradtx.train_step(loss, tx), tx.init(params)
        >>> for _ in range(200):
        ...     params, state, value = step(params, state)
        >>> print(jnp.array_str(jnp.diag(params["kernel"]), precision=1), value < 1e-3)
        [ 1. -2.] True
    """

    learning_rate: ScalarOrSchedule = rate()
    ns_coeffs: Coefficients = checked(_as_coefficients, default=_STANDARD)
    ns_steps: int = whole_number(at_least=0, default=5)
    beta: Scalar = decay_rate(default=0.95)
    eps: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_decay_mask: Selector = selector(default=None)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = True
    adaptive: bool = False
    preconditioning: Preconditioning = one_of(*_PRECONDITIONINGS, default="frobenius")
    adam_b1: Scalar = decay_rate(default=0.9)
    adam_b2: Scalar = decay_rate(default=0.999)
    adam_eps_root: Scalar = non_negative(default=0.0)
    adam_weight_decay: ScalarOrSchedule = rate(default=0.0)
    adam_learning_rate: ScalarOrSchedule | None = rate(default=None)
    muon_weight_dimension_numbers: DimensionNumbersTree = checked(
        _as_dimension_numbers, default=None
    )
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
        labels: Labels = functools.partial(_labels, self.muon_weight_dimension_numbers)
        if self.matrices is not None:
            labels = FrozenMap({"muon": self.matrices, "adam": "*"})
        return [matrices_and_others("muon", matrices, others, labels)]
