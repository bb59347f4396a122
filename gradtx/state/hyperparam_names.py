"""Names an optimizer's hyperparameters, and finds where each is stored in the state.

A recipe is an optimizer such as ``adamw``, which passes its arguments on to a chain of stages.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.inject import Injected
from gradtx.combinators.lazy import lazy
from gradtx.combinators.partition import partition
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.transformation import Transform, pipeline_of, stages_of
from gradtx.engine.nested import Keys
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.stage import Stage
from gradtx.rule.value import with_values


@dataclasses.dataclass(frozen=True)
class Location:
    """One stage's use of a hyperparameter.

    Attributes:
        stage: The stage that reads the value.
        field: The name of the stage's own argument.
        keys: The path of the stage's state within the whole state.
    """

    stage: RuleStage | Injected
    field: str
    keys: Keys


@dataclasses.dataclass(frozen=True)
class Hyperparam:
    """An argument that ``set_hyperparams`` can change.

    Attributes:
        name: The argument's name, as the user passes it.
        owner: The recipe or stage that the user passed it to.
        locations: The stages that read it. A recipe may pass one argument to several.
        qualifiers: The prefixes that can tell it from another of the same name: the labels and
            wrappers around it, outermost first, and then its stage.
    """

    name: str
    owner: Transform
    locations: Sequence[Location]
    qualifiers: tuple[str, ...]

    def candidate_names(self) -> list[str]:
        """Returns the name with each subset of qualifiers: fewest first, then innermost first."""
        return [
            ".".join((*reversed(choice), self.name))
            for size in range(len(self.qualifiers) + 1)
            for choice in itertools.combinations(reversed(self.qualifiers), size)
        ]


Edit = Callable[[Transform, Sequence[Hyperparam]], Transform]
_StageKeys = Iterator[tuple[str, Keys]]


def hyperparams_of(tx: Transform) -> dict[str, Hyperparam]:
    """Returns the hyperparameters of ``tx``, each under its shortest unambiguous name."""
    found: list[Hyperparam] = []

    def collect(owner: Transform, hyperparams: Sequence[Hyperparam]) -> Transform:
        found.extend(hyperparams)
        return owner

    map_owners(tx, collect)
    named = {}
    for hyperparam in found:
        taken = {x for other in found if other is not hyperparam for x in other.candidate_names()}
        names = hyperparam.candidate_names()
        named[next((x for x in names if x not in taken), names[-1])] = hyperparam
    return named


def map_owners(tx: Transform, edit: Edit, at: Keys = (), labels: tuple[str, ...] = ()) -> Transform:
    """Rebuilds ``tx`` with ``edit(owner, hyperparams)`` in place of each recipe and stage.

    Only the objects that the user built are edited, and not the stages inside a recipe. ``at`` is
    the path of ``tx``'s state, and ``labels`` are the qualifiers collected so far.
    """
    pipeline = pipeline_of(tx)
    stage_keys = ((name, (*at, *pipeline.keys_of(name))) for name in pipeline.stages)
    return _map_chain_link(tx, edit, stage_keys, labels)


def _map_chain_link(
    tx: Transform, edit: Edit, stage_keys: _StageKeys, labels: tuple[str, ...]
) -> Transform:
    if isinstance(tx, chain) and tx.transforms:
        return chain(*(_map_chain_link(link, edit, stage_keys, labels) for link in tx.transforms))
    if isinstance(tx, lazy):
        return lazy(_map_chain_link(tx.wrapped, edit, stage_keys, labels))
    own = [(stage, *next(stage_keys)) for stage in stages_of(tx)]
    first, name, keys = own[0]
    if first.value is tx and isinstance(first, RuleStage | Injected):
        locations = (Location(first, field, keys) for field in _settable_fields(first))
        return edit(tx, [Hyperparam(x.field, tx, [x], (*labels, name)) for x in locations])
    if isinstance(tx, named_chain):
        links = zip(tx.transforms.items(), own, strict=False)
        return named_chain(
            *((k, map_owners(x, edit, at, (*labels, n))) for (k, x), (_, n, at) in links)
        )
    if isinstance(tx, partition):
        groups = {
            label: map_owners(
                tx.group(label), edit, (*keys, str(label)), (*labels, name, str(label))
            )
            for label in tx.transforms
        }
        return dataclasses.replace(tx, transforms=groups)
    if isinstance(tx, Wrapper):
        fields, inner = tx.inner_fields(), {}
        for field, at in fields.items():
            within = (*labels, name, field) if len(fields) > 1 else (*labels, name)
            inner[field] = map_owners(getattr(tx, field), edit, (*keys, *at), within)
        return with_values(tx, **inner)
    return tx if first.value is tx else _map_recipe(tx, edit, own, labels)


def _map_recipe(
    recipe: Transform, edit: Edit, own: Sequence[tuple[Stage, str, Keys]], labels: tuple[str, ...]
) -> Transform:
    """Edits a recipe, and any of its arguments that is a transformation, such as a line search."""
    inner = {}
    for field in dataclasses.fields(recipe):
        if isinstance(part := getattr(recipe, field.name), Transform):
            ids = set(map(id, stages_of(part)))
            stage_keys = iter([(name, keys) for stage, name, keys in own if id(stage) in ids])
            inner[field.name] = _map_chain_link(part, edit, stage_keys, (*labels, field.name))
            own = [each for each in own if id(each[0]) not in ids]
    recipe = edit(recipe, _recipe_hyperparams(recipe, own, labels))
    return with_values(recipe, **inner) if inner else recipe


def _recipe_hyperparams(
    recipe: Transform, own: Sequence[tuple[Stage, str, Keys]], labels: tuple[str, ...]
) -> list[Hyperparam]:
    hyperparams: dict[str, Hyperparam] = {}
    for outer, name, at in own:
        inside = (x for keys, inner in outer.inners().items() for x in inner.parts((*at, *keys)))
        for stage, keys in (outer, at), *((part.stage, part.keys) for part in inside):
            if not isinstance(stage, RuleStage):
                continue
            for field in _settable_fields(stage):
                if argument := stage.sources.get(field):
                    earlier = hyperparams[argument].locations if argument in hyperparams else []
                    locations = [*earlier, Location(stage, field, keys)]
                    hyperparams[argument] = Hyperparam(
                        argument, recipe, locations, (*labels, type(recipe).__name__, name)
                    )
    order = [field.name for field in dataclasses.fields(recipe)]
    return sorted(hyperparams.values(), key=lambda hyperparam: order.index(hyperparam.name))


def _settable_fields(stage: RuleStage | Injected) -> list[str]:
    names = [name for name, value in stage.hyperparameters().items() if value is not None]
    if isinstance(stage, Injected) and stage.factory_declares_fields:
        read = {hyperparam.name for hyperparam in hyperparams_of(stage.wrapped).values()}
        return [name for name in names if name in read]
    return names
