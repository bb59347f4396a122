"""Different optimizers for different leaves."""

import dataclasses
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax

from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import checked
from gradtx.core.spec.idle import Idle
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree import matching
from gradtx.core.tree.arrears import Action
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.nested import Keys
from gradtx.core.tree.pipeline import Pipeline
from gradtx.core.tree.stage import Stage
from gradtx.paths import Path, quote
from gradtx.selectors import FrozenMap, FrozenTree, freeze_selector, spread


def _freeze_transforms(transforms: Any, what: str) -> FrozenMap:
    if not isinstance(transforms, Mapping) or not transforms:
        raise TypeError(f"{what} must be a dict from labels to optimizers, got {transforms!r}.")
    if len(set(map(str, transforms))) < len(transforms):
        raise ValueError(f"{what} has labels that read the same: {list(transforms)}. Rename one.")
    groups = {k: as_transform(tx, f"{what}[{k!r}]") for k, tx in transforms.items()}
    return FrozenMap(groups, ordered=False)


class partition(Stage, Transform):
    """Gives each group of leaves its own optimizer.

    Args:
        transforms: ``{label: optimizer}``. The labels are also the keys of the state.
        param_labels: ``{label: selector}``, where the first selector to match a leaf gets it. Or,
            as in optax, a tree of labels shaped like the parameters or their upper levels, or a
            function that returns one.
        mask_compatible_extra_args: Whether extra arguments that are shaped like the gradients reach
            each optimizer with only its own leaves.

    >>> import gradtx
    >>> tx = partition(
    ...     {"tables": gradtx.rowwise_adagrad(0.1), "rest": gradtx.adam(1e-3)},
    ...     {"tables": "*/embedding", "rest": "*"},
    ... )
    >>> state = tx.init({"embed": {"embedding": jax.numpy.ones((9, 4))}, "bias": 0.0})
    >>> sorted(state["partition"]["rest"])
    ['scale_by_adam', 'scale_by_learning_rate']
    """

    transforms: Mapping[Any, Any] = checked(_freeze_transforms)
    param_labels: Any = checked(lambda labels, what: labels, text=True)
    _: KW_ONLY
    mask_compatible_extra_args: bool = False

    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = needs_state = False
    warns_of_unused_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if isinstance(self.transforms, Mapping):
            object.__setattr__(self, "param_labels", self._freeze_labels(self.param_labels))
        super().__post_init__()

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def inners(self) -> Mapping[Keys, Pipeline]:
        return {(str(label),): pipeline_of(tx) for label, tx in self.transforms.items()}

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        return {(label,): part for label, (_, part) in self._split(flow).items()}

    def check_stage_state(self, state: Any) -> None:
        matching.check_keys(state, [str(label) for label in self.transforms], "'partition'")

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        parts = self._split(flow)
        for label, (_, part) in parts.items():
            if self.warns_of_unused_labels and flow.leaves and not part.leaves:
                warnings.warn(f"partition: no parameter has the label {label!r}.", stacklevel=5)
        return {label: inner.init(part) for label, (inner, part) in parts.items()}

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        parts = self._split(flow).items()
        return {label: inner.update(part, state[label]) for label, (inner, part) in parts}

    def with_inner_arrears(self, flow: Flow, state: Any, action: Action) -> dict[str, Any]:
        parts = self._split(flow).items()
        return {k: inner.with_arrears(part, state[k], action) for k, (inner, part) in parts}

    def _split(self, flow: Flow) -> dict[str, tuple[Pipeline, Flow]]:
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
        for label, tx in self.transforms.items():
            # A None with no label may stand for a subtree, so every part must know of it.
            part = flow.only({path for path in flow.leaves if labels.get(path, label) == label})
            if self.mask_compatible_extra_args:
                part = dataclasses.replace(part, extra_args=part.own_extra_args())
            parts[str(label)] = pipeline_of(tx), part
        return parts

    def _labels(self, flow: Flow) -> dict[Path, Any]:
        given, reference = self.param_labels, flow.reference
        if not reference:
            return {}
        if isinstance(given, FrozenMap):
            picks = [(k, flow.select(s, f"partition: label {k!r}")) for k, s in given.items()]
            return {path: label for label, paths in reversed(picks) for path in paths}
        tree = given.thaw() if isinstance(given, FrozenTree) else given(reference.tree)
        return spread(tree, reference, "partition: param_labels", whole=flow.params is not None)

    def _is_label(self, candidate: Any) -> bool:
        return isinstance(candidate, Hashable) and candidate in self.transforms

    def _freeze_labels(self, labels: Any) -> Any:
        if isinstance(labels, FrozenMap | FrozenTree):
            return labels
        strangers = [leaf for leaf in jax.tree.leaves(labels) if not self._is_label(leaf)]
        if not strangers:
            return FrozenTree.of(labels)
        if callable(labels):
            return labels
        if isinstance(labels, Mapping) and all(map(self._is_label, labels)):
            what = "partition: the selector for"
            return FrozenMap({k: freeze_selector(s, f"{what} {k!r}") for k, s in labels.items()})
        raise ValueError(
            f"partition: param_labels is neither a tree of labels, since {strangers[0]!r} is not "
            f"one, nor {{label: selector}}. The labels are {list(self.transforms)}."
        )
