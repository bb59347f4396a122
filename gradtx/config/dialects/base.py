"""What reading and writing have in common across frameworks."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING
from typing import Any, ClassVar, TypeAlias

from gradtx.combinators.chain import with_caveats
from gradtx.config import idle_rows, registry
from gradtx.config.dialects.outline import Outline
from gradtx.config.typed import DECIMAL_COMMA, as_typed, check_keys, located
from gradtx.config.writing import encode
from gradtx.core.spec.fields import as_flag, as_number
from gradtx.core.transformation import Transform
from gradtx.core.tree.caveats import Caveats

Options: TypeAlias = dict[str, Any]

REQUIRED: Any = MISSING
_WORDS = ("adjust_lr_fn",)
_ENVELOPE = "class_name", "className", "config", "module", "registered_name", "build_config"


class Dialect:
    name: ClassVar[str]
    defaults: ClassVar[Mapping[str, Options]]
    """For each class, the keys that affect the numbers."""
    inert: ClassVar[Collection[str]] = ()
    """The keys that do not."""
    unsupported: ClassVar[Collection[str]] = ()
    """Classes that the framework has, and whose numbers gradtx does not give."""

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        raise NotImplementedError

    def guess(self, outline: Outline) -> tuple[str, Options]:
        """The class and the options that come nearest. ``write`` checks whether they are exact."""
        raise NotImplementedError

    def class_named(self, name: Any) -> str:
        return named_class(name, self.defaults, self.unsupported, f"{self.name} class")

    def key_named(self, key: Any) -> Any:
        return key

    def prepared(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The options as ``defaults`` has them."""
        return given

    def freezes_rows(self, kind: str, options: Options) -> bool:
        """Whether the framework leaves alone the rows that a batch does not touch."""
        return False

    def complex_caveat(self, kind: str) -> str:
        return ""

    def read(self, config: Mapping[str, Any], catch_up: bool = False) -> Transform:
        name, given = opened(config)
        kind = self.class_named(name)
        return self.built(kind, self.options(kind, given), catch_up)

    def options(self, kind: str, given: Mapping[str, Any]) -> Options:
        place = f"{self.name} {kind}"
        with located(place):
            given = self.prepared(kind, given)
        named = {self.key_named(key): value for key, value in given.items()}
        if len(named) < len(given):
            raise ValueError(f"in {place}: duplicate key, in two spellings, among {list(given)}.")
        return with_defaults(named, self.accepted(kind), place, self.inert)

    def accepted(self, kind: str) -> Options:
        """``defaults``, and any keys that are read but not written."""
        return self.defaults[kind]

    def built(self, kind: str, options: Options, catch_up: bool) -> Transform:
        place, rows = f"{self.name} {kind}", ""
        with located(place):
            links = self.stages(kind, options)
            if catch_up and kind != "SparseAdam":
                links = idle_rows.caught_up(links, place)
            elif idle_rows.acts_on_idle_rows(links) and not self.freezes_rows(kind, options):
                rows = (
                    f"{{}} has SparseRows, whose untouched rows stay frozen here. On an ordinary "
                    f"embedding, {place} goes on updating them. For those numbers, import it with "
                    "catch_up=True."
                )
            return with_caveats(links, Caveats(rows, self.complex_caveat(kind)))

    def write(self, tx: Transform) -> dict[str, Any]:
        outline = Outline(tx)
        with located(f"to_config(dialect={self.name!r})"):
            kind, options = self.guess(outline)
            options = {key: options.get(key, x) for key, x in self.defaults[kind].items()}
            for key, value in options.items():
                if callable(value):
                    raise ValueError(f"{key} follows {value!r}, which {kind}'s config cannot hold.")
            config = {"class_name": kind, "config": encode(options, kind)}
            with warnings.catch_warnings():
                warnings.simplefilter("error", Quirk)
                try:
                    misfit = outline.difference(Outline(self.read(config)))
                except Quirk as quirk:
                    misfit = str(quirk)
            if misfit:
                raise ValueError(
                    f"{self.name} cannot express this exactly. Against {kind}: {misfit}"
                )
        return config


class Quirk(UserWarning):
    """The framework has a bug here, which gradtx does not reproduce."""


def named_class(
    name: Any, known: Collection[str], others: Collection[str], what: str, advice: str = ""
) -> str:
    """The one of ``known`` that ``name`` spells. ``others`` are real, but not supported."""
    for real in (x for x in others if x.lower() == str(name).lower()):
        advice = advice or f"The supported ones are {list(known)}."
        raise ValueError(f"{real} is a real {what}, but is not supported. {advice}")
    return registry.look_up(name, known, f"unknown {what}")


def opened(config: Any) -> tuple[Any, Mapping[str, Any]]:
    """A foreign config's class name and options."""
    names = [key for key in _ENVELOPE[:2] if isinstance(config, Mapping) and key in config]
    if len(names) != 1:
        got = list(config) if isinstance(config, Mapping) else config
        raise ValueError(f'a config must be {{"class_name": ..., "config": {{...}}}}, got {got!r}.')
    if "format_version" in config:
        raise ValueError("this is a config of gradtx's own. Leave out dialect=.")
    advice = " Options go inside 'config'."
    check_keys(config, [*_ENVELOPE, "shared_object_id"], "", advice=advice)
    given = {} if config.get("config") is None else config["config"]
    if not isinstance(given, Mapping):
        raise TypeError(f"'config' must hold the options by name, got {given!r}.")
    return config[names[0]], given


def with_defaults(
    given: Mapping[str, Any], defaults: Options, place: str, inert: Collection[str] = ()
) -> Options:
    """Each option, of the type of its default."""
    required = [key for key, value in defaults.items() if value is REQUIRED]
    check_keys(given, [*defaults, *inert], place, required)
    options = dict(defaults)
    for key in given.keys() & defaults.keys():
        value, default = given[key], defaults[key]
        many = isinstance(value, list | tuple)
        value = (
            [as_typed(x, f"{place}: {key}") for x in value]
            if many
            else as_typed(value, f"{place}: {key}")
        )
        with located(place):
            if isinstance(default, bool):
                value = as_flag(value, key)
            elif isinstance(default, tuple) and not (many and len(value) == len(default)):
                hint = f" Perhaps it {DECIMAL_COMMA}" * (many and len(value) > len(default))
                raise ValueError(f"{key} must be like {list(default)}, got {value!r}.{hint}")
            elif key in _WORDS:
                pass
            elif not (many or isinstance(value, Mapping) or value is default is None):
                value = as_number(value, key)
        options[key] = value
    return options


def unsupported(key: str, value: Any, advice: str = "") -> ValueError:
    return ValueError(
        f"{key}={value!r} changes the numbers, and is not supported. {advice}".strip()
    )
