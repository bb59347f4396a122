"""How other tools write an object into a config, and how that becomes gradtx's envelope."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradtx.config import registry

_NAME_KEYS = "class_name", "className", "_target_", "_component_", "class_path", "type"
_OF_HYDRA = "_partial_", "_convert_", "_recursive_"
_PACKAGES = {
    r"torch\.optim(\.\w+)*": "torch",
    r"(optax|gradtx)(\.\w+)*": "gradtx",
    r"((tf|tensorflow)\.)?(tf_)?keras(\.\w+)*": "keras",
    r"(tf|tensorflow)(\.\w+)*": "tensorflow",
}


class Written(NamedTuple):
    """An object as a file has it.

    Attributes:
        name: Its class, without the module.
        module: What came before that.
        dialect: The one that the module or the layout shows, if either does.
    """

    name: str
    module: str
    dialect: str | None
    node: Mapping[str, Any]

    @property
    def is_envelope(self) -> bool:
        return "class_name" in self.node or "className" in self.node


def written(node: Any) -> Written | None:
    """``None`` unless the node names a class."""
    if not isinstance(node, Mapping):
        return None
    key = next((x for x in _NAME_KEYS if isinstance(node.get(x), str)), None)
    if key is None:
        return None
    module, _, name = (
        ("", "", node[key]) if node[key] in registry.known() else node[key].rpartition(".")
    )
    stated = module or str(node.get("module") or "")
    dialect = next((x for pattern, x in _PACKAGES.items() if re.fullmatch(pattern, stated)), None)
    if key == "type" and not module:
        dialect = "deepspeed" if isinstance(node.get("params"), Mapping) else None
        dialect = dialect or ("torch" if node.keys() & {"lr"} else None)
    return Written(name, module, dialect, node)


def as_envelope(found: Written) -> dict[str, Any]:
    """Classes are only looked up by their last name, so the module must be one that is known."""
    node = found.node
    if found.module and found.dialect is None:
        raise ValueError(
            f"unknown class: {found.module}.{found.name} is not supported. gradtx reads its own "
            "classes, and torch.optim's, Keras's and optax's. If it has the numbers of one of "
            "those, write that name."
        )
    key = next(x for x in _NAME_KEYS if isinstance(node.get(x), str))
    if found.is_envelope:
        envelope = {**node, key: found.name}
        if ".legacy" in (found.module or str(node.get("module"))):
            envelope["config"] = {"is_legacy_optimizer": True, **(node.get("config") or {})}
        return envelope
    options: dict[str, Any] = {}
    holders = {"class_path": ("init_args", "dict_kwargs"), "type": ("params",)}.get(key, ())
    for name, value in node.items():
        if name in holders and isinstance(value, Mapping | None):
            options |= value or {}
        elif name not in (key, *_OF_HYDRA, "_scope_", "_delete_"):
            options[name] = value
    if ".legacy" in found.module:
        options.setdefault("is_legacy_optimizer", True)
    options = {name: _nested(value) for name, value in options.items()}
    return {"class_name": found.name, "config": _by_name(found, options)}


def _nested(value: Any) -> Any:
    """Schedules, and the stages of a chain."""
    if isinstance(value, list | tuple):
        return [_nested(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    found = written(value)
    if found and found.module and not found.is_envelope:
        return as_envelope(found)
    return {key: _nested(each) for key, each in value.items()}


def _by_name(found: Written, options: dict[str, Any]) -> dict[str, Any]:
    """With Hydra's positional arguments under their names."""
    if found.dialect != "gradtx" or "_args_" not in options:
        return options
    given = options.pop("_args_")
    if found.name in ("chain", "named_chain"):
        return {**options, "transforms": given}
    kind = registry.known()[registry.look_up(found.name, registry.known(), "unknown class")]
    return dict(inspect.signature(kind).bind_partial(*given, **options).arguments)
