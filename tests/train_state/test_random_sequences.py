"""Random chains, and random sequences of steps, reads, edits, saves and new hyperparameters.

The reference is optax with ``jax.grad``. It gets each new hyperparameter as a new optimizer.
"""

import random

import jax
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx as g
from tests.runs import assert_close
from tests.train_state.problem import batches, create, distance, loss, start, train_dense

pytestmark = pytest.mark.usefixtures("standard_promotion")

# Each takes the library, and the values of the hyperparameters that a sequence may change.
BEFORE = [
    lambda m, h: m.identity(),
    lambda m, h: m.clip_by_global_norm(1.0),
    lambda m, h: m.clip(0.5),
]
MOMENTS = [
    lambda m, h: m.scale_by_adam(h["b1"], eps=h["eps"]),
    lambda m, h: m.scale_by_adam(h["b1"], 0.95, eps=h["eps"], nesterov=True),
    lambda m, h: m.scale_by_amsgrad(h["b1"], eps=h["eps"]),
    lambda m, h: m.scale_by_yogi(h["b1"], eps=h["eps"]),
    lambda m, h: m.scale_by_rms(eps=h["eps"]),
    lambda m, h: m.scale_by_rss(eps=h["eps"]),
    lambda m, h: m.trace(0.9),
]
AFTER = [
    lambda m, h: m.identity(),
    lambda m, h: m.add_decayed_weights(h["weight_decay"]),
    lambda m, h: m.ema(0.5),
    lambda m, h: m.scale_by_schedule(m.linear_schedule(1.0, 0.5, 20)),
    lambda m, h: m.clip(1.0),
]
WRAPPERS = [
    lambda m, tx: tx,
    lambda m, tx: m.apply_if_finite(tx, 2),
    lambda m, tx: m.partition({"all": tx}, lambda params: dict.fromkeys(params, "all")),
]
CHOICES = {
    "learning_rate": [0.01, 0.003, 0.02],
    "eps": [1e-6, 1e-2],
    "b1": [0.9, 0.5, 0.95],
    "weight_decay": [0.1, 0.0, 1.0],
}


class Runs:
    """Both runs. Each public method does one thing to both, and checks anything that it reads."""

    def __init__(self, seed):
        self.rng, self.ids = random.Random(seed), iter(batches(200, seed))
        stages = [*map(self.rng.choice, (BEFORE, MOMENTS)), *self.rng.sample(AFTER, 2)]
        self.stages, self.wrap = stages, self.rng.choice(WRAPPERS)
        self.values = {name: x[0] for name, x in CHOICES.items()}
        self.state, self.theirs = create(self._build(g)), self._build(optax)
        self.params, self.opt_state = start(), self.theirs.init(start())
        self.kept = []

    def _build(self, m):
        rate = m.scale_by_learning_rate(self.values["learning_rate"])
        return self.wrap(m, m.chain(*(x(m, self.values) for x in self.stages), rate))

    def _dense_step(self):
        ids = next(self.ids)
        self.params, self.opt_state = train_dense(self.theirs, [ids], self.params, self.opt_state)
        return ids

    def steps(self):
        for _ in range(self.rng.randint(1, 6)):
            self.state, _ = self.state.minimize(loss, self._dense_step())

    def flax_style_step(self):
        grads = self.rng.choice([jax.grad, g.grad])(loss)(self.state.params, self._dense_step())
        self.state = self.state.apply_gradients(grads=grads)

    def keep_the_weights(self):
        self.kept.append((self.state.params, self.params))

    def evaluate(self):
        ids = np.arange(64, dtype=np.int32)
        assert_close(self.state.evaluate(loss, ids), loss(self.params, ids), 4e-5)

    def edit_a_row(self):
        row = self.rng.randrange(8)
        ours, self.params = (
            {**x, "table": x["table"].at[row].set(start()["table"][row])}
            for x in (self.state.params, self.params)
        )
        self.state = self.state.replace(params=ours)

    def save_and_restore(self):
        saved = serialization.to_bytes(self.state)
        self.state = serialization.from_bytes(create(self.state.tx), saved)

    def resume_from_the_pair(self):
        pair = {name: getattr(self.state, name) for name in ("params", "opt_state", "tx")}
        self.state = g.TrainState.create(**pair)

    def change_a_hyperparameter(self):
        known = {key.rpartition(".")[2] for key in self.state.hyperparams()}
        name = self.rng.choice(sorted(known & CHOICES.keys()))
        self.values[name] = self.rng.choice(CHOICES[name])
        self.state = self.state.set_hyperparams(**{name: self.values[name]})
        self.theirs = self._build(optax)


ACTIONS = [x for name, x in vars(Runs).items() if not name.startswith("_")]


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(25))
def test_any_sequence_follows_dense_training(seed):
    runs = Runs(seed)
    for action in runs.rng.choices(ACTIONS, k=10):
        runs.steps()
        action(runs)
    runs.steps()
    runs.keep_the_weights()
    for got, want in runs.kept:
        assert distance(got, want) < 1e-4
        assert_close(got["head"], want["head"])
