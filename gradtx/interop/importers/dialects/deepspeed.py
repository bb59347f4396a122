"""The ``optimizer`` block of a DeepSpeed config. Its Adam decouples weight decay by default."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.core.transformation import Transform
from gradtx.interop.importers.dialects.base import Options, unsupported
from gradtx.interop.importers.dialects.outline import Outline
from gradtx.interop.importers.dialects.torch import Torch

_ADAM = {
    "lr": 1e-3,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": None,
    "amsgrad": False,
    "bias_correction": True,
    "adam_w_mode": True,
    "torch_adam": False,
}
# DeepSpeed has no classes of these names, and builds the ones in torch.optim.
_FROM_TORCH = "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"


class DeepSpeed(Torch):
    name = "deepspeed"
    defaults: ClassVar[dict[str, Options]] = {
        "Adam": _ADAM,
        "AdamW": _ADAM,
        **{kind: Torch.defaults[kind] for kind in _FROM_TORCH},
    }
    unsupported = (
        *("Lamb", "Lion", "Muon", "MuAdam", "MuAdamW", "MuSGD"),
        *("OneBitAdam", "OneBitLamb", "ZeroOneAdam"),
    )

    def normalize(self, kind: str, given: Mapping[str, Any]) -> Mapping[str, Any]:
        for key in (key for key, value in given.items() if value == "auto"):
            raise ValueError(
                f'{key} is "auto", which the Hugging Face Trainer fills in from its '
                "TrainingArguments. Write that value in its place."
            )
        return given

    def stages(self, kind: str, options: Options) -> Sequence[Transform]:
        if kind in _FROM_TORCH:
            return super().stages(kind, options)
        if not options["bias_correction"]:
            raise unsupported("bias_correction", False)
        kind = "AdamW" if options["adam_w_mode"] else kind
        decay = options["weight_decay"]
        if decay is None and options["torch_adam"]:
            decay = Torch.defaults[kind]["weight_decay"]
        return super().stages(kind, {**options, "weight_decay": decay, "maximize": False})

    def guess(self, outline: Outline) -> tuple[str, Options]:
        kind, options = super().guess(outline)
        kind = "Adam" if kind == "SparseAdam" else kind
        return kind, {**options, "adam_w_mode": kind == "AdamW"}
