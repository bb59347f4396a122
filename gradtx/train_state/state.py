"""The class ``TrainState``."""

from __future__ import annotations

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, OptState, Params, Selector, TransformationLike, Updates
from gradtx.interop import flax_checkpoints as checkpoints
from gradtx.interop.adapters import adapter_of, own_form
from gradtx.rule.slots import incremented
from gradtx.sparse.collective import AxisName
from gradtx.sparse.indexing import ArrayOrList, check_fits_32_bits
from gradtx.state import flush, hyperparams, migrate, reset
from gradtx.state.migrate import Report
from gradtx.state.summary import Summary
from gradtx.train_state import editing, lag, writing
from gradtx.train_state.evaluation import evaluated
from gradtx.train_state.fields import check_known, declared_fields, is_static, with_defaults
from gradtx.train_state.lag import Lag
from gradtx.train_state.partial_restore import Flattened
from gradtx.train_state.plan import Plan, Stored, start
from gradtx.train_state.reads import Read
from gradtx.train_state.step import step_for
from gradtx.train_state.summary import summary_of
from gradtx.training.interrupts import Undo, if_never_received, place_of, without_losing
from gradtx.training.microbatches import Weight
from gradtx.training.step import Options

T = TypeVar("T")

_OWN_FIELDS = "step", "params", "opt_state", "tx", "apply_fn"


