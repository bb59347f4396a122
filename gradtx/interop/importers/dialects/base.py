"""The base class of dialects, which read and write other frameworks' optimizer configs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING
from typing import Any, ClassVar, NamedTuple, TypeAlias

from gradtx.base.aliases import Schedule
from gradtx.combinators.accumulate import MultiSteps
from gradtx.combinators.chain import chain, with_complex_error
from gradtx.combinators.lazy import lazy
from gradtx.config import registry
from gradtx.config.validation import (
    DECIMAL_COMMA,
    check_keys,
    error_location,
    parse_flag,
    parse_scalar,
)
from gradtx.config.writing import encode
from gradtx.core.transformation import Transform
from gradtx.interop.importers import idle_rows
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.interop.rules.schedules import rescaled_schedule
from gradtx.rule.fields import as_flag, as_number

Options: TypeAlias = dict[str, Any]

REQUIRED: Any = MISSING
_NON_NUMERIC_OPTIONS = "adjust_lr_fn", "transposed"
_ENVELOPE_KEYS = "class_name", "className", "config", "module", "registered_name", "build_config"


class Surroundings(NamedTuple):
    """What a training loop does around its optimizer.

    Attributes:
        clips: The stages that the gradient passes first.
        batches: The number of batches that are averaged for each step.
        rate: The schedule that replaces the learning rate.
        momentum: The schedule that replaces the momentum, or Adam's first beta.
        b2: The value that replaces Adam's second beta, along with ``momentum``.
    """

    clips: Sequence[Transform] = ()
    batches: int = 1
    rate: Schedule | None = None
    momentum: Schedule | None = None
    b2: float | None = None

    def in_epochs(self, steps_per_epoch: int) -> "Surroundings":
        """Makes the schedules advance once for each epoch."""
        if steps_per_epoch == 1:
            return self
        rate, momentum = (
            x and rescaled_schedule(x, 1.0, steps_per_epoch) for x in (self.rate, self.momentum)
        )
        return self._replace(rate=rate, momentum=momentum)


NOTHING = Surroundings()


class Dialect:
    """One framework's optimizer classes, and how they translate to gradtx's stages.

    A subclass lists its classes in ``defaults``, and defines ``stages`` for reading and ``guess``
    for writing. In every method, ``kind`` is the name of one of those classes.
    """

    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Options]]
    """For each class, the options that affect the updates, with their defaults or ``REQUIRED``."""
    ignored_keys: ClassVar[Collection[str]] = ()
    """Options that are accepted but do not affect the updates."""
    unsupported: ClassVar[Collection[str]] = ()
    """The framework's optimizer classes that gradtx cannot reproduce."""

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        """Returns the transformations that reproduce this class with these options, in order."""
        raise NotImplementedError

    def guess(self, outline: Outline) -> tuple[str, Options]:
        """Returns the closest class and options. ``write`` checks whether the match is exact."""
        raise NotImplementedError

    def resolve_class(self, name: object) -> str:
        return look_up_class(name, self.defaults, self.unsupported, f"{self.name} class")

    def resolve_key(self, key: str) -> str:
        """Returns the spelling that ``defaults`` uses for an option's name."""
        return key

    def normalize(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Rewrites the given options into the form that ``defaults`` uses."""
        return given

    def freezes_rows(self, kind: str, options: Options) -> bool:
        """Returns whether the framework skips the embedding rows that a batch does not touch."""
        return False

    def complex_error(self, kind: str) -> str:
        """Returns the error for a complex parameter, with ``{}`` for its path, or ``""``."""
        return ""

    def read(
        self, config: Mapping[str, Any], catch_up: bool = False, around: Surroundings = NOTHING
    ) -> Transform:
        return self.build(*self.class_and_options(config), catch_up, around)

    def class_and_options(self, config: Mapping[str, Any]) -> tuple[str, Options]:
        name, given = split_envelope(config)
        return (kind := self.resolve_class(name)), self.options(kind, given)

    def options(self, kind: str, given: Mapping[str, Any]) -> Options:
        """Checks the given options, and fills in the defaults."""
        location = f"{self.name} {kind}"
        with error_location(location):
            given = self.normalize(kind, given)
        named = {self.resolve_key(key): value for key, value in given.items()}
        if len(named) < len(given):
            raise ValueError(
                f"in {location}: duplicate key, in two spellings, among {list(given)}."
            )
        return with_defaults(named, self.accepted_options(kind), location, self.ignored_keys)

    def accepted_options(self, kind: str) -> Options:
        """Returns the class's ``defaults``, plus any options that are read but never written."""
        return self.defaults[kind]

    def build(self, kind: str, options: Options, catch_up: bool, around: Surroundings) -> Transform:
        location = f"{self.name} {kind}"
        with error_location(location):
            transforms = [*around.clips, *self.stages(kind, options)]
            if around.batches > 1:
                transforms = [MultiSteps(chain(*transforms), around.batches)]
            is_lazy = self.freezes_rows(kind, options)
            if catch_up and kind != "SparseAdam":
                transforms = idle_rows.with_catch_up_or_densify(transforms, location)
                is_lazy = False
            tx = with_complex_error(transforms, self.complex_error(kind))
            return lazy(tx) if is_lazy else tx

    def write(self, tx: Transform) -> dict[str, Any]:
        """Returns the framework's config for ``tx``, after checking that it reads back the same."""
        outline = Outline(tx)
        with error_location(f"to_config(dialect={self.name!r})"):
            kind, options = self.guess(outline)
            options = {key: options.get(key, x) for key, x in self.defaults[kind].items()}
            for key, value in options.items():
                if callable(value):
                    raise ValueError(f"{key} follows {value!r}, which {kind}'s config cannot hold.")
            config = {"class_name": kind, "config": encode(options, kind)}
            if mismatch := outline.difference(Outline(self.read(config))):
                raise ValueError(
                    f"{self.name} cannot express this optimizer exactly. "
                    f"Compared with its {kind}: {mismatch}"
                )
        return config


def look_up_class(
    name: object,
    known: Collection[str],
    not_supported: Collection[str],
    what: str,
    advice: str = "",
) -> str:
    """Returns the class in ``known`` that equals ``name`` in any letter case.

    A class in ``not_supported`` exists in the framework, so its error does not suggest a typo.
    """
    for real in (x for x in not_supported if x.lower() == str(name).lower()):
        advice = advice or f"The supported ones are {list(known)}."
        raise ValueError(f"{real} is a real {what}, but is not supported. {advice}")
    return registry.look_up(name, known, f"unknown {what}")


def split_envelope(config: Any) -> tuple[object, Mapping[str, Any]]:
    """Returns the class name and the options of ``{"class_name": ..., "config": {...}}``."""
    names = [key for key in _ENVELOPE_KEYS[:2] if isinstance(config, Mapping) and key in config]
    if len(names) != 1:
        got = list(config) if isinstance(config, Mapping) else config
        raise ValueError(f'a config must be {{"class_name": ..., "config": {{...}}}}, got {got!r}.')
    if "format_version" in config:
        raise ValueError("this config is in gradtx's own format. Leave out dialect=.")
    advice = " Options go inside 'config'."
    check_keys(config, [*_ENVELOPE_KEYS, "shared_object_id"], "", advice=advice)
    given = {} if config.get("config") is None else config["config"]
    if not isinstance(given, Mapping):
        raise TypeError(f"'config' must be a dict of options, got {given!r}.")
    return config[names[0]], given


def with_defaults(
    given: Mapping[str, Any], defaults: Options, location: str, ignored_keys: Collection[str] = ()
) -> Options:
    """Fills in omitted options, and converts each given option to its default's type."""
    required = [key for key, value in defaults.items() if value is REQUIRED]
    check_keys(given, [*defaults, *ignored_keys], location, required)
    options = dict(defaults)
    for key in given.keys() & defaults.keys():
        value, default = given[key], defaults[key]
        is_list = isinstance(value, list | tuple)
        value = (
            [parse_scalar(x, f"{location}: {key}") for x in value]
            if is_list
            else parse_scalar(value, f"{location}: {key}")
        )
        with error_location(location):
            if isinstance(default, bool):
                value = as_flag(parse_flag(value), key)
            elif isinstance(default, tuple) and not (is_list and len(value) == len(default)):
                hint = f" Perhaps it {DECIMAL_COMMA}" * (is_list and len(value) > len(default))
                raise ValueError(f"{key} must be like {list(default)}, got {value!r}.{hint}")
            elif key in _NON_NUMERIC_OPTIONS or isinstance(default, str):
                pass
            elif not (is_list or isinstance(value, Mapping) or value is default is None):
                value = as_number(value, key)
        options[key] = value
    return options


def unsupported(key: str, value: object, advice: str = "") -> ValueError:
    return ValueError(
        f"{key}={value!r} changes the numbers, and is not supported. {advice}".strip()
    )
