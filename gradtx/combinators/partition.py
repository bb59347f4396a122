"""Different optimizers for different parameters."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
from typing_extensions import TypeAliasType

from gradtx.base.aliases import OptState, TransformationLike
from gradtx.base.paths import Path, quote
from gradtx.base.selectors import (
    FrozenMap,
    FrozenTree,
    broadcast_prefix,
    first_matches,
    freeze_selector,
)
from gradtx.core.foreign import as_member
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine import matching
from gradtx.engine.flow import Flow
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.seam import Action
from gradtx.engine.stage import Stage
from gradtx.rule.fields import checked
from gradtx.rule.idle import Idle

TransformationsByLabel = TypeAliasType("TransformationsByLabel", Mapping[Any, TransformationLike])
"""Maps each label, which may be any hashable value, to a transformation."""

Labels = TypeAliasType("Labels", Any)
"""``{label: selector}``, a pytree of labels, or a function from the parameters to such a pytree."""


def _freeze_transforms(transforms: object, what: str) -> FrozenMap:
    if not isinstance(transforms, Mapping) or not transforms:
        raise TypeError(f"{what} must be a dict from labels to optimizers, got {transforms!r}.")
    if len(set(map(str, transforms))) < len(transforms):
        raise ValueError(f"{what} has labels that read the same: {list(transforms)}. Rename one.")
    groups = {k: as_member(tx, f"{what}[{k!r}]") for k, tx in transforms.items()}
    return FrozenMap(groups, ordered=False)


class partition(Stage, Transform):
    """Gives each group of parameters its own optimizer.

    Use it to train embedding tables with one optimizer and the dense layers with another, or to
    give layers different hyperparameters. Each optimizer sees only its own parameters, and keeps
    state only for them. ``multi_transform`` is another name for ``partition``.

    Every parameter needs a label that is in ``transforms``. A selector that gets no parameter is
    an error.

    Sparse gradients: each leaf's step is as sparse as that of its optimizer. For a group to catch
    up, later stages belong inside each group and not after the partition. Beside a stage that
    catches up, the groups may only scale the updates, or clip them before that stage.

    Args:
        transforms: ``{label: optimizer}``. The labels, as strings, are also the keys of the state.
        param_labels: ``{label: selector}``, where a selector is a glob such as ``"*/embedding"``, a
            list of globs, or a function that returns a pytree of booleans. A parameter gets the
            label of the first selector that matches it. Or, as in optax, a pytree of labels shaped
            like the parameters or a prefix of them, or a function that returns one.
        mask_compatible_extra_args: Whether keyword arguments of ``update`` that have the structure
            of the gradients are split too, so that each optimizer gets only its own leaves.

    Examples:
        Train a table with SGD on sparse gradients, and everything else with Adam.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> tx = gradtx.partition(
        ...     {"tables": gradtx.sgd(0.5), "rest": gradtx.adam(0.01)},
        ...     {"tables": "embedding", "rest": "*"},
        ... )
        >>> state = tx.init({"embedding": jnp.zeros(3), "bias": 0.0})
        >>> grads = {"embedding": gradtx.SparseRows([1], [4.0], 3), "bias": 4.0}
        >>> updates, state = jax.jit(tx.update)(grads, state)
        >>> print(updates["embedding"].to_dense(), f"{updates['bias']:.2f}")
        [ 0. -2.  0.] -0.01
    """

    transforms: TransformationsByLabel = checked(_freeze_transforms)
    param_labels: Labels = checked(lambda labels, what: labels, text=True)
    _: KW_ONLY
    mask_compatible_extra_args: bool = False

    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = needs_state = False
    hands_idle_rows_on = True

    allows_empty_groups: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.transforms, Mapping):
            object.__setattr__(self, "param_labels", self._freeze_labels(self.param_labels))
        super().__post_init__()

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def group(self, label: Hashable) -> Transform:
        """Returns the optimizer that has this label."""
        return as_member(self.transforms[label], "partition: transforms")

    def inners(self) -> Mapping[Keys, Pipeline]:
        return {(str(label),): pipeline_of(self.group(label)) for label in self.transforms}

    def with_inners(self, change: Callable[[Transform], Transform]) -> Stage:
        groups = {label: change(self.group(label)) for label in self.transforms}
        return dataclasses.replace(self, transforms=groups)

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        return {(label,): part for label, (_, part) in self._split(flow).items()}

    def check_stage_state(self, state: OptState) -> None:
        matching.check_keys(state, [str(label) for label in self.transforms], "'partition'")

    def init_stage(self, flow: Flow) -> dict[str, OptState]:
        return {label: inner.init(part) for label, (inner, part) in self._split(flow).items()}

    def update_stage(self, flow: Flow, state: OptState) -> dict[str, OptState]:
        parts = self._split(flow).items()
        return {label: inner.update(part, state[label]) for label, (inner, part) in parts}

    def visit_inner_lagging_rows(
        self, flow: Flow, state: OptState, action: Action
    ) -> dict[str, OptState]:
        parts = self._split(flow).items()
        return {k: inner.visit_lagging_rows(part, state[k], action) for k, (inner, part) in parts}

    def _split(self, flow: Flow) -> dict[str, tuple[Pipeline, Flow]]:
        """Returns the pipeline and the leaves of each label."""
        labels = self._labels(flow)
        for leaf in flow:
            if leaf.path not in labels:
                raise ValueError(
                    f"partition: no selector matches {quote(leaf.path)}. "
                    "Give the last label the glob '*', to take what is left."
                )
            if not self._is_label(labels[leaf.path]):
                raise ValueError(
                    f"partition: {quote(leaf.path)} has the label {labels[leaf.path]!r}, which has "
                    f"no optimizer. The labels are {list(self.transforms)}."
                )
        parts = {}
        for label in self.transforms:
            # A None gradient with no label may stand for a whole subtree, so every group gets it.
            part = flow.only({path for path in flow.leaves if labels.get(path, label) == label})
            if self.mask_compatible_extra_args:
                part = dataclasses.replace(part, extra_args=part.own_extra_args())
            parts[str(label)] = pipeline_of(self.group(label)), part
        return parts

    def _labels(self, flow: Flow) -> dict[Path, Hashable]:
        given, reference = self.param_labels, flow.reference
        if not reference:
            return {}
        if isinstance(given, FrozenMap):
            picks = [(k, flow.select(s, f"partition: label {k!r}")) for k, s in given.items()]
            is_checked = flow.params is not None and not self.allows_empty_groups
            return first_matches(picks, "partition", whole=is_checked)
        tree = given.thaw() if isinstance(given, FrozenTree) else given(reference.tree)
        return broadcast_prefix(
            tree, reference, "partition: param_labels", whole=flow.params is not None
        )

    def _is_label(self, candidate: object) -> bool:
        return isinstance(candidate, Hashable) and candidate in self.transforms

    def _freeze_labels(self, labels: Labels) -> Labels:
        if isinstance(labels, FrozenMap | FrozenTree):
            return labels
        non_labels = [leaf for leaf in jax.tree.leaves(labels) if not self._is_label(leaf)]
        if not non_labels:
            return FrozenTree.of(labels)
        if callable(labels):
            return labels
        if isinstance(labels, Mapping) and all(map(self._is_label, labels)):
            what = "partition: the selector for"
            return FrozenMap({k: freeze_selector(s, f"{what} {k!r}") for k, s in labels.items()})
        raise ValueError(
            f"partition: param_labels is neither a tree of labels, since {non_labels[0]!r} is not "
            f"one, nor {{label: selector}}. The labels are {list(self.transforms)}."
        )
