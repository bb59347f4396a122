"""``to_config``, ``from_config`` and ``load_config``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gradtx import containers
from gradtx.config import files, reading, registry, writing
from gradtx.config.dialects import DIALECTS
from gradtx.config.typed import check_size, located
from gradtx.core.foreign import as_transform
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


def from_config(config: Mapping[str, Any], dialect: str = "gradtx") -> Any:
    """The optimizer that a config describes. It only looks names up, and runs none of the config.

    Args:
        config: ``{"class_name": ..., "config": {...}}``. Omitted keys take their defaults. The
            containers of OmegaConf and ml_collections may stand for dicts and lists.
        dialect: Who wrote it: ``"gradtx"``, ``"torch"``, ``"keras"``, ``"tensorflow"``, ``"tfjs"``
            or ``"bigdl"``. The result gives that framework's numbers.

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
    return reading.read(config) if dialect == "gradtx" else DIALECTS[dialect].read(config)


def load_config(path: str | os.PathLike[str], dialect: str = "gradtx") -> Any:
    """``from_config`` of a JSON, TOML or YAML file. YAML needs PyYAML.

    Files of more than 4 MB or 64 levels, with aliases expanded, are refused.
    """
    dialect = _dialect(dialect)
    with located(os.fspath(path)):
        return from_config(files.parse(Path(path)), dialect)


def _dialect(name: Any) -> str:
    return registry.look_up(name, ["gradtx", *DIALECTS], "unknown dialect")
