"""Applying a transformation to only some of the parameters."""

import dataclasses
from dataclasses import KW_ONLY

from gradtx.base.aliases import Selector, TransformationLike
from gradtx.base.paths import Path
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.foreign import as_member
from gradtx.engine.flow import Flow
from gradtx.rule.fields import checked, selector
from gradtx.rule.idle import Idle


class masked(Wrapper):
    """Applies a transformation to some parameters, and passes the other updates through.

    Use it to limit one stage of a chain, such as clipping, to part of a model. It does not freeze
    the other parameters. If ``inner`` is a whole optimizer and no other stage takes them, their raw
    gradients would be added to the weights, so ``update`` raises an error. To freeze parameters,
    use ``selective_transform``. To give them another optimizer, use ``partition``. Inside
    ``optax.chain``, where gradtx cannot see the other stages, wrap this one in ``as_optax``.

    Sparse gradients: the step is sparse for the other leaves, and as sparse as that of ``inner``
    for the selected ones. Beside a stage that catches up, ``inner`` may only scale the updates, or
    clip them before that stage.

    Args:
        inner: The transformation. It keeps state only for the selected parameters.
        mask: The parameters to transform: a glob such as ``"*/kernel"``, a list of globs, a pytree
            of booleans, or a function that returns one.
        mask_compatible_extra_args: Whether keyword arguments of ``update`` that have the structure
            of the gradients are masked too before they reach ``inner``.

    Examples:
        Clip the gradient of the kernel, but not that of the bias.

        >>> import gradtx
        >>> grads = {"dense": {"kernel": 5.0, "bias": 5.0}}
        >>> tx = gradtx.masked(gradtx.clip(1.0), "*/kernel")
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(updates["dense"]["kernel"], updates["dense"]["bias"])
        1.0 5.0
    """

    inner: TransformationLike = checked(as_member)
    mask: Selector = selector()
    _: KW_ONLY
    mask_compatible_extra_args: bool = False

    when_idle = Idle._DELEGATES
    reads_gradients = reads_updates = needs_state = False
    passes_other_leaves = hands_idle_rows_on = True

    def inner_flow(self, flow: Flow) -> Flow:
        part = flow.part(flow.select(self.mask, "masked: mask"))
        if self.mask_compatible_extra_args:
            return dataclasses.replace(part, extra_args=part.own_extra_args())
        return part


class selective_transform(Wrapper):
    """Freezes some parameters, and trains the others with an optimizer.

    Use it for fine-tuning. A frozen parameter gets a zero update, is not decayed, and has no
    optimizer state. Its gradient counts in no norm, such as that of ``clip_by_global_norm``. All
    of this holds for the stages before and after this wrapper too, except that they keep state.

    Sparse gradients: the step is as sparse as that of ``optimizer``. To catch up, put the whole
    chain inside this wrapper.

    Args:
        optimizer: The optimizer of the parameters that are not frozen.
        freeze_mask: The parameters to freeze: a glob such as ``"*/kernel"``, a list of globs, a
            pytree of booleans, or a function that returns one.

    Examples:
        Train only the head. The encoder's large gradient does not count in the clipping.

        >>> import gradtx
        >>> optimizer = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> tx = gradtx.selective_transform(optimizer, freeze_mask="encoder")
        >>> params, grads = {"encoder": 1.0, "head": 1.0}, {"encoder": 100.0, "head": 0.5}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(updates["encoder"], updates["head"])
        0.0 -0.25
    """

    optimizer: TransformationLike = checked(as_member)
    _: KW_ONLY
    freeze_mask: Selector = selector()

    inner_field = "optimizer"
    reads_gradients = reads_updates = needs_state = False
    freezes = hands_idle_rows_on = True

    def frozen_by(self, flow: Flow) -> set[Path]:
        return (flow.leaves.keys() - self.inner_flow(flow).leaves.keys()) | super().frozen_by(flow)

    def inner_flow(self, flow: Flow) -> Flow:
        what = "selective_transform: freeze_mask"
        return flow.only(flow.leaves.keys() - flow.select(self.freeze_mask, what))
