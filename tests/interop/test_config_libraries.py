"""Hydra, OmegaConf and ml_collections."""

import hydra
import ml_collections
import pytest
from omegaconf import OmegaConf

import gradtx as g
from tests.catalogue import SCHEDULES, TRANSFORMS, name

YAML = """
rate: 0.01
optimizer:
  _target_: gradtx.chain
  _args_:
    - {_target_: gradtx.clip_by_global_norm, max_norm: 1.0}
    - _target_: gradtx.partition
      param_labels: {tables: ["*/embedding"], rest: "*"}
      transforms:
        tables: {_target_: gradtx.rowwise_adagrad, learning_rate: "${rate}"}
        rest:
          _target_: gradtx.adamw
          mask: [{_target_: gradtx.min_rank, rank: 2}, "!head/*"]
          state_dtype: bfloat16
          learning_rate:
            _target_: gradtx.join_schedules
            boundaries: [10]
            schedules:
              - {_target_: gradtx.constant_schedule, value: "${rate}"}
              - {_target_: gradtx.cosine_decay_schedule, init_value: "${rate}", decay_steps: 90}
    - {_target_: gradtx.scale_by_group, factors: {"encoder/*": 0.5, "*": 2}}
"""
SCHEDULE = g.join_schedules([g.constant_schedule(0.01), g.cosine_decay_schedule(0.01, 90)], [10])
GROUPS = {
    "tables": g.rowwise_adagrad(0.01),
    "rest": g.adamw(SCHEDULE, mask=[g.min_rank(2), "!head/*"], state_dtype="bfloat16"),
}
TX = g.chain(
    g.clip_by_global_norm(1.0),
    g.partition(GROUPS, {"tables": ["*/embedding"], "rest": "*"}),
    g.scale_by_group({"encoder/*": 0.5, "*": 2}),
)


@pytest.mark.parametrize("convert", ["none", "partial", "object", "all"])
def test_hydra_builds_the_optimizer_that_the_same_code_does(convert):
    tx = hydra.utils.instantiate(OmegaConf.create(YAML).optimizer, _convert_=convert)
    assert tx == TX
    assert hash(tx) == hash(TX)


def test_hydra_builds_a_whole_config_and_a_partial():
    assert hydra.utils.instantiate(OmegaConf.create(YAML), _convert_="all")["optimizer"] == TX
    assert g.chain(hydra.utils.instantiate(OmegaConf.create(YAML)).optimizer) == g.chain(TX)
    make = hydra.utils.instantiate({"_target_": "gradtx.adamw", "_partial_": True, "mask": ["a"]})
    assert make(0.1) == g.adamw(0.1, mask=["a"])


@pytest.mark.parametrize("value", [*TRANSFORMS, *SCHEDULES], ids=name)
def test_every_value_comes_back_out_of_an_omegaconf_list(value):
    (stored,) = OmegaConf.create([value], flags={"allow_objects": True})
    make = g.chain if value in TRANSFORMS else g.scale_by_schedule
    assert make(stored) == make(value)


@pytest.mark.parametrize(
    "container", [OmegaConf.create, ml_collections.ConfigDict, ml_collections.FrozenConfigDict]
)
def test_from_config_takes_their_containers(container):
    config = g.to_config(TX if container is OmegaConf.create else g.adamw(SCHEDULE.schedules[1]))
    assert g.from_config(container(config)) == g.from_config(config)
    theirs = {"class_name": "SGD", "config": container({"lr": 0.1, "momentum": 0.9})}
    assert g.from_config(theirs, "torch") == g.chain(g.sgd(0.1, 0.9))


def test_references_are_resolved_and_the_order_of_selectors_is_kept():
    config = OmegaConf.create({"rate": 0.5, "tx": {"class_name": "sgd", "config": {}}})
    config.tx.config.learning_rate = "${rate}"
    assert g.from_config(config.tx) == g.sgd(0.5)
    config = ml_collections.ConfigDict({"rate": 0.5})
    config.tx = {"class_name": "sgd", "config": {"learning_rate": config.get_ref("rate")}}
    config.rate = 0.25
    assert g.from_config(config.tx) == g.sgd(0.25)
    factors, params = {"z/*": 0.1, "*": 1.0}, {"a": 1.0, "z": {"w": 1.0}}
    tx = g.scale_by_group(ml_collections.ConfigDict(factors))  # ConfigDict sorts the keys.
    with pytest.raises(ValueError, match=r"every leaf of 'z/\*' belongs to an earlier group"):
        tx.update(params, tx.init(params), params)
    in_order = ml_collections.ConfigDict(factors, sort_keys=False)
    assert g.scale_by_group(in_order) == g.scale_by_group(factors)
