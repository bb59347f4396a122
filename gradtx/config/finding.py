"""Finding the optimizer in a file that describes a whole model or run."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from gradtx.config import layouts, registry
from gradtx.config.dialects import DIALECTS
from gradtx.config.typed import MAX_DEPTH
from gradtx.core.spec.value import Value
from gradtx.core.transformation import Transform
from gradtx.optimizers.recipe import Optimizer
from gradtx.paths import Path, join

_OPTIMIZER_KEY = re.compile(r"(.*_)?(optimi[sz]er(_config)?|optim|opt|tx)", re.I)
_SCHEDULER_KEY = re.compile(
    r".*schedule.*|lr_config|lr_policy|(num_)?warmup_(steps|ratio|epochs)", re.I
)
_SCHEDULER_CLASS = re.compile(r"[Ss]chedule|LR$|LROnPlateau|WarmRestarts")
# Each changes the numbers, unless it has a value like this one.
_SETTINGS = {
    **dict.fromkeys(("paramwise_cfg", "clip_grad", "grad_clip", "clip_grad_norm"), 0),
    **dict.fromkeys(("gradient_clipping", "gradient_clip_val", "max_grad_norm"), 0),
    **dict.fromkeys(("accumulative_counts", "accumulate_grad_batches"), 1),
    **dict.fromkeys(("_base_", "constructor", "auto_scale_lr"), 0),
    "gradient_accumulation_steps": 1,
}
_SAVED_BY = {"compile_config": "keras", "training_config": "keras", "trainingConfig": "tfjs"}
_REFERENCE = re.compile(r"\$\{(\.*)([\w.-]+)\}")


def optimizer_in(document: Any, at: str | None) -> tuple[Path, Any]:
    """Its place and its node. Where there is none to be found, the whole document."""
    places = list(_optimizers(document, ()))
    if at is not None:
        if not isinstance(at, str):
            raise TypeError(
                f"at must be a slash-joined place, such as 'model/optimizer', got {at!r}."
            )
        place = tuple(key for key in at.split("/") if key)
        if not _has(document, place):
            raise ValueError(f"there is nothing at {at!r}. {_listed(places)}")
        places = list(_optimizers(_get(document, place), place)) or [place]
    if len(places) > 1:
        raise ValueError(f"it has {len(places)} optimizers. {_listed(places)}")
    place = places[0] if places else ()
    node = _resolved(_get(document, place), place, document, 0)
    _warn_of_the_rest(document, place)
    return place, {"class_name": node} if isinstance(node, str) and place else node


def saved_by(place: Path) -> str | None:
    """The dialect of a saved model that keeps its optimizer there."""
    return next((_SAVED_BY[key] for key in place if key in _SAVED_BY), None)


def _listed(places: list[Path]) -> str:
    choices = ", ".join(f"at={join(place)!r}" for place in places)
    return f"Pick one with {choices}." if places else "No optimizer was found in it."


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, Mapping):
        return {str(key): value for key, value in node.items()}
    return {str(n): x for n, x in enumerate(node)} if isinstance(node, list | tuple) else {}


def _has(node: Any, place: Path) -> bool:
    return not place or (place[0] in (own := _children(node)) and _has(own[place[0]], place[1:]))


def _get(node: Any, place: Path) -> Any:
    return _get(_children(node)[place[0]], place[1:]) if place else node


def _optimizers(node: Any, place: Path) -> Iterator[Path]:
    is_under_its_key = bool(place and _OPTIMIZER_KEY.fullmatch(place[-1]))
    found = layouts.written(node)
    if (found and _is_optimizer(found, place)) or (
        isinstance(node, str)
        and is_under_its_key
        and (saved_by(place) or node.startswith(("torch.optim.", "optax.")))
    ):
        yield place
        return
    inner = [x for key, each in _children(node).items() for x in _optimizers(each, (*place, key))]
    # An unknown class is taken too, so that its error names it. One that wraps another is not.
    yield from inner or [place] * bool(found and is_under_its_key)


def _is_optimizer(found: layouts.Written, place: Path) -> bool:
    name = found.name.lower().rpartition(">")[2]
    own = next((x for key, x in registry.known().items() if key.lower() == name), None)
    if not place and own is not None:
        return True
    if found.dialect == "gradtx" or "format_version" in found.node:
        is_value = isinstance(own, type) and issubclass(own, Value)
        return own is not None and (not is_value or issubclass(own, Transform))
    if (
        isinstance(own, type)
        and (issubclass(own, Optimizer) or name == "chain")
        and not found.module
    ):
        return name != "chain" or found.is_envelope
    classes = (x for each in DIALECTS.values() for x in (*each.defaults, *each.unsupported))
    return name in map(str.lower, classes)


def _resolved(node: Any, place: Path, document: Any, depth: int) -> Any:
    """With the plain references of OmegaConf, such as ``${train.lr}``, looked up."""
    if isinstance(node, Mapping):
        return {k: _resolved(x, (*place, str(k)), document, depth) for k, x in node.items()}
    if isinstance(node, list):
        return [_resolved(x, (*place, str(n)), document, depth) for n, x in enumerate(node)]
    if not (isinstance(node, str) and (node == "???" or node.startswith("${"))):
        return node
    if (match := _REFERENCE.fullmatch(node)) and depth < MAX_DEPTH:
        target = (*(place[: -len(match[1])] if match[1] else ()), *match[2].split("."))
        if _has(document, target):
            value = _get(document, target)
            # Only a plain value may refer on, so that no file grows without bound.
            return (
                _resolved(value, target, document, depth + 1) if isinstance(value, str) else value
            )
    raise ValueError(
        f"{join(place)} is {node!r}, which gradtx does not resolve. Write the value, "
        "or compose the config and pass its optimizer to from_config."
    )


def _changes_the_numbers(key: str, value: Any, parent: Any) -> bool:
    if key == "defaults":  # Hydra merges another file's optimizer into this one's.
        return "optim" in str(value)
    if key == "train_batch_size":  # DeepSpeed accumulates, unless devices make up the difference.
        return value != parent.get("train_micro_batch_size_per_gpu", value)
    if (found := layouts.written(value)) and _SCHEDULER_CLASS.search(found.name):
        return True
    is_listed = _SCHEDULER_KEY.fullmatch(key) or key in _SETTINGS
    return bool(is_listed and value and value != _SETTINGS.get(key))


def _warn_of_the_rest(document: Any, optimizer: Path) -> None:
    def others(node: Any, place: Path) -> Iterator[Path]:
        for key, value in _children(node).items():
            if (here := (*place, key)) == optimizer:
                continue
            if optimizer[: len(here)] != here and _changes_the_numbers(key, value, node):
                yield here
            elif not any(_optimizers(value, here)) or optimizer[: len(here)] == here:
                yield from others(value, here)

    if optimizer and (left := list(others(document, ()))):
        warnings.warn(
            f"load_config imports only the optimizer, and not {', '.join(map(join, left))}. Add "
            "any scheduler, clipping or accumulation that the run needs, with a schedule, "
            "clip_by_global_norm or MultiSteps. Files that this one includes are not read.",
            stacklevel=4,
        )
