"""Finding the optimizer in a file that describes a whole model or training run."""

import re
from collections.abc import Iterator, Mapping

from gradtx.base.paths import Path, join
from gradtx.config import registry
from gradtx.core.transformation import Transform
from gradtx.interop.importers import layouts
from gradtx.interop.importers.dialects import DIALECTS
from gradtx.interop.importers.run_file.document import children, get, has
from gradtx.optimizers.recipe import Optimizer
from gradtx.rule.value import Value

_OPTIMIZER_KEY = re.compile(r"(.*_)?(optimi[sz]er(_config)?|optim|opt|tx)", re.I)
_DIALECT_OF_KEY = {"compile_config": "keras", "training_config": "keras", "trainingConfig": "tfjs"}


def find_optimizer(document: object, block: Path) -> Path:
    """Returns the location of the one optimizer in ``block``, or ``block`` if none is found."""
    if not has(document, block):
        choices = _suggest_locations(list(_optimizer_locations(document, ())))
        raise ValueError(f"there is nothing at {join(block)!r}. {choices}")
    locations = list(_optimizer_locations(node := get(document, block), block))
    if len(locations) > 1:
        raise ValueError(
            f"the file has {len(locations)} optimizers. {_suggest_locations(locations)} That "
            "imports the one block, without any scheduler, clipping or accumulation around it."
        )
    if not locations and isinstance(node, Mapping) and not layouts.class_node(node):
        raise ValueError(
            f"no optimizer was found among the keys {list(node)}. One names its class, as in "
            '{"class_name": ..., "config": {...}}, or with _target_, class_path or type. If the '
            "run's code builds it, write that dict yourself, and pass it to from_config."
        )
    return locations[0] if locations else block


def dialect_at(location: Path) -> str | None:
    """Returns the framework whose saved models keep their optimizer at this location, if any."""
    return next((_DIALECT_OF_KEY[key] for key in location if key in _DIALECT_OF_KEY), None)


def keras_version(document: object, location: Path) -> object:
    """Returns the version of Keras that saved the model around this location, or ``None``."""
    versions = (get(document, (*location[:n], "keras_version")) for n in range(len(location)))
    return next(filter(None, versions), None)


def _suggest_locations(locations: list[Path]) -> str:
    choices = ", ".join(f"at={join(location)!r}" for location in locations)
    return f"Pick one with {choices}." if locations else "No optimizer was found."


def _optimizer_locations(node: object, location: Path) -> Iterator[Path]:
    has_optimizer_key = bool(location and _OPTIMIZER_KEY.fullmatch(location[-1]))
    found = layouts.class_node(node)
    if (found and _is_optimizer(found, location)) or (
        isinstance(node, str)
        and has_optimizer_key
        and (dialect_at(location) or node.startswith(("torch.optim.", "optax.")))
    ):
        yield location
        return
    inner = [
        x
        for key, each in children(node).items()
        for x in _optimizer_locations(each, (*location, key))
    ]
    # An unknown class under an optimizer's key counts too, so that the error can name the class.
    # If it wraps a known optimizer, only the inner one counts.
    yield from inner or [location] * bool(found and has_optimizer_key and "Hook" not in found.name)


def _is_optimizer(found: layouts.ClassNode, location: Path) -> bool:
    name = found.name.lower().rpartition(">")[2]
    registered = next((x for key, x in registry.known().items() if key.lower() == name), None)
    if not location and registered is not None:
        return True
    if found.dialect == "gradtx" or "format_version" in found.node:
        is_value = isinstance(registered, type) and issubclass(registered, Value)
        return registered is not None and (not is_value or issubclass(registered, Transform))
    if (
        isinstance(registered, type)
        and (issubclass(registered, Optimizer) or name == "chain")
        and not found.module
    ):
        return name != "chain" or found.is_envelope
    classes = (x for each in DIALECTS.values() for x in (*each.defaults, *each.unsupported))
    return name in map(str.lower, classes)
