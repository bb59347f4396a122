"""``from_torch``, which resumes a PyTorch run from its optimizer's ``state_dict``."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, Schedule, Selector
from gradtx.base.paths import Leaves, Path, quote
from gradtx.base.selectors import FrozenTree
from gradtx.combinators.partition import partition
from gradtx.config.validation import error_location
from gradtx.core.transformation import GradientTransformationExtraArgs, Transform, pipeline_of
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.store import counted_paths
from gradtx.interop.importers.dialects.base import NOTHING
from gradtx.interop.importers.dialects.torch import (
    SCHEDULER_KEYS,
    Torch,
    scheduled_error,
    uses_layout,
)
from gradtx.interop.importers.torch_run import tensors
from gradtx.interop.importers.torch_run.scheduler import convert_scheduler
from gradtx.rule.fields import as_flag
from gradtx.rule.slots import COUNT, LEAF_COUNTS
from gradtx.transforms.elementary import set_to_zero

_Saved = Mapping[Path, Mapping[str, Any]]


def from_torch(
    class_name: str,
    state_dict: Mapping[str, Any],
    params: Params,
    names: Iterable[str],
    *,
    transposed: Selector = None,
    scheduler: Mapping[str, Any] | Schedule | None = None,
    catch_up: bool = False,
) -> tuple[GradientTransformationExtraArgs, OptState]:
    """Converts a PyTorch optimizer's ``state_dict`` to an optimizer and a state, to resume a run.

    The result continues with PyTorch's moments, step counts and learning rate schedule, and
    computes the same updates. It is an ordinary gradtx optimizer, which ``to_config`` can save.
    Several parameter groups become a ``partition`` with the labels ``group_0``, ``group_1`` and so
    on. Parameters that are not in ``names`` are frozen, under the label ``frozen``. gradtx does not
    import torch, so load the checkpoint yourself.

    Args:
        class_name: The class in ``torch.optim``: SGD, Adam, AdamW, SparseAdam, NAdam, RAdam,
            Adamax, RMSprop, Adagrad, Adadelta, Rprop, Adafactor or Muon.
        state_dict: ``optimizer.state_dict()``. Its tensors may be anything that ``np.asarray``
            accepts.
        params: The model's parameters, already converted to a JAX pytree.
        names: For each of the PyTorch optimizer's parameters, in order and group by group, its path
            in ``params``, such as ``"dense/kernel"``.
        transposed: The parameters that PyTorch stores as ``[outputs, inputs, *window]`` and
            ``params`` as ``[*window, inputs, outputs]``: a glob such as Flax's ``"*/kernel"``, a
            list of globs, a pytree of booleans, or a function that returns one. Pass ``False`` if
            there are none. It is required where the saved shapes do not show the layout, as with a
            square matrix.
        scheduler: The run's learning rate scheduler, as
            ``{"class_name": "StepLR", "config": scheduler.state_dict()}``. Where the saved counts
            do not show them, add ``"steps_per_epoch"``, the optimizer steps for each
            ``scheduler.step()``, and ``"step_in_epoch"``, those taken since the last one. For
            ``LambdaLR`` or an unsupported class, add ``"schedule"``: a JAX function from the
            scheduler's step count to the multiplier of the initial learning rate. If that class
            cycles the momentum, add ``"momentum"``, a function from that count to the momentum. If
            the scheduler steps after every batch, you can pass just the multiplier's function.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse.
            SparseAdam is ``lazy`` either way. An optimizer that cannot catch up gets ``densify()``,
            with a warning of the cost.

    Returns:
        ``(tx, state)``. Use ``state`` in place of ``tx.init(params)``.

    Raises:
        ValueError: If the class is not supported, if ``names`` or a tensor's shape does not match
            ``params``, if a layout, the scheduler or its step is needed and not given, or if the
            scheduler does not give the saved learning rate.

    Examples:
        Resume SGD with momentum. With a zero gradient, the update is ``-lr * momentum * buffer``.

        >>> import jax.numpy as jnp, gradtx
        >>> saved = {
        ...     "param_groups": [{"lr": 0.1, "momentum": 0.5, "params": [0]}],
        ...     "state": {0: {"momentum_buffer": [[2.0, 4.0]]}},
        ... }
        >>> params = {"kernel": jnp.ones((2, 1))}
        >>> tx, state = gradtx.from_torch("SGD", saved, params, ["kernel"], transposed="kernel")
        >>> updates, state = tx.update({"kernel": jnp.zeros((2, 1))}, state)
        >>> print(updates["kernel"].ravel())
        [-0.1 -0.2]
    """
    dialect, leaves = Torch(), Leaves(params)
    with error_location("from_torch"):
        kind, groups = dialect.resolve_class(_without_module(class_name)), _groups_of(state_dict)
        ids = [each for group in groups for each in group["params"]]
        paths = tensors.paths_of(names, leaves, len(ids))
        entries = {str(key): entry for key, entry in state_dict["state"].items()}
        saved = {path: entries.get(str(n)) or {} for path, n in zip(paths, ids, strict=True)}
        labels = [n for n, group in enumerate(groups) for _ in group["params"]]
        for path in (
            x
            for x, n in zip(paths, labels, strict=True)
            if kind != "Muon" and groups[n].get("momentum") == 0
        ):
            # A buffer may be left over from when the group had momentum.
            saved[path] = {**saved[path], "momentum_buffer": None}
        group_of = {path: groups[n] for path, n in zip(paths, labels, strict=True)}
        transposed_paths = _transposed_paths(kind, transposed, leaves, saved, group_of)
        steps = max((_step_count(x) for x in saved.values() if "step" in x), default=None)
        schedules = [NOTHING] * len(groups)
        count = steps or 0
        if scheduler is not None:
            with error_location("scheduler"):
                schedules, count = convert_scheduler(scheduler, groups, steps)
        optimizers = []
        for position, (group, around) in enumerate(zip(groups, schedules, strict=True)):
            with error_location(f"group {position}"):
                if scheduler is None and not SCHEDULER_KEYS.isdisjoint(group):
                    raise scheduled_error(group)
                given = {key: x for key, x in group.items() if key not in SCHEDULER_KEYS}
                flags = (
                    _frozen_tree(leaves, {x: x in transposed_paths for x in leaves})
                    if transposed_paths
                    else None
                )
                options = dialect.options(kind, given) | {"transposed": flags}
                catch_up = as_flag(catch_up, "catch_up")
                optimizers.append(dialect.build(kind, options, catch_up, around))
        tx = _partition_by_group(optimizers, dict(zip(paths, labels, strict=True)), leaves)
        state = _restore_state(tx, leaves, saved, transposed_paths, count)
    return tx, state


def _without_module(class_name: object) -> object:
    return class_name.removeprefix("torch.optim.") if isinstance(class_name, str) else class_name


def _groups_of(state_dict: object) -> list[dict[str, Any]]:
    """Returns the parameter groups, with scalar tensors converted to Python numbers."""
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        got = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
        raise ValueError(
            "state_dict must be optimizer.state_dict(), with 'state' and 'param_groups', got "
            f"{got!s:.200}. In a checkpoint it is often under 'optimizer'."
        )

    def plain(value: Any) -> Any:
        return tensors.as_array(value, "an option").item() if hasattr(value, "shape") else value

    return [jax.tree.map(plain, dict(group)) for group in state_dict["param_groups"]]


def _transposed_paths(
    kind: str, transposed: Selector, leaves: Leaves, saved: _Saved, group_of: _Saved
) -> set[Path]:
    def is_unchecked(path: Path) -> bool:
        shape = dtypes.shape_of(leaves[path])
        if _step_count(saved[path]):
            return tensors.hides_layout(saved[path], shape)
        if kind == "Adafactor":
            return len(shape) > 2
        return uses_layout(kind, group_of[path]) and shape != shape[::-1]

    selected = tensors.select_transposed(transposed, leaves, filter(is_unchecked, saved))
    for path in (x for x in saved if kind == "Adafactor" and x in selected):
        if len(dtypes.shape_of(leaves[path])) > 2:
            raise ValueError(
                f"Adafactor factors the last two axes, which transposing {quote(path)} would "
                "change. Keep that leaf in PyTorch's layout."
            )
    return selected


def _step_count(saved: Mapping[str, Any]) -> int:
    """Returns a parameter's step count.

    SGD and Muon save no count. They need to know only whether a step has run, so they get 0 or 1.
    """
    if "step" in saved:
        return int(tensors.as_array(saved["step"], "step"))
    return int(any(x is not None for x in saved.values()))


def _frozen_tree(leaves: Leaves, values: Mapping[Path, bool | str]) -> FrozenTree:
    return FrozenTree(tuple((x, values[x]) for x in sorted(leaves) if leaves[x] is not None))


def _partition_by_group(
    optimizers: list[Transform], groups: Mapping[Path, int], leaves: Leaves
) -> Transform:
    labels = {path: f"group_{n}" for path, n in groups.items()}
    by_label = {f"group_{n}": optimizers[n] for n in sorted(set(groups.values()))}
    if any(dtypes.is_trainable(x) and path not in labels for path, x in leaves.items()):
        by_label["frozen"] = set_to_zero()
    if len(by_label) == 1:
        return next(iter(by_label.values()))
    any_label = list(by_label)[-1]  # Integer leaves need a label too, and any will do.
    return partition(
        by_label, _frozen_tree(leaves, {path: labels.get(path, any_label) for path in leaves})
    )


def _restore_state(
    tx: Transform, leaves: Leaves, saved: _Saved, transposed_paths: Collection[Path], count: int
) -> OptState:
    """Returns a new state of ``tx``, filled with PyTorch's step counts and tensors."""
    fresh = Leaves(tx.init(leaves.tree))
    new: dict[Path, Any] = {}
    used = {(path, "step") for path in saved}
    for part in (x for x in pipeline_of(tx).parts() if isinstance(x.stage, RuleStage)):
        new[*part.keys, COUNT] = count
        slots = {
            name: {x: fresh.get((*part.keys, name, *x)) for x in saved}
            for name in part.stage.value.slots()
        }
        if counted := counted_paths(slots.values()):
            new[*part.keys, LEAF_COUNTS] = [_step_count(saved[path]) for path in counted]
        for name, key in tensors.TORCH_SLOT_NAMES.get(part.stage.stage_name, {}).items():
            for path in (
                x for x in counted if slots[name][x] is not None and _step_count(saved[x])
            ):
                if saved[path].get(key) is None:
                    raise _wrong_class_error(path, saved[path], f"has no {key!r}")
                shape = dtypes.shape_of(leaves[path])
                array = tensors.convert_tensor(
                    saved[path], key, path, shape, path in transposed_paths
                )
                new[*part.keys, name, *path] = array
                used.add((path, key))
    for path, entry in ((path, x) for path, x in saved.items() if _step_count(x)):
        for key in (k for k, x in entry.items() if x is not None and (path, k) not in used):
            raise _wrong_class_error(
                path, entry, f"has {key!r}, which this optimizer would not use"
            )

    def like(value: Any, old: jax.Array) -> jax.Array:
        array = jnp.array(np.reshape(value, old.shape), old.dtype)
        return jax.device_put(array, old.sharding) if old.committed else array

    return fresh.rebuild({**fresh, **{path: like(x, fresh[path]) for path, x in new.items()}})


def _wrong_class_error(path: Path, saved: Mapping[str, Any], fact: str) -> ValueError:
    return ValueError(
        f"the state of {quote(path)} {fact}. It holds {sorted(saved)}: is class_name the class "
        "that saved it?"
    )
