"""Finding each of gradtx's stages in a state that has optax's form."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from gradtx.base.aliases import OptState
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.transformation import pipeline_of, stages_of
from gradtx.engine.nested import Keys
from gradtx.engine.stage import Stage
from gradtx.interop.optax.injection import InjectedRecipe
from gradtx.interop.optax.recipe import Recipe, transform_of
from gradtx.interop.optax_states import COUNTERPARTS, SCHEDULE, Counterpart
from gradtx.rule.value import hyperparameters_of

Place: TypeAlias = tuple[Hashable, ...]
"""The indices, field names and dict keys that lead to a node of optax's state."""

_AROUND = "inner_state", "base_optimizer_state"


@dataclasses.dataclass
class Link:
    """Where optax keeps one stage's state.

    Attributes:
        at: The node with the stage's own entries, if optax has one.
        form: That node's class, for a rule.
        is_whole: Whether the node is the stage's state as it is, since it is not optax's to shape.
        inners: The links of each chain inside a wrapper, by its keys in the wrapper's state.
        echoes: Nodes with a count that goes with this stage's, and that gradtx has no use for.
        recipe: The call that made the stage, for a wrapper.
    """

    at: Place | None = None
    form: Counterpart | None = None
    is_whole: bool = False
    inners: Mapping[Keys, Sequence["Link"]] = dataclasses.field(default_factory=dict)
    echoes: list[Place] = dataclasses.field(default_factory=list)
    recipe: Any = None


def links_of(member: Any, state: OptState, at: Place = ()) -> list[Link]:
    """Returns a link for each stage of a member, whose own state is at ``at`` in ``state``."""
    if not isinstance(member, Recipe):
        pipeline = pipeline_of(transform_of(member))
        return [Link((*at, *pipeline.keys_of(x)), is_whole=True) for x in pipeline.stages]

    def inside(inner: Any, *keys: Hashable) -> list[Link]:
        return links_of(inner, state, (*at, *keys))

    given, stages = member.arguments, stages_of(member.transform)
    match member.name:
        case "chain":
            if not (
                isinstance(own := get(state, at), tuple | list) and len(own) == len(given["args"])
            ):
                raise misfit(
                    f"a chain of {len(given['args'])} needs a tuple of that many states", at
                )
            return [x for n, each in enumerate(given["args"]) for x in inside(each, n)]
        case "named_chain" if given.get("args"):
            return [Link(inners={(): inside(each, name)}) for name, each in given["args"]]
        case "masked":
            return [Link(inners={(): inside(given["inner"], "inner_state")})]
        case "selective_transform":
            return [Link(inners={(): inside(given["optimizer"], *_group("train"))})]
        case "partition":
            groups = given["transforms"].items()
            return [Link(inners={(str(k),): inside(x, *_group(k)) for k, x in groups})]
        case "muon":
            chains = {k: list(x.stages.values()) for k, x in stages[0].inners().items()}
            return [
                Link(inners={k: _matched(x, state, (*at, *_group(*k))) for k, x in chains.items()})
            ]
        case "schedule_free":
            base = inside(given["base_optimizer"], "base_optimizer_state")
            return [*base, *_matched(stages[-1:], state, at, ("base_optimizer_state",))]
        case "lbfgs" if given.get("linesearch") is not None:
            search = inside(given["linesearch"], 2)
            return [*_matched(stages[: -len(search)], state, at, (2,)), *search]
    if isinstance(member, InjectedRecipe):
        return [
            Link(at, inners={("inner_state",): inside(member.inner, "inner_state")}, recipe=member)
        ]
    if isinstance(member.transform, Wrapper):
        wrapped = member.transform.inner_fields().items()
        return [Link(at, inners={keys: inside(given[name], *keys) for name, keys in wrapped})]
    return _matched(stages, state, at)


def _group(label: Hashable) -> Place:
    return "inner_states", label, "inner_state"


def _matched(
    stages: Sequence[Stage], state: OptState, at: Place, without: Place | None = None
) -> list[Link]:
    """Pairs an optimizer's stages with its nodes in order, leaving out those that keep nothing."""
    nodes = dict(_nodes(get(state, at), at, without and (*at, *without)))
    links = []
    for stage in stages:
        has_schedule = any(map(callable, hyperparameters_of(stage.value).values()))
        needs_count = has_schedule or getattr(stage.value, "bias_correction", False)
        forms = COUNTERPARTS.get(stage.stage_name, (SCHEDULE,) if has_schedule else ())
        fit = [x for x in forms if x.has_count or not needs_count]
        if forms and not fit:
            raise TypeError(
                f"{stage.user_facing_name} has a schedule for which optax's state has no count. "
                "Wrap it in inject_hyperparams."
            )
        found = (Link(k, x) for k, fields in nodes.items() for x in fit if fields == set(x.fields))
        links.append(link := next(found, Link()))
        if link.at is not None:
            del nodes[link.at]
        elif forms:
            raise misfit(f"{stage.user_facing_name} needs a {fit[0].name}", at)
    counted = [x for x in links if x.form and x.form.has_count]
    for place, fields in nodes.items():
        if fields != set(SCHEDULE.fields):
            raise misfit(f"{stages[0].user_facing_name} has no use for {sorted(fields)}", place)
        if counted:
            counted[-1].echoes.append(place)
    return links


def _nodes(node: object, at: Place, without: Place | None) -> Iterator[tuple[Place, set[str]]]:
    """Yields the places and fields of the NamedTuples that hold arrays of one optimizer."""
    if not isinstance(node, tuple | list) or at == without:
        return
    fields = getattr(node, "_fields", None)
    if fields and set(fields).difference(_AROUND):
        yield at, set(fields)
    for key in range(len(node)) if fields is None else (x for x in fields if x in _AROUND):
        yield from _nodes(get(node, (key,)), (*at, key), without)


def get(state: OptState, at: Place) -> Any:
    for depth, key in enumerate(at):
        try:
            state = getattr(state, key) if _is_field(state, key) else state[key]  # type: ignore[call-overload]
        except (LookupError, TypeError):
            raise misfit(f"a {type(state).__name__} has no entry {key!r}", at[:depth]) from None
    return state


def put(state: OptState, at: Place, value: Any) -> OptState:
    if not at:
        return value
    key: Any = at[0]
    new = put(get(state, (key,)), at[1:], value)
    if isinstance(state, Mapping):
        return type(state)({**state, key: new})  # type: ignore[call-arg]
    if _is_field(state, key):
        return state._replace(**{key: new})
    return type(state)((*state[:key], new, *state[key + 1 :]))


def _is_field(node: object, key: Hashable) -> bool:
    return key in getattr(node, "_fields", ())


def misfit(fact: str, at: Place) -> ValueError:
    where = f" at {'/'.join(map(str, at))!r}" if at else ""
    return ValueError(
        f"this is not a state of this optimizer: {fact}{where}.\n"
        "  Call update(grads, state, params) with what its init(params) returned, or convert the "
        "state with gradtx.migrate."
    )
