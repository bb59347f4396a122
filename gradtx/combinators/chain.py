"""``chain``."""

from collections.abc import Sequence
from typing import Any

from gradtx.core.foreign import as_transform
from gradtx.core.transformation import Stage, Transform
from gradtx.transforms.scale import identity


class chain(Transform):
    """Applies transformations in order, optax's included.

    The state has one entry for each stage, under its name, however the chains are nested. A name
    that repeats is numbered, and a stage that is not gradtx's own is called ``custom``.

    >>> import gradtx
    >>> tx = chain(gradtx.scale(2.0), gradtx.sgd(0.1, 0.9), gradtx.scale(0.5))
    >>> list(tx.init(0.0))
    ['scale', 'scale_2', 'scale_by_learning_rate', 'trace']
    """

    transforms: tuple[Transform, ...]

    def __init__(self, *args: Any) -> None:
        links = (as_transform(tx, f"chain: argument {n}") for n, tx in enumerate(args, start=1))
        object.__setattr__(self, "transforms", tuple(links))
        self.__post_init__()

    def stages(self) -> Sequence[Stage]:
        return [stage for tx in self.transforms for stage in tx.stages()] or [identity()]

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.transforms))})"
