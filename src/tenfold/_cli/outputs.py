"""Refusing, before any work, an output that cannot be written or would destroy an input."""

from collections.abc import Iterable
from pathlib import Path

from tenfold._datafiles import list_array_names
from tenfold._utils.atomic import check_writable, is_special_file
from tenfold._utils.optional import import_optional

_PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_output_path(output: Path, source: Path) -> None:
    output_path, source_path = output.resolve(), source.resolve()
    is_same = output.exists() and source.exists() and output.samefile(source)
    contains_source = source_path.is_relative_to(output_path) and output.suffix.lower() == ".zarr"
    if is_same or contains_source or output_path.is_relative_to(source_path):
        raise ValueError(f"writing {output} would write over {source}; choose another name")
    check_writable(output)


def check_model_output(path: Path) -> None:
    """Refuse to write a model over a data file."""
    if path.is_file() and (names := list_array_names(path)):
        raise FileExistsError(
            f"writing a model to {path} would delete {len(names)} array(s) in it, such as "
            f"{names[0]!r}; choose another name, or delete it first"
        )


def check_outputs(output: Path, plot: Path | None, sources: Iterable[Path]) -> None:
    for source in sources:
        for path in [output] if plot is None else [output, plot]:
            check_output_path(path, source)
    if output.is_dir() and output.suffix.lower() != ".zarr":
        raise IsADirectoryError(f"cannot write {output}: it is a directory")
    if plot is not None:
        import_optional("matplotlib", "plot")
        check_output_path(plot, output)
        if is_special_file(output):
            raise ValueError(f"--plot reads the output again, so {output} must be a regular file")
        if plot.suffix.lower() not in _PLOT_SUFFIXES:
            raise ValueError(f"--plot {plot} must end in one of {' '.join(_PLOT_SUFFIXES)}")
