"""Link prediction on knowledge graphs, with subjects and objects on one Tucker factor."""

from tenfold.kg._evaluate import evaluate
from tenfold.kg._graph import Graph
from tenfold.kg._model import LinkModel, Prediction
from tenfold.kg._read import read
from tenfold.kg._train import train

__all__ = ["Graph", "LinkModel", "Prediction", "evaluate", "read", "train"]
