"""What `nn.compress` did to each layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class LayerReport(NamedTuple):
    """One layer before and after compression.

    Attributes
    ----------
    name : str
    format : str
        "tucker", "low-rank", "ring", "cp", or "dense" with a `note` on why it stayed so.
    rank : tuple of int, int or None
    original_params, n_params : int
    error : float
        The relative error of the weight.
    sensitivity : float or None
        The expected squared change of the weight per unit variance of noise in the parameters.
    note : str
    original_bytes, nbytes : int
    original_multiplications, multiplications : int
        For the first calibration batch; without calibration, for one row, token or pixel of the
        layer's output. They are 0 for a layer type that is not supported.
    """

    name: str
    format: str
    rank: tuple[int, ...] | int | None
    original_params: int
    n_params: int
    error: float = 0.0
    sensitivity: float | None = None
    note: str = ""
    original_bytes: int = 0
    nbytes: int = 0
    original_multiplications: int = 0
    multiplications: int = 0


@dataclass(frozen=True, repr=False)
class Report:
    """Iterate for the layers, index by name for one, or print for a table.

    Attributes
    ----------
    layers : tuple of LayerReport
    original_params, n_params : int
        Of the whole model; a tied weight counts once.
    output_error : float or None
        The relative error of the model's outputs on the validation batches of the calibration.
    original_bytes, nbytes : int
        The size of the state dict's tensors, with the scales of quantised arrays.
    int8_bytes : int
        The size that `bits=8` would give without factorisation.
    int8_output_error : float or None
        The `output_error` of that model. It is measured if `bits` and `calibration` are given.
    """

    layers: tuple[LayerReport, ...]
    original_params: int
    n_params: int
    output_error: float | None = None
    original_bytes: int = 0
    nbytes: int = 0
    int8_bytes: int = 0
    int8_output_error: float | None = None

    @property
    def ratio(self) -> float:
        """Parameters before over after."""
        return self.original_params / self.n_params if self.n_params else 1.0

    @property
    def byte_ratio(self) -> float:
        """Bytes before over after."""
        return self.original_bytes / self.nbytes if self.nbytes else 1.0

    @property
    def original_multiplications(self) -> int:
        return sum(layer.original_multiplications for layer in self.layers)

    @property
    def multiplications(self) -> int:
        """The sum over the layers; attention scores and other operations are not counted."""
        return sum(layer.multiplications for layer in self.layers)

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, name: str) -> LayerReport:
        return {layer.name: layer for layer in self.layers}[name]

    def __repr__(self) -> str:
        header = ("layer", "format", "rank", "before", "after", "bytes", "error", "sensitivity", "")
        dense_sizes = self.original_params, self.original_bytes, self.original_multiplications
        int8_sizes = self.original_params, self.int8_bytes, self.original_multiplications
        sizes = self.n_params, self.nbytes, self.multiplications
        totals = [
            ("", "parameters", "bytes", "multiplications", "output error"),
            _format_total("original", dense_sizes, None),
            _format_total("int8 alone", int8_sizes, self.int8_output_error),
            _format_total("compressed", sizes, self.output_error),
        ]
        ratios = f"ratio {self.ratio:.3g} in parameters, {self.byte_ratio:.3g} in bytes"
        table = _align_columns([header, *map(_format_layer, self.layers)])
        return "\n".join([*table, "", *_align_columns(totals), ratios])


def _format_layer(layer: LayerReport) -> tuple[str, ...]:
    return (
        layer.name if layer.name.isprintable() else ascii(layer.name),
        layer.format,
        str(layer.rank or ""),
        *(f"{count:,}" for count in (layer.original_params, layer.n_params, layer.nbytes)),
        f"{layer.error:.3g}" if layer.error else "",
        "" if layer.sensitivity is None else f"{layer.sensitivity:.2g}",
        layer.note if layer.note.isprintable() else ascii(layer.note),
    )


def _format_total(label: str, counts: tuple[int, ...], error: float | None) -> tuple[str, ...]:
    return label, *(f"{count:,}" for count in counts), "" if error is None else f"{error:.3g}"


def _align_columns(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