@jax.tree_util.register_pytree_with_keys_class
class TrainState:
    """The weights and the optimizer's state as one value, trained at the cost of the rows touched.

    ``minimize`` takes a step. It finds the embedding tables in your loss, and works only on the
    rows that the batch reads. Any other row gets the momentum and weight decay that it missed when
    it is next read, so ``params`` and ``opt_state`` are always those of dense training. A table
    whose optimizer has no such shortcut takes dense steps, and ``summary`` says why.

    It is an immutable pytree that can stand in for Flax's ``TrainState``. Build it with ``create``.
    To add fields, such as batch statistics, subclass it and annotate them. orbax and
    ``flax.serialization`` save and restore the whole state. To export the weights, save ``params``.

    Args:
        params: The parameters: any pytree, such as Linen's dict or an Equinox module. They are
            copied, so your own arrays stay valid.
        tx: The optimizer, from gradtx or optax. Only gradtx's take sparse steps.
        apply_fn: The model's function. It is only kept for you, as ``state.apply_fn``.
        opt_state: A state of ``tx`` to resume from. By default, ``tx.init(params)``.
        step: The number of steps taken so far.
        fields: The values of a subclass's fields.

    Examples:
        Row 0 is only in the first batch. Its momentum moves it in the second step too.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(table, ids):
        ...     return table[ids].sum()
        >>> tx = gradtx.sgd(1.0, momentum=0.5)
        >>> state = gradtx.TrainState.create(params=jnp.zeros(10_000), tx=tx)
        >>> for row in (0, 1):
        ...     state, value = state.minimize(loss, jnp.array([row]))
        >>> print(state.step, state.params[:3])
        2 [-1.5 -1.   0. ]
    """

    step: Array
    """The number of steps taken, as an ``int32`` scalar."""
    apply_fn: Any
    """The function that was given to ``create``."""

    _fields_by_name: ClassVar[dict[str, dataclasses.Field[Any]]] = {}
    _plan: Plan
    _arrays: Stored
    _lag: Lag | None
    _reads: list[Read]

    def __init__(
        self,
        *,
        params: Params,
        tx: TransformationLike,
        apply_fn: Callable[..., object] | None = None,
        opt_state: OptState = None,
        step: ArrayLike = 0,
        **fields: object,
    ) -> None:
        name = type(self).__name__
        check_known(name, fields, [*_OWN_FIELDS, *self._fields_by_name])
        fields = with_defaults(name, self._fields_by_name, fields)
        opt_state = None if opt_state is None else own_form(tx, opt_state, params)
        plan, arrays = start(tx, params, opt_state)
        step = editing.as_step(step, arrays)
        self._set(_plan=plan, _arrays=arrays, _lag=lag.ALL_DENSE, step=step, apply_fn=apply_fn)
        self._set(**fields)

    @classmethod
    def create(
        cls,
        *,
        params: Params,
        tx: TransformationLike,
        apply_fn: Callable[..., object] | None = None,
        opt_state: OptState = None,
        **fields: Any,
    ) -> Self:
        """Returns a state at step 0. The class's description has the arguments."""
        return cls(params=params, tx=tx, apply_fn=apply_fn, opt_state=opt_state, **fields)

    @property
    def tx(self) -> TransformationLike:
        """The optimizer that was given to ``create``."""
        return self._plan.tx

    @property
    def params(self) -> Params:
        """The weights, where dense training would have put them.

        The first read from each state costs one pass over the weights. The arrays are copies, which
        no later step deletes. To evaluate often, ``evaluate`` is cheaper.
        """

        def read(plan: Plan, stored: Stored) -> Params:
            if editing.holds_arrays(stored):
                return plan.forms.weights.tree(lag.current_weights(plan, stored, self._batch_axes))
            return plan.unpack(stored)[0]

        return self._read("params", read)

    @property
    def opt_state(self) -> OptState:
        """The optimizer's state, as ``tx.init`` shapes it and dense training would have left it.

        The first read from each state costs one pass. The arrays are copies, as in ``params``.
        """
        return self._read(
            "opt_state", functools.partial(editing.opt_state_of, batch_axes=self._batch_axes)
        )

    def minimize(
        self,
        loss: Callable[..., Any],
        /,
        *batch: Any,
        sparse: Selector = True,
        has_aux: bool = False,
        axis_name: AxisName | None = None,
        fused: bool | None = None,
        microbatches: int = 1,
        weight: Weight | None = None,
        static_argnames: str | Iterable[str] = (),
        rounding_key: Array | None = None,
        **keywords: Any,
    ) -> tuple[Self, Any]:
        """Takes one jitted training step in place, and returns the next state and the loss.

        Continue with the state that it returns: the step uses up this one, and any that shares its
        arrays through ``replace`` or ``set_hyperparams``. What you have read from ``params`` and
        ``opt_state`` stays valid. After Ctrl-C or an error, this state is whole.

        The step is compiled once for each loss function, so define the loss outside your loop. It
        also works inside ``jit``, ``scan``, ``pmap`` and ``shard_map``. Only the outermost ``jit``
        or ``pmap`` can work in place, so give it ``donate_argnums`` for the state.

        With float16 weights the step scales the loss, as ``dynamic_loss_scale`` does.

        Args:
            loss: A function ``loss(params, *batch, **keywords)`` that returns a real scalar, or
                ``(scalar, aux)`` with ``has_aux``.
            batch: The loss's other arguments.
            sparse: ``True`` takes a sparse step for every table that allows one, and ``False`` for
                none. A selector, such as ``"*/embedding"``, names exactly those tables, and makes
                it an error if the loss or the optimizer would need a dense step for one of them.
            has_aux: Whether the loss returns ``(loss, aux)``. The second result is then that pair.
            axis_name: Under ``pmap`` or ``shard_map``, the axis over which to average.
            fused: Whether to use native CPU kernels, as in ``train_step``.
            microbatches: The number of equal parts in which to run the batch, as in ``train_step``.
            weight: How much each microbatch or device counts, as in ``train_step``.
            static_argnames: The arguments of the loss that are not traced, such as a flag.
            rounding_key: A new PRNG key for each step, for the stochastic rounding of 16-bit
                weights. By default the noise comes from the step count.
            keywords: Passed on to the loss.

        Returns:
            ``(state, loss)``, where the loss is that of the weights before the step.
        """
        stored = self._stored
        options = Options(sparse, has_aux, axis_name, fused, microbatches, weight)
        step = step_for(self._plan.seeing(stored), loss, options, static_argnames)
        given = step.batch(batch, keywords), rounding_key
        editing.check_is_one_copy("minimize", self._batch_axes)
        if editing.is_transformed((self.step, stored, given)):
            stored, count, output = step.traced(stored, self.step, *given)
            return self._with(_arrays=stored, _lag=None, step=count), output
        run = step.prepared(stored, self.step, self._lag, *given)
        caller = place_of(sys._getframe().f_back)

        def call() -> tuple[Self, Any]:
            stored, count, known, output = run()
            return self._succeeded_by(caller, _arrays=stored, _lag=known, step=count), output

        return without_losing(call, stored, lambda result: self._become(result[0]))

    def apply_gradients(self, *, grads: Updates, **fields: Any) -> Self:
        """Takes a step with gradients of your own, as Flax's ``TrainState`` does.

        Args:
            grads: The gradients at ``params``. Each leaf is an array, ``SparseRows`` or ``None``.
            fields: New values for other fields, as in ``replace``.

        Returns:
            The next state. This one stays valid.
        """
        stored = self._stored
        stored = lag.with_gradients(self._plan, stored, grads, self.step)
        return self._with(_arrays=stored, _lag=None, step=incremented(self.step)).replace(**fields)

    def evaluate(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Returns ``fn(state.params, *args, **kwargs)``, at the cost of the rows that it looks up.

        A table that ``fn`` reads whole, as in scoring a catalogue, is caught up into one temporary
        of its size. To score many batches that way, read ``params`` once instead.

        Args:
            fn: Any function whose first argument is the parameters.
            args: Its other arguments.
            kwargs: Its keyword arguments.
        """
        if self._batch_axes or any(x.name == "params" and x.is_usable for x in self._reads):
            check_fits_32_bits((args, kwargs), "evaluate")
            return fn(self.params, *args, **kwargs)
        result = evaluated(self._plan, self._stored, fn, (args, kwargs))
        return editing.apart_from(result, self._stored)

    def write_rows(self, path: str, ids: ArrayOrList, values: ArrayOrList) -> Self:
        """Sets some rows of a table and starts their slots afresh, at the cost of those rows.

        Use it to give a row to a new item, or to load rows from elsewhere. The rows' moments,
        averages and accumulated gradients become what ``init`` would make them, and they owe no
        missed steps. Step counts go on, and so do statistics that mix rows, such as SOAP's.
        FTRL computes a weight from its slots, so it keeps no more of a written row than of an
        initial one.

        It works in place and uses up this state, as ``minimize`` does. Inside your own ``jit``,
        donate the state. Each new number of ids is compiled once, so pad them to a few lengths.

        Args:
            path: The table's path, such as ``"items/embedding"``, or a glob that names only it.
            ids: Integers of any shape, where ``-1`` is padding. If an id repeats, its last row
                counts. Any other id outside the table is an error, or under ``jit`` writes nothing.
                For stacked tables, a pair ``(tables, rows)``, as in ``stack[tables, rows]``.
            values: One row for each id. They are rounded to the table's dtype.

        Returns:
            The next state.

        Examples:
            Row 0 loses its momentum, and so stays where it is put.

            >>> import jax.numpy as jnp, gradtx
            >>> def loss(params, ids):
            ...     return params["items"][ids].sum()
            >>> tx = gradtx.sgd(1.0, momentum=0.5)
            >>> state = gradtx.TrainState.create(params={"items": jnp.zeros(10_000)}, tx=tx)
            >>> state, _ = state.minimize(loss, jnp.array([0, 1]))
            >>> state = state.write_rows("items", [0], [7.0])
            >>> state, _ = state.minimize(loss, jnp.array([2, 3]))
            >>> print(state.params["items"][:3])
            [ 7.  -1.5 -1. ]
        """
        stored = self._stored
        editing.check_is_one_copy("write_rows", self._batch_axes)
        is_transformed = editing.is_transformed((stored, ids, values))
        run = writing.prepared(self._plan, stored, path, ids, values, not is_transformed)
        if is_transformed:
            return self._with(_arrays=run())
        caller = place_of(sys._getframe().f_back)
        return without_losing(
            lambda: self._succeeded_by(caller, _arrays=run()), stored, self._become
        )

    def replace(self, **changes: Any) -> Self:
        """Returns a state with new values for some fields, as if dense training had been edited.

        Args:
            changes: New values for ``params``, ``opt_state``, ``tx``, ``step``, ``apply_fn`` or a
                subclass's fields. The first three cost one pass. If the new ``params`` or ``tx``
                need another ``opt_state``, pass that too, or use ``migrate``. An argument that
                differs in the new ``tx`` replaces its value from ``set_hyperparams``.
        """
        check_known(type(self).__name__, changes, [*_OWN_FIELDS, *self._fields_by_name])
        stored = self._stored
        if "step" in changes:
            changes["step"] = editing.as_step(changes["step"], stored)
        if edits := {k: changes.pop(k) for k in ("params", "opt_state", "tx") if k in changes}:
            if "opt_state" in edits:
                edits["opt_state"] = editing.new_state(self._plan, stored, self._batch_axes, edits)
            return self._edited(**edits)._with(**changes)
        return self._with(**changes)

    def hyperparams(self) -> dict[str, Array]:
        """Returns the hyperparameters that the next step will use, as ``gradtx.hyperparams``."""
        return hyperparams.hyperparams(self._plan.transform, self._plan.settings(self._stored))

    def set_hyperparams(self, /, **values: ArrayLike | None) -> Self:
        """Returns a state with new hyperparameters, as ``gradtx.set_hyperparams`` does.

        A new learning rate, weight decay or momentum costs nothing. A new value for a rule such as
        Adam's, like ``eps``, costs one pass.

        Args:
            values: The new values, under the names that ``hyperparams`` shows.
        """
        stored = self._stored
        plan, known = self._plan, self._lag
        if hyperparams.needs_flush(plan.transform, values):
            stored, known = lag.current(plan, stored, self._batch_axes), None
        return self._with(_arrays=editing.with_hyperparams(plan, stored, values), _lag=known)

    def reset(self, *, where: Selector = None, keep_step: bool = True) -> Self:
        """Returns a state whose moments are back at their initial values, as in ``gradtx.reset``.

        Args:
            where: The parameters whose moments to clear. By default, all.
            keep_step: Whether schedules and bias corrections continue. If ``False``, and without
                ``where``, ``step`` restarts too.
        """
        if self._batch_axes:
            return jax.vmap(lambda x: x.reset(where=where, keep_step=keep_step))(self)
        cleared = reset.reset(
            self._plan.transform, self._own_state, self.params, where=where, keep_step=keep_step
        )
        step = self.step if keep_step or where is not None else jnp.zeros_like(self.step)
        return self._edited(opt_state=cleared).replace(step=step)

    def migrate(
        self, *, params: Params = None, tx: TransformationLike | None = None
    ) -> tuple[Self, Report]:
        """Continues with a changed model or optimizer, and keeps what fits, as ``gradtx.migrate``.

        Args:
            params: The new parameters, such as those with a larger vocabulary or a new layer.
            tx: The new optimizer.

        Returns:
            ``(state, report)``. Print the report to see what was kept.
        """
        editing.check_no_batch_axes("migrate", self._batch_axes)
        params, tx = self.params if params is None else params, self.tx if tx is None else tx
        opt_state, report, old_keys = migrate.migrated(self._own_state, tx, params, self.tx)
        opt_state = editing.with_new_arguments(self._plan, tx, opt_state, old_keys)
        return self._edited(params=params, tx=tx, opt_state=opt_state), report

    def averaged_params(self) -> Params:
        """Returns the average of the weights that the optimizer's ``params_ema`` keeps."""
        if self._batch_axes:
            return jax.vmap(type(self).averaged_params)(self)
        return flush.averaged_params(self._plan.transform, self._own_state, self.params)

    def summary(self, loss: Callable[..., Any], /, *batch: Any, **keywords: Any) -> Summary:
        """Describes the step that ``minimize`` takes with these arguments, and does not run it.

        Args:
            loss: The loss, as for ``minimize``.
            batch: The loss's other arguments.
            keywords: The options and keywords of ``minimize``.

        Returns:
            What ``gradtx.summary`` returns. Its ``steps[path]`` is the pair ``(sparse, reason)``:
            whether the leaf's step is sparse, and why or why not.
        """
        return summary_of(
            self._plan.seeing(self._stored), self._stored, self.step, loss, batch, keywords
        )

    # The rest makes the class an immutable pytree.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._fields_by_name = cls._fields_by_name | declared_fields(cls, _OWN_FIELDS)
        jax.tree_util.register_pytree_with_keys_class(cls)

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(
            f"a TrainState is immutable. Write state = state.replace({name}=...)."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(step={self.step}, tx={self.tx!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        children, static = self.tree_flatten_with_keys()
        return self.tree_unflatten, (static, [child for _, child in children])

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # Flax may be imported after this state was made. It asks for the class before it saves.
        checkpoints.register_with_flax(type(self))
        return type(self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.GetAttrKey(k), x) for k, x in self._children().items()]
        static = (getattr(self, k) for k, x in self._fields_by_name.items() if is_static(x))
        plan = self._plan.seeing(self._arrays)
        plan.flattened = Flattened(self.step, self._arrays)
        return children, (plan, self.apply_fn, *static)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        fields, state = cls._fields_by_name.items(), object.__new__(cls)
        names = ["_plan", "apply_fn", *(k for k, x in fields if is_static(x))]
        names += ["step", "_arrays", *(k for k, x in fields if not is_static(x))]
        state._set(**dict(zip(names, (*static, *children), strict=True)), _lag=None)
        if state._plan.flattened:
            state._plan.flattened.check(state.step, state._arrays)
        return state

    def _children(self) -> dict[str, Any]:
        own = {k: getattr(self, k) for k, x in self._fields_by_name.items() if not is_static(x)}
        return {"step": self.step, checkpoints.INTERNAL: self._stored, **own}

    @property
    def _stored(self) -> Stored:
        """The arrays, with any edits that the user has made to ``params`` or ``opt_state``."""
        editing.check_not_used_up(self._arrays)
        if edits := {x.name: x.tree for x in self._reads if x.is_usable and x.is_edited}:
            reads = [Read.of(x.name, x.tree) if x.name in edits else x for x in self._reads]
            self._become(self._with().replace(**edits))
            self._reads.extend(reads)
        return self._arrays

    @property
    def _batch_axes(self) -> int:
        """The number of leading axes that ``pmap`` or ``vmap`` has added to every array."""
        return len(dtypes.shape_of(self.step))

    @property
    def _own_state(self) -> OptState:
        """``opt_state``, in gradtx's form even if the optimizer is from ``gradtx.optax``."""
        if not adapter_of(self.tx):
            return self.opt_state
        return editing.own_state_of(self._plan, self._stored, self._batch_axes)

    @property
    def _saves_as_flax_does(self) -> bool:
        return not self._batch_axes and editing.fits_optax_form(self._plan, self._stored)

    def _edited(self, **edits: Any) -> Self:
        plan, stored = editing.edited(self._plan, self._stored, self._batch_axes, **edits)
        return self._with(_plan=plan, _arrays=stored, _lag=None)

    def _read(self, name: str, read: Callable[[Plan, Stored], Any]) -> Any:
        for each in (x for x in self._reads if x.name == name and x.is_usable):
            return each.tree
        stored = self._stored
        editing.check_no_arithmetic(self.step)
        with editing.outside_any_trace_if_concrete(stored):
            self._reads.append(Read.of(name, read(self._plan, stored)))
        return self._reads[-1].tree

    def _set(self, **values: object) -> None:
        for name, value in {**values, "_reads": [], "_watch": None}.items():
            object.__setattr__(self, name, value)

    def _with(self, **changes: object) -> Self:
        new = object.__new__(type(self))
        new._set(**vars(self) | changes)
        return new

    def _succeeded_by(self, caller: object, **changes: object) -> Self:
        """Returns the next state. If an exception keeps it from the caller, this one becomes it."""
        new = self._with(**changes)
        this, fields = weakref.ref(self), vars(new)
        watch = if_never_received(new, caller, lambda: (x := this()) and x._set(**fields))
        object.__setattr__(self, "_watch", watch)
        return new

    def _become(self, other: Self) -> Undo:
        before = dict(vars(self))
        self._set(**vars(other))
        return lambda: self._set(**before)
