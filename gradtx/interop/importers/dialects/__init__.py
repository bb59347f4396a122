"""Other frameworks' configs. Each file holds one framework's defaults and conventions."""

from gradtx.interop.importers.dialects.base import Dialect
from gradtx.interop.importers.dialects.bigdl import BigDL
from gradtx.interop.importers.dialects.deepspeed import DeepSpeed
from gradtx.interop.importers.dialects.keras import Keras
from gradtx.interop.importers.dialects.tensorflow import TensorFlow
from gradtx.interop.importers.dialects.tfjs import TensorFlowJS
from gradtx.interop.importers.dialects.torch import Torch

DIALECTS: dict[str, Dialect] = {
    x.name: x for x in (Torch(), Keras(), TensorFlow(), TensorFlowJS(), BigDL(), DeepSpeed())
}
