"""The hyperparameters of an optimizer under the names that the user typed, and their places."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.inject import Injected
from gradtx.combinators.partition import partition
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.spec.value import with_values
from gradtx.core.transformation import Transform, pipeline_of, stages_of
from gradtx.core.tree.nested import Keys
from gradtx.core.tree.runner import Runner
from gradtx.core.tree.stage import Stage


@dataclasses.dataclass(frozen=True)
class Site:
    """A stage's hyperparameter, and where that stage's state is."""

    stage: Runner | Injected
    field: str
    keys: Keys


@dataclasses.dataclass(frozen=True)
class Knob:
    """An argument of ``owner``. That of an optimizer may feed several of its stages."""

    name: str
    owner: Transform
    sites: Sequence[Site]
    qualifiers: tuple[str, ...]
    """The labels and wrappers that it is inside, and then its stage."""

    def spellings(self) -> list[str]:
        """Its name with each choice of qualifiers: the fewest first, and then the innermost."""
        return [
            ".".join((*reversed(choice), self.name))
            for size in range(len(self.qualifiers) + 1)
            for choice in itertools.combinations(reversed(self.qualifiers), size)
        ]


Edit = Callable[[Transform, Sequence[Knob]], Transform]
_Places = Iterator[tuple[str, Keys]]


def knobs_of(tx: Transform) -> dict[str, Knob]:
    """Each under its shortest name that no other has."""
    found: list[Knob] = []

    def collect(owner: Transform, knobs: Sequence[Knob]) -> Transform:
        found.extend(knobs)
        return owner

    edited(tx, collect)
    named = {}
    for knob in found:
        taken = {x for other in found if other is not knob for x in other.spellings()}
        named[next((x for x in knob.spellings() if x not in taken), knob.spellings()[-1])] = knob
    return named


def edited(tx: Transform, edit: Edit, at: Keys = (), labels: tuple[str, ...] = ()) -> Transform:
    """``tx``, with each optimizer and stage that the user typed replaced by ``edit`` of it."""
    pipeline = pipeline_of(tx)
    places = ((name, (*at, *pipeline.keys_of(name))) for name in pipeline.stages)
    return _edited_link(tx, edit, places, labels)


def _edited_link(tx: Any, edit: Edit, places: _Places, labels: tuple[str, ...]) -> Transform:
    if isinstance(tx, chain) and tx.transforms:
        return chain(*(_edited_link(link, edit, places, labels) for link in tx.transforms))
    own = [(stage, *next(places)) for stage in stages_of(tx)]
    first, name, keys = own[0]
    if first.value is tx and isinstance(first, Runner | Injected):
        sites = (Site(first, field, keys) for field in _live_fields(first))
        return edit(tx, [Knob(x.field, tx, [x], (*labels, name)) for x in sites])
    if isinstance(tx, named_chain):
        links = zip(tx.transforms.items(), own, strict=False)
        return named_chain(
            *((k, edited(x, edit, at, (*labels, n))) for (k, x), (_, n, at) in links)
        )
    if isinstance(tx, partition):
        groups = {
            label: edited(x, edit, (*keys, str(label)), (*labels, name, str(label)))
            for label, x in tx.transforms.items()
        }
        return dataclasses.replace(tx, transforms=groups)
    if isinstance(tx, Wrapper):
        fields, inner = tx.inner_fields(), {}
        for field, at in fields.items():
            within = (*labels, name, field) if len(fields) > 1 else (*labels, name)
            inner[field] = edited(getattr(tx, field), edit, (*keys, *at), within)
        return with_values(tx, **inner)
    return tx if first.value is tx else _edited_recipe(tx, edit, own, labels)


def _edited_recipe(
    recipe: Transform, edit: Edit, own: Sequence[tuple[Stage, str, Keys]], labels: tuple[str, ...]
) -> Transform:
    """Among its stages may be those of an argument, such as a line search."""
    inner = {}
    for field in dataclasses.fields(recipe):
        if isinstance(part := getattr(recipe, field.name), Transform):
            ids = set(map(id, stages_of(part)))
            places = iter([(name, keys) for stage, name, keys in own if id(stage) in ids])
            inner[field.name] = _edited_link(part, edit, places, (*labels, field.name))
            own = [each for each in own if id(each[0]) not in ids]
    recipe = edit(recipe, _recipe_knobs(recipe, own, labels))
    return with_values(recipe, **inner) if inner else recipe


def _recipe_knobs(
    recipe: Transform, own: Sequence[tuple[Stage, str, Keys]], labels: tuple[str, ...]
) -> list[Knob]:
    knobs: dict[str, Knob] = {}
    for outer, name, at in own:
        inside = (x for keys, inner in outer.inners().items() for x in inner.parts((*at, *keys)))
        for stage, keys in (outer, at), *((part.stage, part.keys) for part in inside):
            if not isinstance(stage, Runner):
                continue
            for field in _live_fields(stage):
                if typed := stage.sources.get(field):
                    earlier = knobs[typed].sites if typed in knobs else []
                    sites = [*earlier, Site(stage, field, keys)]
                    knobs[typed] = Knob(
                        typed, recipe, sites, (*labels, type(recipe).__name__, name)
                    )
    order = [field.name for field in dataclasses.fields(recipe)]
    return sorted(knobs.values(), key=lambda knob: order.index(knob.name))


def _live_fields(stage: Runner | Injected) -> list[str]:
    names = [name for name, value in stage.hyperparameters().items() if value is not None]
    if isinstance(stage, Injected) and stage.is_declared:
        read = {knob.name for knob in knobs_of(stage.wrapped).values()}
        return [name for name in names if name in read]
    return names
