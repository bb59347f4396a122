"""Converting the ways in which other tools write an object into gradtx's layout.

Hydra names a class with ``_target_``, torchtune with ``_component_``, Lightning with
``class_path``, mmengine and DeepSpeed with ``type``, and others with ``name`` beside ``args``. Each
is converted to the "envelope" that the readers expect: ``{"class_name": ..., "config": {...}}``.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradtx.config import registry
from gradtx.config.validation import unique_dict

_NAME_KEYS = "class_name", "className", "_target_", "_component_", "class_path", "type"
_ARGUMENT_KEYS = {
    "class_path": ("init_args", "dict_kwargs"),
    "type": ("params", "args"),
    "name": ("args",),
}
_TOOL_KEYS = "_partial_", "_convert_", "_recursive_", "_scope_", "_delete_"
# mmengine gives the plain name to the class of Hugging Face's transformers.
_MMENGINE_CLASSES = {"adafactor": "TransformersAdafactor", "torchadafactor": "Adafactor"}
_DIALECT_OF_MODULE = {
    r"torch\.optim(\.\w+)*": "torch",
    r"(optax|gradtx)(\.\w+)*": "gradtx",
    r"((tf|tensorflow)\.)?(tf_)?keras(\.\w+)*": "keras",
    r"(tf|tensorflow)(\.\w+)*": "tensorflow",
}


class ClassNode(NamedTuple):
    """A node of a config that names a class.

    Attributes:
        name: The class's name, without its module.
        module: The dotted prefix of the name, or ``""``.
        dialect: The dialect that the module or the layout implies, if any.
        node: The node itself, with the class's arguments.
        key: The key that holds the name.
    """

    name: str
    module: str
    dialect: str | None
    node: Mapping[str, Any]
    key: str

    @property
    def is_envelope(self) -> bool:
        return "class_name" in self.node or "className" in self.node

    @property
    def argument_keys(self) -> list[str]:
        """The keys under which the node has its arguments, if they are not beside the name."""
        keys = ("config",) if self.is_envelope else _ARGUMENT_KEYS.get(self.key, ())
        return [key for key in keys if isinstance(self.node.get(key, 0), Mapping | None)]

    @property
    def arguments(self) -> dict[str, Any]:
        skipped = self.key, *self.argument_keys, *_TOOL_KEYS
        found = [(key, value) for key, value in self.node.items() if key not in skipped]
        found += [pair for key in self.argument_keys for pair in (self.node[key] or {}).items()]
        return unique_dict(found)


def class_node(node: object) -> ClassNode | None:
    """Returns the class that a node names, or ``None`` if it names none."""
    if not isinstance(node, Mapping):
        return None
    keys = (*_NAME_KEYS, "name") if isinstance(node.get("args", 0), Mapping | None) else _NAME_KEYS
    key = next((x for x in keys if isinstance(node.get(x), str)), None)
    if key is None:
        return None
    module, _, name = (
        ("", "", node[key]) if node[key] in registry.known() else node[key].rpartition(".")
    )
    stated_module = module or str(node.get("module") or "")
    dialect = next(
        (x for pattern, x in _DIALECT_OF_MODULE.items() if re.fullmatch(pattern, stated_module)),
        None,
    )
    if key == "type" and not module:
        dialect = "deepspeed" if isinstance(node.get("params"), Mapping) else None
        dialect = dialect or ("torch" if node.keys() & {"lr"} else None)
        if dialect != "deepspeed" and "args" not in node and name.lower() in _MMENGINE_CLASSES:
            name, dialect = _MMENGINE_CLASSES[name.lower()], "torch"
    return ClassNode(name, module, dialect, node, key)


def to_envelope(found: ClassNode) -> dict[str, Any]:
    """Rewrites the node as an envelope.

    Classes are looked up without their module, so an unknown module is an error:
    ``transformers.AdamW`` must not be read as the ``AdamW`` of PyTorch.
    """
    node = found.node
    if found.module and found.dialect is None:
        raise ValueError(
            f"unknown class: {found.module}.{found.name} is not supported. gradtx reads its own "
            "classes and those of torch.optim, Keras and optax. If this class computes the same "
            "updates as one of those, write that class's name."
        )
    if found.is_envelope:
        envelope = {**node, found.key: found.name}
        if ".legacy" in (found.module or str(node.get("module"))):
            envelope["config"] = {"is_legacy_optimizer": True, **(node.get("config") or {})}
        return envelope
    options = found.arguments
    if ".legacy" in found.module:
        options.setdefault("is_legacy_optimizer", True)
    options = {name: _convert_nested(value) for name, value in options.items()}
    return {"class_name": found.name, "config": _name_positional_arguments(found, options)}


def _convert_nested(value: object) -> object:
    """Converts the objects inside an argument, such as a schedule or the stages of a chain."""
    if isinstance(value, list | tuple):
        return [_convert_nested(each) for each in value]
    if not isinstance(value, Mapping):
        return value
    found = class_node(value)
    if found and found.module and not found.is_envelope:
        return to_envelope(found)
    return {key: _convert_nested(each) for key, each in value.items()}


def _name_positional_arguments(found: ClassNode, options: dict[str, Any]) -> dict[str, Any]:
    """Replaces Hydra's positional ``_args_`` with keyword arguments."""
    if found.dialect != "gradtx" or "_args_" not in options:
        return options
    given = options.pop("_args_")
    if found.name in ("chain", "named_chain"):
        return {**options, "transforms": given}
    kind = registry.known()[registry.look_up(found.name, registry.known(), "unknown class")]
    return dict(inspect.signature(kind).bind_partial(*given, **options).arguments)
