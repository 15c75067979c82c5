"""Compressing PyTorch networks. This is the only part of tenfold that needs PyTorch."""

from tenfold._utils.optional import import_optional

import_optional("torch", "torch")

from tenfold.nn._compress import compress
from tenfold.nn._conv import CPConv, CPConv2d, RingConv, RingConv2d, TuckerConv, TuckerConv2d
from tenfold.nn._embedding import LowRankEmbedding
from tenfold.nn._export import to_torch
from tenfold.nn._huggingface import from_pretrained, save_pretrained
from tenfold.nn._linear import TuckerLinear
from tenfold.nn._optimisers import RiemannianAdam, RiemannianSGD
from tenfold.nn._report import LayerReport, Report
from tenfold.nn._serialization import load, save

__all__ = [
    "CPConv",
    "CPConv2d",
    "LayerReport",
    "LowRankEmbedding",
    "Report",
    "RiemannianAdam",
    "RiemannianSGD",
    "RingConv",
    "RingConv2d",
    "TuckerConv",
    "TuckerConv2d",
    "TuckerLinear",
    "compress",
    "from_pretrained",
    "load",
    "save",
    "save_pretrained",
    "to_torch",
]
