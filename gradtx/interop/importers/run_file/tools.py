"""Where each training tool keeps its clipping, accumulation and scheduler, and what they mean."""

import math
from collections.abc import Mapping
from typing import Any

from gradtx.base.paths import Path
from gradtx.config import registry
from gradtx.config.validation import check_keys, parse_scalar
from gradtx.core.transformation import Transform
from gradtx.interop.importers import layouts
from gradtx.interop.importers.dialects import DIALECTS
from gradtx.interop.importers.dialects.base import NOTHING, Options, Surroundings, unsupported
from gradtx.interop.importers.run_file import deepspeed_schedulers, mmengine_schedulers, schedulers
from gradtx.interop.importers.run_file.document import children, get
from gradtx.interop.importers.run_file.settings import Settings, UnknownSchedule
from gradtx.rule.fields import as_count, as_number
from gradtx.transforms.clipping import clip, clip_by_global_norm

_CLIPS = {"norm": clip_by_global_norm, "value": clip}


def read_surroundings(settings: Settings, dialect: str, config: Mapping[str, Any]) -> Surroundings:
    """Imports the settings around the optimizer ``config``, or raises an error that lists them."""
    around, location = NOTHING, settings.optimizer
    options = config.get("config") or {}
    if dialect != "gradtx":
        options = DIALECTS[dialect].class_and_options(config)[1]
    if dialect in ("torch", "deepspeed") and location != settings.block:
        found = layouts.class_node(get(settings.document, location))
        if dialect == "deepspeed":
            around = _deepspeed(settings, location[:-1], options)
        elif location[-2:] == ("optim_wrapper", "optimizer"):
            around = _mmengine(settings, location[:-2], options)
        elif found and found.key == "_component_":
            around = _torchtune(settings, location[:-1], options)
        else:
            around = _lightning(settings, location[:-1], options)
    settings.check_all_are_taken(options)
    return around


def check_no_auto(settings: Settings) -> None:
    """Refuses all the values at once that a DeepSpeed file leaves to Hugging Face's Trainer."""
    root = settings.optimizer[:-1]
    places = [(*root, "gradient_clipping"), (*root, "gradient_accumulation_steps")]
    for block in (*settings.optimizer, "params"), (*root, "scheduler", "params"):
        places += [(*block, key) for key in children(get(settings.document, block))]
    for location in filter(settings.covers, places):
        if get(settings.document, location) == "auto":
            settings.refuse(
                location, 'is "auto", which stands for a value in TrainingArguments', ...
            )
    settings.check_none_is_refused()


def _deepspeed(settings: Settings, root: Path, options: Options) -> Surroundings:
    clipping, accumulation = (*root, "gradient_clipping"), (*root, "gradient_accumulation_steps")
    if get(settings.document, clipping) is None:
        reason = "is missing. DeepSpeed's default was 0, for no clipping, and became 1 in 2026"
        settings.refuse(clipping, reason, ...)
    sizes = {
        str(get(settings.document, (*root, key)))
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu")
    } - {"None"}
    if (len(sizes) > 1 or "auto" in sizes) and get(settings.document, accumulation) is None:
        reason = "is missing, and the batch sizes do not determine it without the number of devices"
        settings.refuse(accumulation, reason, ...)
    around = Surroundings(_clips(settings, clipping), _batches(settings, accumulation))
    with settings.reading(location := (*root, "scheduler")):
        if node := settings.take(location):
            scheduled = deepspeed_schedulers.read(node, options)
            return scheduled._replace(clips=around.clips, batches=around.batches)
    return around


def _mmengine(settings: Settings, root: Path, options: Options) -> Surroundings:
    around = Surroundings(
        batches=_batches(settings, (*root, "optim_wrapper", "accumulative_counts"))
    )
    with settings.reading(location := (*root, "optim_wrapper", "clip_grad")):
        settings.clipping = (*location, "max_norm")
        if given := settings.take(location):
            around = around._replace(clips=_mmengine_clips(given))
    with settings.reading(location := (*root, "param_scheduler")):
        hooks = children(get(settings.document, (*root, "default_hooks")))
        if nodes := settings.take(location):
            if not hooks.get("param_scheduler", True):
                raise UnknownSchedule("default_hooks turns off the hook that steps it")
            rate = mmengine_schedulers.read(
                nodes,
                schedulers.initial_rate(options),
                settings.peek((*root, "train_cfg")) or {},
                around.batches,
                lambda: settings.steps_per_epoch(location, "counts epochs"),
            )
            return around._replace(rate=rate)
    return around


