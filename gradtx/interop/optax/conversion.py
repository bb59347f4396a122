"""Moving the arrays of a state between gradtx's form and optax's.

What optax does not keep is made up from constants, so none of it is left in a compiled step.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, PyTree
from gradtx.base.paths import Leaves, Path, join
from gradtx.engine import nested
from gradtx.engine.layout import codecs_of
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.slow_weights import SLOW
from gradtx.engine.stage import Stage
from gradtx.engine.store import counted_paths
from gradtx.interop.optax import reshaping
from gradtx.interop.optax.foreign_member import has_masked_node
from gradtx.interop.optax.links import Link, get, misfit, put
from gradtx.interop.optax.rounding import narrowed, widened
from gradtx.interop.optax_states import Counterpart
from gradtx.rule.slots import COUNT, LEAF_COUNTS, OVERRIDES, ShapedSlot
from gradtx.storage.codec import Codec

Entries = dict[str, Any]


@dataclasses.dataclass
class Import:
    """Reads a state in optax's form.

    Attributes:
        state: That state.
        like: The parameters, or failing those the gradients.
        counts: The step counts that have been read.
    """

    state: OptState
    like: Leaves
    counts: list[Array] = dataclasses.field(default_factory=list)

    def chain(self, pipeline: Pipeline, links: Sequence[Link], base: OptState = None) -> OptState:
        """Returns gradtx's state. ``base`` is an earlier one, for what optax does not keep."""
        bases = {} if base is None else pipeline.unpack(base)
        stages = zip(pipeline.stages.items(), links, strict=True)
        return pipeline.pack({k: self._stage(x, link, bases.get(k)) for (k, x), link in stages})

    def _stage(self, stage: Stage, link: Link, base: OptState) -> OptState:
        node = None if link.at is None else get(self.state, link.at)
        if link.is_whole:
            return node
        if isinstance(stage, RuleStage):
            return self._rule(stage, link, node, base)
        state: Any = {}
        if link.at is not None:
            wanted = {*stage.layout(), *(keys[0] for keys in link.inners)} - {SLOW}
            if missing := wanted.difference(getattr(node, "_fields", ())):
                raise misfit(f"{stage.user_facing_name} needs {sorted(missing)}", link.at)
            state = self._entries(stage, link, node, _own_fields(node, link), base)
        for keys, inner in stage.inners().items():
            own = self.chain(inner, link.inners[keys], base and nested.get(base, keys))
            state = {**state, keys[0]: own} if keys else own
        state_type = getattr(stage, "state_type", None)
        return state_type(**state) if state_type else state

    def _rule(self, stage: RuleStage, link: Link, node: Any, base: OptState) -> Entries:
        state = {COUNT: np.int32(0)} if base is None else dict(base)
        if base is None and (names := stage.hyperparameters()):
            state[OVERRIDES] = dict.fromkeys(names, np.zeros(3, np.float32))
        if link.form:
            layout = stage.layout()  # Of two fields with one key, the first is read.
            fields = {k: x for k, x in reversed(list(link.form.fields.items())) if x in layout}
            state |= self._entries(stage, link, node, fields, base)
        if stage.codecs:
            size = max(len(counted_paths(Leaves(state[x.name]) for x in stage.codecs)), 1)
            counts = jnp.full(size, state[COUNT])
            if base is not None and base[LEAF_COUNTS].shape == counts.shape:
                counts = jnp.where(state[COUNT] == base[COUNT], base[LEAF_COUNTS], counts)
            state[LEAF_COUNTS] = counts
        return state

    def _entries(
        self, stage: Stage, link: Link, node: Any, fields: Mapping[str, Any], base: OptState
    ) -> Entries:
        entries = {key: jax.tree.map(widened, getattr(node, x)) for x, key in fields.items()}
        if COUNT in entries:
            entries[COUNT] = jnp.asarray(entries[COUNT], jnp.int32)
        entries |= reshaping.of(stage).imported(entries, stage, link, base)
        for codec in (x for x in codecs_of(stage.layout()) if entries.get(x.name) is not None):
            slots = Leaves(entries[codec.name])
            needed = {k: x for k, x in slots.items() if _needs_slot(codec, self.like.get(k))}
            # init may have been given whole numbers.
            whole = {k: x for k, x in needed.items() if dtypes.is_kind(x, jnp.integer)}
            needed |= {k: jnp.asarray(x, float) for k, x in whole.items()}
            entries[codec.name] = slots.rebuild(needed)
        self.counts += [entries[COUNT]] if COUNT in entries else []
        return entries


def _needs_slot(codec: Codec, param: object) -> bool:
    """optax keeps arrays for integers too, and placeholders for unused factors."""
    if param is None:
        return True
    is_used = (
        isinstance(codec.slot, ShapedSlot)
        or codec.slot.kept_axes(dtypes.shape_of(param)) is not None
    )
    return is_used and dtypes.is_trainable(param)


def _own_fields(node: Any, link: Link) -> dict[str, str]:
    return {x: x for x in node._fields if (x,) not in link.inners}


@dataclasses.dataclass
class Export:
    """Writes gradtx's state into one in optax's form, whose structure and dtypes it keeps.

    Attributes:
        state: The state before the step, or a blank one. It is replaced as the stages are written.
        count: A step count, if optax keeps any, for the noise with which 16-bit slots are rounded.
    """

    state: OptState
    count: Array | None = None

    def chain(self, pipeline: Pipeline, links: Sequence[Link], new: OptState) -> OptState:
        states = pipeline.unpack(new)
        for (name, stage), link in zip(pipeline.stages.items(), links, strict=True):
            if link.at is not None:
                node = self._node(stage, link, get(self.state, link.at), states[name])
                self.state = put(self.state, link.at, node)
            for place in link.echoes:
                self.state = put(self.state, (*place, COUNT), jnp.array(states[name][COUNT]))
            for keys, inner in link.inners.items():
                self.chain(stage.inners()[keys], inner, nested.get(states[name], keys))
        return self.state

    def _node(self, stage: Stage, link: Link, old: Any, new: OptState) -> Any:
        if link.is_whole:
            return Leaves(old).rebuild(Leaves(new)) if has_masked_node(old) else new
        form: Counterpart | None = link.form
        fields = form.fields if form else _own_fields(old, link)
        entries = nested.entries(new)
        values = {x: entries[key] for x, key in fields.items() if key and key in entries}
        values |= reshaping.of(stage).exported(entries, old, stage, link)
        slots = {x.name: x.slot for x in codecs_of(stage.layout())}
        for name in values.keys() - reshaping.of(stage).replaced:
            slot, at = slots.get(fields[name] or ""), (*map(str, link.at or ()), name)
            values[name] = self._in_form(values[name], getattr(old, name), at, slot)
        return old._replace(**values)

    def _in_form(self, new: PyTree, old: PyTree, at: Path, slot: Any) -> PyTree:
        given, before = Leaves(new), Leaves(old)

        def one(path: Path, like: Any) -> Any:
            if like is None or (array := given.get(path)) is None:
                return like
            dtype = dtypes.dtype_of(like)
            if dtypes.is_kind(array, jax.dtypes.prng_key):
                return array
            # Squares underflow in float16, and a number that was typed in may have been whole.
            is_too_narrow = slot is not None and slot.real and dtype == np.float16
            if is_too_narrow or dtypes.is_trainable(array) != dtypes.is_trainable(like):
                dtype = dtypes.dtype_of(array)
            array = narrowed(array, dtype, self.count, join((*at, *path)))
            return array if slot else jnp.array(array)  # Two fields must not share a buffer.

        return before.rebuild({path: one(path, x) for path, x in before.items()})
