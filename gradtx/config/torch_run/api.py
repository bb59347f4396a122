"""``from_torch``."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import dtypes
from gradtx.aliases import PyTree, Selector
from gradtx.combinators.partition import partition
from gradtx.config.dialects.torch import SCHEDULER_KEYS, Torch, warn_of_scheduler
from gradtx.config.torch_run import tensors
from gradtx.config.torch_run.scheduler import scheduled
from gradtx.config.typed import located
from gradtx.core.spec.fields import as_flag
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.runner import Runner
from gradtx.core.tree.store import counted_paths
from gradtx.paths import Leaves, Path, quote
from gradtx.selectors import FrozenTree, freeze_selector, select
from gradtx.transforms.elementary import set_to_zero

_Saved = Mapping[Path, Mapping[str, Any]]


def from_torch(
    class_name: str,
    state_dict: Mapping[str, Any],
    params: PyTree,
    names: Sequence[str],
    *,
    transposed: Selector = None,
    scheduler: Any = None,
    catch_up: bool = False,
) -> tuple[Any, Any]:
    """The optimizer and the state with which a PyTorch run goes on, with PyTorch's numbers.

    The optimizer is an ordinary one, which ``to_config`` saves. With several groups it is a
    ``partition`` with the labels ``group_0``, ``group_1`` and so on. Leaves that are not in
    ``names`` are frozen, under the label ``frozen``. Nothing here imports torch.

    Args:
        class_name: The class in ``torch.optim``, such as ``"AdamW"``.
        state_dict: ``optimizer.state_dict()``. A tensor is anything that ``np.asarray`` takes.
        params: The model's parameters, already converted.
        names: The slash-joined path of each of the optimizer's parameters, group after group.
        transposed: A selector of the leaves that PyTorch stores as ``[outputs, inputs, *window]``
            and the model as ``[*window, inputs, outputs]``, such as Flax's ``"*/kernel"``.
        scheduler: ``{"class_name": ..., "config": scheduler.state_dict()}``, with
            ``"steps_per_epoch"`` if it does not step after every batch. For ``LambdaLR``, add
            ``"schedule"``, a function from its count to the multiplier, or pass only that.
        catch_up: Whether ``SparseRows`` get the numbers of an ordinary ``nn.Embedding``, whose
            untouched rows go on moving.

    >>> saved = {
    ...     "param_groups": [{"lr": 0.1, "momentum": 0.5, "params": [0]}],
    ...     "state": {0: {"momentum_buffer": [[2.0, 4.0]]}},
    ... }
    >>> params = {"kernel": jnp.zeros((2, 1))}
    >>> tx, state = from_torch("SGD", saved, params, ["kernel"], transposed="kernel")
    >>> print(tx.update(params, state)[0]["kernel"].ravel())
    [-0.1 -0.2]
    """
    dialect, leaves = Torch(), Leaves(params)
    with located("from_torch"):
        kind, groups = dialect.class_named(_bare(class_name)), _groups_of(state_dict)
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
            saved[path] = {**saved[path], "momentum_buffer": None}  # It may be left from earlier.
        turned = set()
        if transposed is not None:
            turned = select(freeze_selector(transposed, "transposed"), leaves, "transposed")
        steps = max((_steps(x) for x in saved.values() if "step" in x), default=None)
        schedules: list[dict[str, Any]] = [{}] * len(groups)
        count = steps or 0
        if scheduler is not None:
            with located("scheduler"):
                schedules, count = scheduled(scheduler, groups, steps)
        optimizers = []
        for position, (group, own) in enumerate(zip(groups, schedules, strict=True)):
            with located(f"group {position}"):
                if scheduler is None:
                    warn_of_scheduler(group)
                given = {key: x for key, x in group.items() if key not in SCHEDULER_KEYS}
                flags = _tree(leaves, {x: x in turned for x in leaves}) if turned else None
                options = dialect.with_schedules(kind, given, own) | {"transposed": flags}
                optimizers.append(dialect.built(kind, options, as_flag(catch_up, "catch_up")))
        tx = _partitioned(optimizers, dict(zip(paths, labels, strict=True)), leaves)
        state = _with_saved(tx, leaves, saved, turned, count)
    tensors.warn_of_square_matrices(paths, leaves, turned)
    return tx, state


def _bare(class_name: Any) -> Any:
    return class_name.removeprefix("torch.optim.") if isinstance(class_name, str) else class_name


def _groups_of(state_dict: Any) -> list[dict[str, Any]]:
    """With plain numbers in place of tensors."""
    if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
        got = list(state_dict) if isinstance(state_dict, Mapping) else type(state_dict).__name__
        raise ValueError(
            "state_dict must be the optimizer's own, with 'state' and 'param_groups', got "
            f"{got!s:.200}. In a checkpoint it is often under 'optimizer'."
        )

    def plain(value: Any) -> Any:
        return tensors.as_array(value, "an option").item() if hasattr(value, "shape") else value

    return [jax.tree.map(plain, dict(group)) for group in state_dict["param_groups"]]


def _steps(saved: Mapping[str, Any]) -> int:
    """SGD and Muon keep no count, and need only know whether there has been a step."""
    if "step" in saved:
        return int(tensors.as_array(saved["step"], "step"))
    return int(any(x is not None for x in saved.values()))


def _tree(leaves: Leaves, values: Mapping[Path, Any]) -> FrozenTree:
    return FrozenTree(tuple((x, values[x]) for x in sorted(leaves) if leaves[x] is not None))


def _partitioned(optimizers: list[Transform], groups: Mapping[Path, int], leaves: Leaves) -> Any:
    labels = {path: f"group_{n}" for path, n in groups.items()}
    by_label = {f"group_{n}": optimizers[n] for n in sorted(set(groups.values()))}
    if any(dtypes.is_trainable(x) and path not in labels for path, x in leaves.items()):
        by_label["frozen"] = set_to_zero()
    if len(by_label) == 1:
        return next(iter(by_label.values()))
    other = list(by_label)[-1]  # Integer leaves need a label too, and any will do.
    return partition(by_label, _tree(leaves, {path: labels.get(path, other) for path in leaves}))


def _with_saved(
    tx: Transform, leaves: Leaves, saved: _Saved, turned: Collection[Path], count: int
) -> Any:
    fresh = Leaves(tx.init(leaves.tree))
    new: dict[Path, Any] = {}
    used = {(path, "step") for path in saved}
    for part in (x for x in pipeline_of(tx).parts() if isinstance(x.stage, Runner)):
        new[*part.keys, COUNT] = count
        slots = {
            name: {x: fresh.get((*part.keys, name, *x)) for x in saved}
            for name in part.stage.value.slots()
        }
        if counted := counted_paths(slots.values()):
            new[*part.keys, LEAF_COUNTS] = [_steps(saved[path]) for path in counted]
        for name, key in tensors.SOURCES.get(part.stage.stage_name, {}).items():
            for path in (x for x in counted if slots[name][x] is not None and _steps(saved[x])):
                if saved[path].get(key) is None:
                    raise _other_class(path, saved[path], f"has no {key!r}")
                shape = dtypes.shape_of(leaves[path])
                array = tensors.fitted(saved[path], key, path, shape, path in turned)
                new[*part.keys, name, *path] = array
                used.add((path, key))
    for path, entry in ((path, x) for path, x in saved.items() if _steps(x)):
        for key in (k for k, x in entry.items() if x is not None and (path, k) not in used):
            raise _other_class(path, entry, f"has {key!r}, which this optimizer would not use")

    def like(value: Any, old: jax.Array) -> jax.Array:
        array = jnp.array(np.reshape(value, old.shape), old.dtype)
        return jax.device_put(array, old.sharding) if old.committed else array

    return fresh.rebuild({**fresh, **{path: like(x, fresh[path]) for path, x in new.items()}})


def _other_class(path: Path, saved: Mapping[str, Any], fact: str) -> ValueError:
    return ValueError(
        f"the state of {quote(path)} {fact}. It holds {sorted(saved)}: is class_name the class "
        "that saved it?"
    )
