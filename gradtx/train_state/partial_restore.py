"""Noticing that a checkpoint gave a ``TrainState`` its step, and nothing else.

``flax.training.checkpoints`` and orbax's partial restore keep whatever a checkpoint lacks. All that
one of Flax's ``TrainState`` has in common with ours is ``step``, so a run would seem to resume.
"""

import weakref
from typing import Any, cast

import jax
import numpy as np

from gradtx.rule.slots import COUNT
from gradtx.sparse.indexing import is_concrete
from gradtx.train_state.plan import OPTIMIZER, WEIGHTS, Stored


class Flattened:
    """Remembers the step that went with a state's arrays when it was last taken apart."""

    def __init__(self, step: Any, stored: Stored) -> None:
        self._ends = list(map(weakref.ref, _ends(stored)))
        is_known = self._ends and isinstance(step, jax.Array) and _is_a_number(step)
        self._step: Any = step if is_known else None

    def check(self, step: Any, stored: Stored) -> None:
        if self._step is None or step is self._step or not _is_a_number(step):
            return
        is_kept = [id(ref()) for ref in self._ends] == list(map(id, _ends(stored)))
        if is_kept and not self._step.is_deleted() and np.asarray(step) != np.asarray(self._step):
            raise ValueError(
                "this TrainState got a new step, but not the weights or the optimizer's state, as "
                "when a checkpoint of Flax's TrainState is restored into it.\n  Restore that into "
                "Flax's class, and call gradtx.TrainState.create(params=old.params, "
                "opt_state=old.opt_state, step=old.step, tx=tx). To set only the step, use replace."
            )


def _is_a_number(step: Any) -> bool:
    return (
        isinstance(step, int | np.generic | np.ndarray | jax.Array)
        and is_concrete(step)
        and not np.ndim(step)
    )


def _ends(stored: Stored) -> list[jax.Array]:
    """Returns one array of the weights and one of the optimizer's counts, if they are at hand."""
    groups = [stored.get(key) for key in (WEIGHTS, OPTIMIZER)] if isinstance(stored, dict) else []
    if not (groups and all(isinstance(x, dict) for x in groups)):
        return []
    weights, slots = cast(list[dict[str, Any]], groups)
    counts = (x for key, x in slots.items() if key.endswith(COUNT))
    firsts = jax.tree.leaves([next(iter(weights.values()), None), next(counts, None)])
    return firsts if all(isinstance(x, jax.Array) and is_concrete(x) for x in firsts) else []
