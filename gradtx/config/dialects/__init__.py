"""Other frameworks' configs. Each file holds one framework's defaults and conventions."""

from gradtx.config.dialects.base import Dialect
from gradtx.config.dialects.bigdl import BigDL
from gradtx.config.dialects.deepspeed import DeepSpeed
from gradtx.config.dialects.keras import Keras
from gradtx.config.dialects.tensorflow import TensorFlow
from gradtx.config.dialects.tfjs import TensorFlowJS
from gradtx.config.dialects.torch import Torch

DIALECTS: dict[str, Dialect] = {
    x.name: x for x in (Torch(), Keras(), TensorFlow(), TensorFlowJS(), BigDL(), DeepSpeed())
}
