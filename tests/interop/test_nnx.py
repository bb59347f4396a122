"""gradtx.nnx against NNX's own transformations and optax."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import gradtx as g
from tests.flax_nnx import import_nnx
from tests.runs import assert_close, assert_equal, dense, is_rows, normal

nnx = import_nnx()
pytestmark = pytest.mark.usefixtures("standard_promotion")

RNG = np.random.default_rng(0)
BAGS, LABELS = RNG.integers(-1, 50, (12, 8, 3), np.int32), RNG.normal(size=(12, 8)).astype("f")


class Model(nnx.Module):
    def __init__(self, rows=50):
        rngs = nnx.Rngs(0)
        self.embed, self.norm = nnx.Embed(rows, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.3, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, bags):
        pooled = g.lookup(self.embed.embedding[...], bags, combine="mean")
        return self.head(self.dropout(self.norm(pooled)))[:, 0]


def loss(model, bags, labels):
    return jnp.mean((model(bags) - labels) ** 2)


def momentum(library, rate=0.05, **up):
    return library.chain(library.add_decayed_weights(0.1, **up), library.sgd(rate, 0.9, **up))


def start(library, model=None, wrt=nnx.Param, **options):
    model = Model() if model is None else model
    tx = momentum(g, catch_up=True, **options) if library is g else momentum(optax, **options)
    return model, nnx.Optimizer(model, tx, wrt=wrt)


def nnx_step(loss):
    @nnx.jit
    def step(model, optimizer, *batch):
        argnums = nnx.DiffState(0, optimizer.wrt)
        value, grads = nnx.value_and_grad(loss, argnums=argnums)(model, *batch)
        optimizer.update(model, grads)
        return value

    return step


@nnx.jit(donate_argnums=(0, 1))
def own_step(model, optimizer, *batch):
    value, grads = g.nnx.value_and_grad(g.nnx.up_to_date(loss, optimizer))(model, *batch)
    assert is_rows(grads["embed"]["embedding"].get_value())
    optimizer.update(model, grads)
    return value


THEIRS, OURS = nnx_step(loss), g.nnx.train_step(loss, sparse="embed/embedding")


def train(step, pair, numbers=range(4)):
    return np.array([step(*pair, BAGS[n], LABELS[n]) for n in numbers])


def variables(*objects):
    def data(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return [jax.tree.map(data, nnx.to_pure_dict(nnx.state(x))) for x in objects]


def assert_same_model(ours, theirs):
    g.nnx.flush(*ours)
    assert_close(variables(ours[0]), variables(theirs[0]))


@pytest.mark.slow
@pytest.mark.parametrize("step", [OURS, own_step], ids=["train_step", "a step of one's own"])
def test_weights_running_means_and_dropout_advance_as_under_nnx(step):
    ours, theirs = start(g), start(optax)
    table = ours[0].embed.embedding[...]
    assert_close(train(step, ours), train(THEIRS, theirs))
    assert table.is_deleted()
    assert ours[1].step[...] == 4
    for model in ours[0], theirs[0]:
        model.eval()
    held_out = g.nnx.up_to_date(loss, ours[1])(ours[0], BAGS[9], LABELS[9])
    assert_close(held_out, loss(theirs[0], BAGS[9], LABELS[9]))
    assert_same_model(ours, theirs)


def test_a_step_of_ones_own_that_forgets_up_to_date_is_an_error():
    @nnx.jit
    def step(model, optimizer, *batch):
        optimizer.update(model, g.nnx.grad(loss)(model, *batch))

    with pytest.raises(ValueError, match=r"gradtx\.nnx\.up_to_date\(loss, optimizer\)"):
        step.trace(*start(g), BAGS[0], LABELS[0])


def table_of(model):
    return model.embed.embedding[...]


def saved(model):
    return nnx.to_pure_dict(nnx.state(model))["embed"]["embedding"]


USES = {
    "called": lambda model: model.embed(jnp.arange(50)),
    "read": table_of,
    "saved": saved,
    "jitted": nnx.jit(table_of),
    "closed over": lambda model: jax.jit(lambda: table_of(model))(),
    "as a pytree": jax.jit(table_of),
    "split": lambda model: table_of(nnx.merge(*nnx.split(model))),
    "cloned": lambda model: table_of(nnx.clone(model)),
    "copied": lambda model: table_of(copy.deepcopy(model)),
    "as an array": lambda model: np.asarray(model.embed.embedding),
    "exported": lambda model: jax.export.export(jax.jit(lambda: table_of(model)))().call(),
}


@pytest.mark.exhaustive("called", "saved")
@pytest.mark.parametrize("use", USES)
def test_a_model_that_is_used_between_steps_is_up_to_date(use):
    ours, theirs = start(g), start(optax)
    for numbers in [0, 1, 2], [3, 4]:
        assert_close(train(OURS, ours, numbers), train(THEIRS, theirs, numbers))
        assert_close(USES[use](ours[0]), table_of(theirs[0]))
        assert type(ours[0].embed.embedding) is nnx.Param


@pytest.mark.slow
def test_a_model_may_be_edited_or_restored_between_steps():
    ours, theirs = start(g), start(optax)
    best = jax.tree.map(jnp.copy, nnx.state(ours[0], nnx.Param))
    edits = [
        lambda model: model.embed.embedding.__setitem__(slice(25), 0.5),
        lambda model: nnx.update(model, jax.tree.map(jnp.copy, best)),
        lambda model: setattr(model.embed, "embedding", nnx.Param(normal(0, 50, 4))),
    ]
    for edit in edits:
        assert_close(train(OURS, ours), train(THEIRS, theirs))
        edit(ours[0]), edit(theirs[0])
    assert_close(train(OURS, ours), train(THEIRS, theirs))
    assert_close(variables(ours[0]), variables(theirs[0]))


@pytest.mark.slow
def test_a_step_inside_another_jit_leaves_the_model_up_to_date():
    ours, theirs = start(g), start(optax)
    assert_close(train(nnx.jit(OURS), ours), train(THEIRS, theirs))
    assert_close(variables(ours[0]), variables(theirs[0]))


@pytest.mark.slow
def test_steps_evaluations_and_new_rates_do_not_flush(monkeypatch):
    from gradtx.interop.nnx import lagging

    flushes, pair = [], start(g)
    monkeypatch.setattr(lagging, "flush", lambda *x: flushes.append(x) or g.flush(*x))
    train(OURS, pair)
    g.nnx.up_to_date(loss, pair[1])(pair[0], BAGS[0], LABELS[0])
    g.nnx.set_hyperparams(pair[1], learning_rate=0.01)
    train(OURS, pair)
    assert not flushes
    table_of(pair[0]), saved(pair[0])
    assert len(flushes) == 1


def grow(model):
    model.embed.embedding = nnx.Param(jnp.pad(model.embed.embedding[...], [(0, 10), (0, 0)]))


@pytest.mark.slow
def test_a_run_goes_through_an_orbax_resume_and_a_grown_vocabulary(tmp_path):
    ours, theirs = start(g), start(optax)
    train(OURS, ours), train(THEIRS, theirs)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", nnx.state(ours))
        checkpointer.wait_until_finished()
        ours = start(g)
        nnx.update(ours, checkpointer.restore(tmp_path / "run", nnx.state(ours)))
        bare = checkpointer.restore(tmp_path / "run")
    assert_close(train(OURS, ours, [4, 5]), train(THEIRS, theirs, [4, 5]))

    grow(ours[0]), grow(theirs[0])
    assert "trace/trace/embed/embedding" in g.nnx.migrate(*ours).grown
    trace = theirs[1].opt_state[1][0].trace["embed"]["embedding"]
    trace.set_value(jnp.pad(trace[...], [(0, 10), (0, 0)]))
    for step, pair in (OURS, ours), (THEIRS, theirs):
        step(*pair, BAGS[6] + 10, LABELS[6])
    assert_same_model(ours, theirs)

    larger = start(g, Model(60))
    g.nnx.migrate(*larger, old_state=bare["1"]["opt_state"])
    stored = bare["1"]["opt_state"]["trace"]["trace"]["embed"]["embedding"]["value"]
    assert_equal(larger[1].opt_state["trace"]["trace"]["embed"]["embedding"][:50], stored)


def test_one_call_sets_a_rate_resets_the_slots_or_takes_over_from_optax():
    ours, theirs = start(optax), start(optax)
    train(THEIRS, ours), train(THEIRS, theirs)
    g.nnx.migrate(*ours, momentum(g, catch_up=True))
    assert_close(train(OURS, ours, [4, 5]), train(THEIRS, theirs, [4, 5]))
    g.nnx.set_hyperparams(ours[1], learning_rate=0.01)
    g.nnx.reset(*ours, keep_step=False)
    assert ours[1].step[...] == 0
    theirs = start(optax, theirs[0], rate=0.01)
    assert_close(train(OURS, ours), train(THEIRS, theirs))


class Unusual(nnx.Module):
    """A model that shares a table, sows a value, and overwrites a parameter, like WeightNorm."""

    def __init__(self):
        self.left, self.head = nnx.Embed(50, 4, rngs=nnx.Rngs(0)), nnx.Param(jnp.ones(4))
        self.right, self.frozen = self.left, nnx.Param(jnp.ones(()))

    def __call__(self, bags, rngs):
        self.head[...] /= jnp.linalg.norm(self.head[...])
        x = self.left(bags[:, 0]) * self.right(bags[:, 1]) + jax.random.normal(rngs(), (4,))
        self.seen = nnx.Intermediate(x.sum())
        return self.frozen[...] * (x @ self.head[...])


@pytest.mark.slow
def test_shared_sown_overwritten_and_frozen_variables_and_objects_in_the_batch():
    def loss(model, bags, rngs, metric):
        value = jnp.mean((model(bags, rngs) - 1) ** 2)
        metric.update(values=value)
        return value

    def trained(library, step):
        pair = start(library, Unusual(), nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen"))))
        rngs, metric = nnx.Rngs(1), nnx.metrics.Average()
        for bags in BAGS[:3]:
            step(*pair, bags, rngs, metric)
        g.nnx.flush(*pair)
        assert pair[0].left is pair[0].right
        return variables(pair[0], rngs, metric)

    @nnx.jit
    def own_step(model, optimizer, *batch):
        caught_up, argnums = g.nnx.up_to_date(loss, optimizer), nnx.DiffState(0, optimizer.wrt)
        optimizer.update(model, g.nnx.grad(caught_up, argnums=argnums)(model, *batch))

    want = trained(optax, nnx_step(loss))
    assert_close(trained(g, g.nnx.train_step(loss, sparse=True)), want)
    assert_close(trained(g, own_step), want)
    with pytest.raises(ValueError, match=r"adds the variable 'seen'.*MultiSteps"):
        trained(g, g.nnx.train_step(loss, microbatches=2))


class Wrapped(nnx.Module):
    """A model run under transformations that write back every variable, changed or not."""

    def __init__(self, wrap, rows=50):
        self.embed, self.wrap = nnx.Embed(rows, 4, rngs=nnx.Rngs(0)), wrap
        keys = jax.random.split(jax.random.key(0))
        self.layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, bags):
        x = self.wrap(lambda self: self.embed(bags[:, 0]))(self)
        layer = nnx.remat(lambda x, layer: jnp.tanh(layer(x)))
        return nnx.scan(layer, out_axes=nnx.Carry)(x, self.layers).sum(1)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [nnx.remat, nnx.jit], ids=["remat", "jit"])
def test_a_variable_that_only_passes_through_a_transformation_is_not_overwritten(wrap):
    theirs = start(optax, Wrapped(wrap))
    want = train(THEIRS, theirs)
    for step in own_step, g.nnx.train_step(loss, sparse="embed/embedding", microbatches=2):
        assert_close(train(step, ours := start(g, Wrapped(wrap))), want)
        g.nnx.up_to_date(nnx.jit(loss), ours[1])(ours[0], BAGS[0], LABELS[0])
        assert_same_model(ours, theirs)
    assert is_rows(g.grad(loss)(Wrapped(wrap), BAGS[0], LABELS[0]).embed.embedding.get_value())
    large = nnx.eval_shape(lambda: start(g, Wrapped(wrap, 10**7)))
    assert (
        OURS.lower(*large, BAGS[0], LABELS[0]).compile().memory_analysis().temp_size_in_bytes < 2e6
    )


@pytest.mark.slow
def test_a_loss_that_overwrites_a_table_is_right_in_train_step_and_an_error_elsewhere():
    def shrinking(model, bags, labels):
        model.embed.embedding[...] *= 0.9
        return loss(model, bags, labels)

    ours, theirs = start(g), start(optax)
    assert_close(
        train(g.nnx.train_step(shrinking, sparse=True), ours), train(nnx_step(shrinking), theirs)
    )
    train(own_step, ours), train(THEIRS, theirs)
    with pytest.raises(ValueError, match=r"overwrites 'embed/embedding'(.|\n)*nnx\.flush"):
        g.nnx.up_to_date(shrinking, ours[1])(ours[0], BAGS[0], LABELS[0])
    jitted = nnx.jit(lambda model, opt: g.nnx.up_to_date(shrinking, opt)(model, BAGS[0], LABELS[0]))
    jitted(*(clone := nnx.clone(ours)))
    assert jnp.isnan(clone[0].embed.embedding[...]).all()
    assert_same_model(ours, theirs)
    assert_close(jitted(*ours), shrinking(theirs[0], BAGS[0], LABELS[0]))
    narrow = Model()
    narrow.embed.embedding.set_value(narrow.embed.embedding[...].astype(jnp.bfloat16))
    optimizer = nnx.Optimizer(narrow, g.master_weights(g.sgd(0.1)), wrt=nnx.Param)
    train(g.nnx.train_step(shrinking), (narrow, optimizer))
    wide = Model()
    train(nnx_step(shrinking), (wide, nnx.Optimizer(wide, optax.sgd(0.1), wrt=nnx.Param)))
    want = wide.embed.embedding[...]
    error = jnp.abs(narrow.embed.embedding[...].astype(float) - want).max()
    assert error < len(BAGS) * 2**-8 * jnp.abs(want).max()  # One rounding of bfloat16 in each step.


@pytest.mark.slow
def test_several_arguments_and_aux_outside_jit():
    def loss(scale, model, other):
        return scale * (model(BAGS[0]) * other(BAGS[1])).sum(), {"mean": model.norm.mean[...]}

    argnums = 2, 0, nnx.DiffState(1, nnx.PathContains("head"))
    got, want = (
        (grad(loss, argnums=argnums, has_aux=True)(2.0, *models), variables(*models))
        for grad, models in ((x.grad, (Model(), Model())) for x in (g.nnx, nnx))
    )
    assert_close(dense(jax.tree.leaves(got, is_rows)), jax.tree.leaves(want))


@pytest.mark.slow
def test_microbatches_advance_the_model_once_for_each_part_and_arguments_may_be_static():
    def weighted(model, bags, power, labels):
        return jnp.mean((model(bags) - labels) ** {"square": 2}[power])

    ours, (model, optimizer) = start(g), start(optax)
    step = g.nnx.train_step(weighted, sparse=True, microbatches=2, static_argnames="power")
    got = step(*ours, BAGS[0], "square", labels=LABELS[0])
    halves = [nnx.value_and_grad(loss)(model, BAGS[0, x], LABELS[0, x]) for x in np.s_[:4, 4:]]
    want, grads = jax.tree.map(lambda a, b: (a + b) / 2, *halves)
    optimizer.update(model, grads)
    assert_close(got, want)
    assert_same_model(ours, (model, optimizer))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
def test_the_step_copies_no_table(fused):
    def tables():
        model = nnx.Dict({name: Model(10**7) for name in "abc"})
        wrt = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("a")))
        return model, nnx.Optimizer(model, g.adamw(0.1, catch_up=True), wrt=wrt)

    def total(models, *batch):
        return sum(loss(models[name], *batch) for name in "abc")

    step = g.nnx.train_step(total, sparse=True, fused=fused)
    memory = step.lower(*nnx.eval_shape(tables), BAGS[0], LABELS[0]).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2e6
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e3


def test_gradtxs_own_functions_refuse_a_module_that_changes_and_serve_one_that_does_not():
    model, batch, tx = Model(), (BAGS[0], LABELS[0]), momentum(g, catch_up=True)
    for fn in g.grad(loss), nnx.jit(g.grad(loss)), g.up_to_date(loss, tx, tx.init(model)):
        with pytest.raises(TypeError, match=r"changes 'dropout/rngs/count'(.|\n)*gradtx\.nnx\."):
            fn(model, *batch)
    step = g.train_step(lambda w, rngs: w * jax.random.normal(rngs()), tx)
    with pytest.raises(TypeError, match=r"changes 'default/count'(.|\n)*gradtx\.nnx\.train_step"):
        step(1.0, tx.init(1.0), nnx.Rngs(0))
    model.eval()
    got = g.grad(loss)(model, *batch).embed.embedding.get_value()
    assert_close(got.to_dense(), nnx.grad(loss)(model, *batch)["embed"]["embedding"][...])


def test_mistakes_name_their_fix():
    model, optimizer = start(g)
    with pytest.raises(TypeError, match="pass the model before it"):
        OURS(optimizer, model, BAGS[0], LABELS[0])
    with pytest.raises(TypeError, match="but the optimizer is not"):
        nnx.jit(g.nnx.up_to_date(loss, optimizer))(model, BAGS[0], LABELS[0])
    distil = g.nnx.train_step(lambda model, teacher: loss(model, BAGS[0], teacher(BAGS[0])))
    with pytest.raises(ValueError, match="the batch holds the array of"):
        distil(model, optimizer, nnx.clone(model))
    assert np.isfinite(distil(model, optimizer, jax.tree.map(jnp.copy, model)))
    model.norm.bias.set_value(model.norm.scale[...])
    with pytest.raises(ValueError, match="'norm/bias' and 'norm/scale' are one array"):
        train(OURS, (model, optimizer))
    model.norm.bias = model.norm.scale
    assert np.isfinite(train(OURS, start(g, model))).all()
