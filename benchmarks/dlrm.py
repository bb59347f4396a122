"""Runs ``gradtx.examples.dlrm`` with optax's dense steps. It takes that example's flags."""

from typing import Any

import jax
import optax

from gradtx.examples.dlrm import DECAY, RATE, Columns, Trainer, loss, main


def with_optax(params: dict[str, Any]) -> Trainer:
    tx = optax.adamw(RATE, weight_decay=DECAY)

    def step(state: Any, batch: Columns) -> Any:
        updates, opt_state = tx.update(jax.grad(loss)(state[0], batch), state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    evaluate = jax.jit(lambda state, batch: loss(state[0], batch))
    return (params, tx.init(params)), jax.jit(step, donate_argnums=0), evaluate


if __name__ == "__main__":
    main(trainer=with_optax)
