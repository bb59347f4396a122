"""``to_config``, ``from_config`` and ``load_config``."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradtx import containers
from gradtx.combinators.chain import chain
from gradtx.config import files, finding, idle_rows, layouts, reading, registry, writing
from gradtx.config.dialects import DIALECTS
from gradtx.config.typed import check_size, located
from gradtx.core.foreign import as_transform
from gradtx.core.spec.fields import as_flag
from gradtx.paths import join
from gradtx.state.hyperparams import with_live_values


def to_config(tx: Any, state: Any = None, *, dialect: str = "gradtx") -> dict[str, Any]:
    """An optimizer or a schedule as data for ``json.dump``. ``from_config`` gives an equal one.

    Args:
        state: If given, the config has the values that ``set_hyperparams`` has put in force.
        dialect: Another framework to write the config of. It is an error unless that gives the same
            numbers on dense gradients.

    >>> import gradtx
    >>> to_config(gradtx.sgd(0.1, 0.9))
    {'format_version': 1, 'class_name': 'sgd', 'config': {'learning_rate': 0.1, 'momentum': 0.9}}
    """
    dialect = _dialect(dialect)
    if state is not None:
        tx = with_live_values(tx, state)
    if dialect != "gradtx":
        return DIALECTS[dialect].write(as_transform(tx, "to_config: tx"))
    if isinstance(tx, type) or not (callable(tx) and registry.name_of(type(tx))):
        tx = as_transform(tx, "to_config: tx")
    config = {reading.VERSION_KEY: reading.VERSION, **writing.encode(tx, "")}
    if (twin := reading.read(config)) != tx:
        raise TypeError(
            f"to_config cannot save {tx!r}, which would come back as {twin!r}. The fields of a "
            "class of your own must be numbers, strings, tuples, dicts or registered values."
        )
    return config


def from_config(
    config: Mapping[str, Any], dialect: str = "gradtx", *, catch_up: bool = False
) -> Any:
    """The optimizer that a config describes. It only looks names up, and runs none of the config.

    Args:
        config: ``{"class_name": ..., "config": {...}}``. Omitted keys take their defaults. The
            layouts of Hydra, torchtune, Lightning, mmengine and DeepSpeed are read too. The
            containers of OmegaConf and ml_collections may stand for dicts and lists.
        dialect: Who wrote it: ``"gradtx"``, ``"torch"``, ``"keras"``, ``"tensorflow"``, ``"tfjs"``,
            ``"bigdl"`` or ``"deepspeed"``. The result gives that framework's numbers.
        catch_up: Whether ``SparseRows`` get the numbers of dense gradients, at the cost of the rows
            touched. An optimizer that cannot catch up gets ``densify()``, with a warning.

    >>> from_config({"class_name": "SGD", "config": {"lr": "1e-2", "momentum": 0.9}}, "torch")
    chain(sgd(learning_rate=0.01, momentum=0.9))
    """
    dialect = _dialect(dialect)
    check_size(config)
    if not isinstance(config := containers.plain(config), Mapping):
        advice = " To read a file, use load_config." * isinstance(config, str | os.PathLike)
        raise TypeError(
            'a config must be a dict {"class_name": ..., "config": {...}}, got '
            f"{repr(config)[:80]}.{advice}"
        )
    check_size(config)
    return _read(config, dialect, as_flag(catch_up, "catch_up"), None)


def load_config(
    path: str | os.PathLike[str],
    dialect: str = "gradtx",
    *,
    at: str | None = None,
    catch_up: bool = False,
) -> Any:
    """``from_config`` of the optimizer in a JSON, TOML or YAML file. YAML needs PyYAML.

    The file may hold more: a TensorFlow.js ``model.json``, a Keras model's config, or the config
    of a Hydra, torchtune, Lightning, mmengine or DeepSpeed run. If it has a scheduler or clipping
    outside the optimizer, there is a warning. Files of more than 4 MB or 64 levels, with aliases
    expanded, are refused.

    Args:
        at: The slash-joined place of the optimizer, where the file has several.
    """
    dialect, catch_up = _dialect(dialect), as_flag(catch_up, "catch_up")
    with located(os.fspath(path)):
        check_size(document := files.parse(Path(path)))
        place, node = finding.optimizer_in(document, at)
        with located(join(place)):
            if not isinstance(node, Mapping):
                return from_config(node, dialect)
            check_size(node)
            return _read(node, dialect, catch_up, finding.saved_by(place))


def _read(config: Mapping[str, Any], dialect: str, catch_up: bool, source: str | None) -> Any:
    """``source`` is the dialect that the config's place in its file shows, if any."""
    if found := layouts.written(config):
        if (source := source or found.dialect) not in (None, dialect):
            raise ValueError(f"this optimizer is {source}'s. Pass dialect={source!r}.")
        config = layouts.as_envelope(found)
    try:
        return _in_dialect(config, dialect, catch_up)
    except (TypeError, ValueError) as error:
        is_unknown = "unknown" in str(error) or "a config must be" in str(error)
        others = [
            x for x in ("gradtx", *DIALECTS) if is_unknown and not source and _reads(config, x)
        ]
        if not others:
            raise
        choices = " or ".join(f"dialect={x!r}" for x in others)
        raise type(error)(f"{error} If another framework wrote it, pass {choices}.") from None


def _in_dialect(config: Mapping[str, Any], dialect: str, catch_up: bool) -> Any:
    if dialect != "gradtx":
        return DIALECTS[dialect].read(config, catch_up)
    tx = reading.read(config)
    if not catch_up:
        return tx
    links = (
        tx.transforms if isinstance(tx, chain) else [as_transform(tx, "with catch_up, a config")]
    )
    new = idle_rows.caught_up(links, type(tx).__name__)
    return chain(*new) if isinstance(tx, chain) or len(new) != 1 else new[0]


def _reads(config: Mapping[str, Any], dialect: str) -> bool:
    with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
        return _in_dialect(config, dialect, False) is not None
    return False


def _dialect(name: Any) -> str:
    return registry.look_up(name, ["gradtx", *DIALECTS], "unknown dialect")
