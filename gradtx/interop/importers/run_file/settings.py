"""Accounting for the settings around an optimizer: each one is imported, or else refused."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from gradtx.base.paths import Path, join
from gradtx.config.validation import parse_flag, parse_scalar
from gradtx.interop.importers import layouts
from gradtx.interop.importers.run_file.document import children, get, resolved

_USE_A_SCHEDULE = "Remove it, and chain the result with scale_by_schedule(multiplier)"
_USE_GROUPS = (
    "names another framework's parameters. Remove it, and apply partition or freeze to the result"
)
_SCHEDULES = f"is a schedule that the file does not tie to the optimizer's steps. {_USE_A_SCHEDULE}"
_INCLUDES = "includes other files. Remove it, and add their settings to overrides"
_CLIPS = "clips gradients in a way that the file does not determine. Remove it, and {}"
_OFF: tuple[object, ...] = None, False, "", [], {}
# For each kind of key: the values that turn it off besides _OFF, and why it is refused.
_KINDS: dict[str, tuple[tuple[object, ...], str]] = {
    r"(?!noise_|beta_).*schedul.*|sched|lr_(config|policy)|.*(warm_?up|milestones|anneal).*"
    r"|cos(ine)?(_decay)?|decay_(steps?|epochs?|rate)": (
        ("none", "constant", {"type": "ParamSchedulerHook"}),
        _SCHEDULES,
    ),
    r"clip(_?(max_)?(norm|val|value))?|max_norm|grad(ient)?_?norm(_.*)?"
    r"|.*(clip.*grad|grad.*clip|max_grad|grad.*_max_norm).*": ((), _CLIPS),
    r"(?!.*dtype).*(accum|cumulative).*|(grad_acc|acc_(steps|iter|grad)).*"
    r"|update_freq|iter_size|zenflow": (
        (1,),
        "accumulates gradients in a way that the file does not determine. Remove it, and wrap the "
        "result in MultiSteps",
    ),
    r"paramwise.*|param(eter)?_groups?|constructor|layer.*decay.*|no_(weight_)?decay.*": (
        ("defaultoptimwrapperconstructor",),
        _USE_GROUPS,
    ),
    r".*(freez|frozen).*|(use_)?(lora|peft)|lora_(attn_modules|rank|r|config)|peft_.*"
    r"|trainable_.*|fix_(backbone|encoder|.*layers|bn).*": ((-1,), _USE_GROUPS),
    r"_base_?|base_config|includes?|imports?|extends|inherit.*|deepspeed(_config.*)?": (
        (),
        _INCLUDES,
    ),
    r"(optimizer|lr_scheduler)_(init_args|class_path).*": (
        (),
        "is a dotted key. Remove it, and override the nested key",
    ),
    r"auto_scale_lr": ((), "scales the rate by the batch size. Remove it, and override the rate"),
    r".*_constraint": ((), "constrains weights. Remove it, and project them after each step"),
}
_CLASSES = re.compile(
    r"(?<!Param)Schedul|(?<!SimC)LR$|LROnPlateau|WarmRestarts|Finetuning|StochasticWeightAveraging"
    r"|LearningRateFinder|Pruning",
    re.I,
)
_WRAPPER_KEY = re.compile(r"(.*_)?(optim.*|opt|tx)", re.I)
_PLAIN_WRAPPER = re.compile(r"(Amp|Apex|DeepSpeed)?OptimWrapper", re.I)
_RATE = re.compile(r"(.*_)?(lr|learning_?rate)(_.*)?")
_DECAY = re.compile(r"(.*_)?(weight_?decay|wd)(_.*)?|l2(_(reg|penalty|lambda|decay).*)?")
_NOT_OF_THE_STEP = "profiler", "regularizer"  # Keras adds its regularizers to the loss.
_OTHER_OPTIONS = "momentum", "nesterov", "betas", "beta1", "beta2", "eps", "epsilon"


class UnknownSchedule(ValueError):
    """No value of a scheduler's arguments would help, so the user has to write the schedule."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}. {_USE_A_SCHEDULE}.")


