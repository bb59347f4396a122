"""Where optax keeps what each of gradtx's stages keeps.

``gradtx.optax`` converts states by this table, ``gradtx.tree`` finds entries by its class names,
and ``migrate`` recognizes an optax state by its fields.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Counterpart(NamedTuple):
    """A class of optax's states.

    Attributes:
        name: The class's name.
        fields: Maps each of its fields to the stage's key with the same content, or to ``None``.
        is_plain: Whether the arrays are the same too. ``interop/optax/reshaping.py`` has the rest.
    """

    name: str
    fields: Mapping[str, str | None]
    is_plain: bool

    @property
    def has_count(self) -> bool:
        return "count" in self.fields.values()


def _state(name: str, same: str, is_plain: bool = True, **renamed: str | None) -> Counterpart:
    return Counterpart(name, {x: x for x in same.split()} | renamed, is_plain and not renamed)


SCHEDULE = _state("ScaleByScheduleState", "count")
"""The state of any other stage that has a schedule."""
_ADAM = _state("ScaleByAdamState", "count mu nu")
_SEARCH = "learning_rate value grad info"

COUNTERPARTS: Mapping[str, tuple[Counterpart, ...]] = {
    "scale_by_adam": (_ADAM,),
    "scale_by_adamax": (_ADAM,),
    "scale_by_radam": (_ADAM,),
    "scale_by_yogi": (_ADAM,),
    "scale_by_belief": (_state("ScaleByBeliefState", "count mu nu"),),
    "scale_by_novograd": (_state("ScaleByNovogradState", "count mu nu"),),
    "scale_by_amsgrad": (_state("ScaleByAmsgradState", "count mu nu nu_max"),),
    "scale_by_adan": (_state("ScaleByAdanState", "m v n g", t="count"),),
    "scale_by_ademamix": (_state("ScaleByAdemamixState", "count m1 m2 nu", count_m2="count"),),
    "scale_by_lion": (_state("ScaleByLionState", "count mu"),),
    "scale_by_muon": (_state("MuonState", "count mu", ns_coeffs=None),),
    "trace": (_state("TraceState", "trace"),),
    "ema": (_state("EmaState", "count ema"),),
    "scale_by_rss": (_state("ScaleByRssState", "sum_of_squares"),),
    "scale_by_rms": (
        _state("ScaleByRmsState", "nu"),
        _state("ScaleByRmsWithCountState", "count nu"),
    ),
    "scale_by_stddev": (
        _state("ScaleByRStdDevState", "mu nu"),
        _state("ScaleByRStdDevWithCountState", "count mu nu"),
    ),
    "scale_by_adadelta": (_state("ScaleByAdaDeltaState", "e_g e_x"),),
    "scale_by_rprop": (_state("ScaleByRpropState", "step_sizes prev_updates"),),
    "scale_by_sm3": (_state("ScaleBySM3State", "mu nu", False),),
    "scale_by_factored_rms": (_state("FactoredState", "count v_row v_col v", False),),
    "scale_by_lbfgs": (
        _state(
            "ScaleByLBFGSState",
            "count params updates diff_params_memory diff_updates_memory",
            weights_memory=None,
        ),
    ),
    "scale_by_zoom_linesearch": (_state("ScaleByZoomLinesearchState", _SEARCH, False),),
    "scale_by_backtracking_linesearch": (
        _state("ScaleByBacktrackingLinesearchState", _SEARCH, False),
    ),
    "scale_by_schedule": (SCHEDULE,),
    "zero_nans": (_state("ZeroNansState", "found_nan", False),),
    "add_noise": (_state("AddNoiseState", "count", rng_key="key_data"),),
    "differentially_private_aggregate": (
        _state("DifferentiallyPrivateAggregateState", "", rng_key="key_data"),
    ),
    "prodigy": (
        _state(
            "ProdigyState",
            "count grad_sum params0 estim_lr",
            exp_avg="mu",
            exp_avg_sq="nu",
            numerator_weighted="numerator",
        ),
    ),
    "reduce_on_plateau": (
        _state(
            "ReduceLROnPlateauState",
            "scale best_value avg_value plateau_count cooldown_count",
            count="value_count",
        ),
    ),
    "schedule_free": (
        _state(
            "ScheduleFreeState",
            "b1 weight_sum max_lr z",
            step_count="count",
            base_optimizer_state=None,
        ),
    ),
}
"""Each stage's classes. A second one is for the stage with ``bias_correction``."""


def recognized_by(stage_name: str, needs_count: bool) -> list[set[str]]:
    """Returns the sets of fields that tell a state of optax's to be this stage's.

    Of the stages whose states look alike, only the first is recognized, unless the stage
    ``needs_count`` for a bias correction.
    """
    own = [x for x in COUNTERPARTS.get(stage_name, ()) if x.is_plain and x is not SCHEDULE]

    def is_first(form: Counterpart) -> bool:
        alike = (
            k for k, each in COUNTERPARTS.items() if any(x.fields == form.fields for x in each)
        )
        return next(alike) == stage_name

    return [set(x.fields) for x in own if is_first(x) or (needs_count and x.has_count)]
