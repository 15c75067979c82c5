"""The model classes, by the `kind` under which files store them."""

from tenfold._models.base import Model
from tenfold._models.cp import CP
from tenfold._models.ring import TensorRing
from tenfold._models.tucker import Tucker

MODEL_TYPES: dict[str, type[Model]] = {
    Tucker.kind: Tucker,
    TensorRing.kind: TensorRing,
    CP.kind: CP,
}