class Settings:
    """The part of a file that is being imported, and what has become of each setting in it.

    Attributes:
        block: The location that ``at`` gives. Settings outside it do not count.
        optimizer: The location of the optimizer.
        clipping: Where the file's tool keeps the bound of the gradient's norm, if that is known.
    """

    def __init__(
        self, document: object, block: Path, optimizer: Path, steps_per_epoch: int | None
    ) -> None:
        self.document, self.block, self.optimizer = document, block, optimizer
        self.clipping: Path = ()
        self._steps_per_epoch = steps_per_epoch
        self._counts_epochs = False
        self._taken: set[Path] = set()
        self._reasons: dict[Path, str] = {}
        self._overrides: dict[Path, object] = {}

    def covers(self, location: Path) -> bool:
        return location[: len(self.block)] == self.block

    def peek(self, location: Path) -> Any:
        """Returns a setting's value, or ``None`` if it is absent or outside the block."""
        if not self.covers(location):
            return None
        return parse_scalar(resolved(self.document, location, self._taken), "")

    def take(self, location: Path) -> Any:
        """Like ``peek``, for a setting that the caller imports."""
        self._taken.add(location)
        return self.peek(location)

    def refuse(self, location: Path, reason: str, override: object = None) -> None:
        self._taken.add(location)
        self._reasons[location], self._overrides[location] = reason, override

    @contextlib.contextmanager
    def reading(self, location: Path) -> Iterator[None]:
        """Refuses the setting if reading it fails, so that one error can list all of them."""
        try:
            yield
        except (TypeError, ValueError) as error:
            override = None if isinstance(error, UnknownSchedule) else ...
            self.refuse(location, f"cannot be read: {error}", override)

    def steps_per_epoch(self, location: Path, reason: str) -> int:
        """Returns the user's argument for the scheduler at ``location``, which needs it."""
        self._counts_epochs = True
        if self._steps_per_epoch is None:
            self._reasons[location] = reason
        return self._steps_per_epoch or 10**6  # Any length lets reading go on to other settings.

    def check_all_are_taken(self, options: Mapping[str, Any]) -> None:
        """Raises the error that lists each refused setting. ``options`` are the optimizer's."""
        self._refuse_those_under(self.block, get(self.document, self.block), options)
        self.check_none_is_refused()
        if self._steps_per_epoch and not self._counts_epochs:
            raise ValueError("no imported scheduler counts epochs. Leave out steps_per_epoch.")

    def is_taken(self, location: Path) -> bool:
        return any(location[: len(x)] == x or x[: len(location)] == location for x in self._taken)

    def check_none_is_refused(self) -> None:
        if not self._reasons:
            return
        entries = ", ".join(
            f"{join(location)!r}: {'...' if value is ... else repr(value)}"
            for location, value in self._overrides.items()
        )
        arguments = ["steps_per_epoch=..."] * (self._counts_epochs and not self._steps_per_epoch)
        arguments += [f"overrides={{{entries}}}"] * bool(entries)
        raise ValueError(
            "load_config cannot import the whole run.\n"
            + "".join(f"  {join(x)} {why.rstrip('.')}.\n" for x, why in self._reasons.items())
            + f"To go on, add {', '.join(arguments)} to the call. "
            + f"To import the optimizer alone, pass at={join(self.optimizer)!r}."
        )

    def _refuse_those_under(self, parent: Path, node: object, options: Mapping[str, Any]) -> None:
        if parent in self._taken:
            return
        is_above = parent and self.optimizer[: len(parent)] == parent
        found = (
            layouts.class_node(node) if is_above and _WRAPPER_KEY.fullmatch(parent[-1]) else None
        )
        if found and not _PLAIN_WRAPPER.fullmatch(found.name):
            fact = f"wraps the optimizer in {found.name}. Remove it, and wrap the result yourself"
            self.refuse((*parent, found.key), fact)
        for key, value in children(node).items():
            if (here := (*parent, key)) in self._taken or key.lower().endswith(_NOT_OF_THE_STEP):
                continue
            with contextlib.suppress(ValueError):
                value = parse_flag(parse_scalar(value, ""))
                value = resolved(self.document, here, set()) if isinstance(value, str) else value
            name = re.sub(r"[-. ]", "_", key.lower())
            if self.optimizer[: len(here)] == here:
                self._refuse_those_under(here, value, options)
            elif reason := _reason_to_refuse(name, value):
                self.refuse(here, reason.format(self._way_to_clip()))
            elif isinstance(value, Mapping) or not self._refuse_option(here, name, value, options):
                self._refuse_those_under(here, value, options)

    def _way_to_clip(self) -> str:
        # A clip that is chained before MultiSteps would clip each batch.
        if self.clipping:
            return f"put a bound on the norm in overrides, at {join(self.clipping)!r}"
        return "chain clip_by_global_norm or clip before the optimizer, inside any MultiSteps"

    def _refuse_option(
        self, location: Path, key: str, value: object, options: Mapping[str, Any]
    ) -> bool:
        """Refuses a value that may be meant for the optimizer, unless the optimizer has it."""
        if _RATE.fullmatch(key):
            option = "lr" if "lr" in options else "learning_rate"
        elif _DECAY.fullmatch(key):
            option = "weight_decay"
        elif key in _OTHER_OPTIONS and location[:-1] == self.optimizer[:-1]:
            option = key
        else:
            return False
        is_plain = key in (option, "lr", "learning_rate", "wd")
        own = parse_scalar(options.get(option), "")
        is_same = value == (own or 0) and (is_plain or "base" in key or not own)
        if value is None or value is False or is_same:
            return False
        self.refuse(location, f"is beside the optimizer, whose {option} may or may not follow it")
        found = layouts.class_node(get(self.document, self.optimizer))
        if (
            is_plain
            and found
            and key not in _OTHER_OPTIONS
            and location[:-1] in ((), self.optimizer[:-1])
        ):
            self._overrides[*self.optimizer, *found.argument_keys[:1], option] = value
        return True


def _reason_to_refuse(key: str, value: Any) -> str | None:
    if key in ("trainable", "requires_grad", "train_backbone", "train_encoder"):
        return _USE_GROUPS if value is False else None
    if key.startswith(("frozen_stages", "trainable_")) and value == 0:  # Here 0 freezes layers too.
        return _USE_GROUPS
    if key == "defaults" and isinstance(value, list):  # Hydra's list of files.
        is_local = all(re.search(r"_self_|hydra/", str(x)) for x in value)
        return None if is_local else _INCLUDES
    if (
        isinstance(value, str)
        and key in ("trainer", "config")
        and value.endswith((".yaml", ".json"))
    ):
        return _INCLUDES
    if isinstance(value, Mapping) and False in (value.get("enable"), value.get("enabled")):
        return None
    if value in _OFF:
        return None
    for pattern, (neutral, reason) in _KINDS.items():
        if re.fullmatch(pattern, key):
            return (
                None if (value.lower() if isinstance(value, str) else value) in neutral else reason
            )
    found = layouts.class_node(value)
    if found and _CLASSES.search(found.name) and not key.startswith("noise_"):
        return "changes the run as it goes. Remove it, and use scale_by_schedule or freeze"
    return None