def _mmengine_clips(given: object) -> list[Transform]:
    if not isinstance(given, Mapping):
        raise TypeError(f"it must be a dict such as {{'max_norm': 1.0}}, got {given!r}.")
    kind = registry.look_up(given.get("type", "norm"), _CLIPS, "unknown type")
    bound = "max_norm" if kind == "norm" else "clip_value"
    check_keys(given, ["type", bound, "norm_type", "error_if_nonfinite", "foreach"], "", [bound])
    if (order := parse_scalar(given.get("norm_type", 2), "norm_type")) != 2:
        raise unsupported("norm_type", order)
    return [_CLIPS[kind](parse_scalar(given[bound], bound))]


def _torchtune(settings: Settings, root: Path, options: Options) -> Surroundings:
    clips = _clips(settings, (*root, "clip_grad_norm"))
    around = Surroundings(clips, _batches(settings, (*root, "gradient_accumulation_steps")))

    def total_steps() -> int:
        reason = "spans the whole run, whose length depends on the data"
        steps = settings.steps_per_epoch(location, reason)
        most = settings.peek((*root, "max_steps_per_epoch"))
        return as_count(settings.peek((*root, "epochs")), "epochs") * min(steps, most or steps)

    with settings.reading(location := (*root, "lr_scheduler")):
        if node := settings.take(location):
            return around._replace(rate=schedulers.with_warmup(node, options, total_steps))
    return around


def _lightning(settings: Settings, parent: Path, options: Options) -> Surroundings:
    """Reads Lightning's ``trainer``, and a scheduler beside the optimizer, as Hydra files have."""
    trainer, kind = (*settings.block, "trainer"), "norm"
    with settings.reading(location := (*trainer, "gradient_clip_algorithm")):
        kind = registry.look_up(settings.take(location) or kind, _CLIPS, "unknown algorithm")
    clips = _clips(settings, (*trainer, "gradient_clip_val"), kind)
    around = Surroundings(clips, _batches(settings, (*trainer, "accumulate_grad_batches")))
    places = [(*parent, key) for key in ("lr_scheduler", "scheduler")]
    if not (location := next((x for x in places if get(settings.document, x)), ())):
        return around
    with settings.reading(location):
        node, interval = settings.take(location), settings.peek((*parent, "interval"))
        if isinstance(node, Mapping) and "scheduler" in node:  # Lightning's lr_scheduler_config.
            check_keys(
                node, ["scheduler", "interval", "frequency", "name", "monitor", "strict"], ""
            )
            if parse_scalar(node.get("frequency", 1), "frequency") != 1:
                raise unsupported("frequency", node["frequency"])
            node, interval = node["scheduler"], node.get("interval")
        if schedulers.has_warmup(node):
            return around._replace(rate=schedulers.with_warmup(node, options, None))
        rate, momentum = schedulers.of_torch(node, options)
        around = around._replace(rate=rate, momentum=momentum)
        if str(interval).lower() != "step":
            reason = "counts epochs, or steps if the run's code says so. Then steps_per_epoch is 1"
            return around.in_epochs(settings.steps_per_epoch(location, reason))
    return around


def _clips(settings: Settings, location: Path, kind: str = "norm") -> list[Transform]:
    settings.clipping = location
    with settings.reading(location):
        bound = as_number(settings.take(location) or 0, location[-1])
        return [] if bound <= 0 or bound == math.inf else [_CLIPS[kind](bound)]
    return []


def _batches(settings: Settings, location: Path) -> int:
    with settings.reading(location):
        return as_count(settings.take(location) or 1, location[-1])
    return 1
