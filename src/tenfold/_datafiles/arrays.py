"""Files of plain arrays: NumPy's own, MATLAB's and safetensors."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._archive import read_array_header
from tenfold._backend import HostArray
from tenfold._data.memory_maps import copy_in_parts
from tenfold._datafiles.attributes import serialize_attributes
from tenfold._datafiles.blocks import (
    BlockReader,
    count_bytes,
    create_array_loader,
)
from tenfold._datafiles.dataset import Dataset, Variable, convert_to_text
from tenfold._utils.optional import import_optional

_MATLAB_DTYPES = {"double": "float64", "single": "float32", "logical": "uint8"} | {
    name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")
}
_MAX_MATLAB_BYTES = 2**31 - 1


@contextmanager
def open_npy(path: Path, key: str | None) -> Iterator[Dataset]:
    try:
        values = np.lib.format.open_memmap(path.resolve(), "r")
    except ValueError as error:
        raise ValueError("it is truncated" if "mmap length" in str(error) else error) from error
    yield Dataset.from_unnamed(Variable(values))


def write_npy(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    (variable,) = dataset.variables.values()
    _write_array(path, variable.values, reader)


def _write_array(path: Path, values: Any, reader: BlockReader) -> None:
    if not values.shape or not count_bytes(values):
        np.save(path, reader.read_all(values))
        return
    mapping = np.lib.format.open_memmap(path, "w+", values.dtype, values.shape)
    if hasattr(os, "posix_fallocate"):
        # On a full disk, writing to an unallocated page would end the process with SIGBUS.
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    for region, block in reader.iter_blocks(values):
        copy_in_parts(block, view := mapping[region], view)
    mapping.flush()


@contextmanager
def open_npz(path: Path, key: str | None) -> Iterator[Dataset]:
    with zipfile.ZipFile(path) as archive:

        def load_array(name: str) -> HostArray:
            with archive.open(f"{name}.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)

        dataset, create_array = Dataset({}), create_array_loader(load_array)
        for name in [name[:-4] for name in archive.namelist() if name.endswith(".npy")]:
            with archive.open(f"{name}.npy") as member:
                shape, dtype = read_array_header(member)
            if dtype.hasobject:
                dataset.unreadable[name] = "it is a pickled object"
            else:
                dataset.variables[name] = Variable(create_array(name, shape, dtype))
        if "header" in dataset.variables and '"format":"tenfold"' in str(load_array("header")):
            raise ValueError("it is a tenfold model already; restore it first")
        yield dataset


def write_npz(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    # A member is written sequentially, and blocks arrive in any layout.
    member_path = path.with_name("member.npy")
    with zipfile.ZipFile(path, "w") as archive:
        for name, variable in dataset.variables.items():
            _write_array(member_path, variable.values, reader)
            archive.write(member_path, f"{name}.npy")
            member_path.unlink()


@contextmanager
def open_mat(path: Path, key: str | None) -> Iterator[Dataset]:
    matlab = import_optional("scipy.io.matlab", "io")
    with path.open("rb") as stream:
        is_hdf5 = matlab.matfile_version(stream)[0] >= 2
    if is_hdf5:
        with import_optional("h5py", "io").File(path) as file:
            yield _read_hdf5_mat(file, key)
        return
    classes = {name: matlab_class for name, _, matlab_class in matlab.whosmat(path)}
    names = _select_numeric(classes, key)
    arrays = matlab.loadmat(path, variable_names=names)
    for name in names:
        # MATLAB stores whole numbers of class double in the smallest type that holds them.
        if arrays[name].dtype.kind != "c":
            arrays[name] = arrays[name].astype(_MATLAB_DTYPES[classes[name]], copy=False)
    yield _create_mat_dataset({name: arrays[name] for name in names}, classes)


def _select_numeric(classes: dict[str, str], key: str | None) -> list[str]:
    names = [name for name, matlab_class in classes.items() if matlab_class in _MATLAB_DTYPES]
    return [key] if key in names else names


def _read_hdf5_mat(file: Any, key: str | None) -> Dataset:
    """Version 7.3 is HDF5, with the modes reversed and complex numbers as pairs."""
    classes = {
        name: convert_to_text(node.attrs["MATLAB_class"]) if hasattr(node, "shape") else "struct"
        for name, node in file.items()
        if "MATLAB_class" in node.attrs
    }
    arrays = {name: file[name][()].T for name in _select_numeric(classes, key)}
    arrays = {n: a["real"] + 1j * a["imag"] if a.dtype.names else a for n, a in arrays.items()}
    return _create_mat_dataset(arrays, classes)


def _create_mat_dataset(arrays: dict[str, HostArray], classes: dict[str, str]) -> Dataset:
    return Dataset(
        {name: Variable(array, encoding={"is_matlab": True}) for name, array in arrays.items()},
        unreadable={
            name: f"its class is {matlab_class}"
            for name, matlab_class in classes.items()
            if matlab_class not in _MATLAB_DTYPES
        },
    )


def create_matlab_name(name: str) -> str:
    """MATLAB's names are letters, digits and underscores, and begin with a letter."""
    identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
    return (identifier if identifier[:1].isalpha() else f"x{identifier}")[:63]


def write_mat(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    arrays: dict[str, HostArray] = {}
    for name, variable in dataset.variables.items():
        if count_bytes(variable.values) > _MAX_MATLAB_BYTES:
            raise ValueError("a .mat file holds at most 2 GB in one variable; restore to .h5")
        if (identifier := create_matlab_name(name)) in arrays:
            raise ValueError(f"two variables would get the name {identifier}; restore to .h5")
        arrays[identifier] = reader.read_all(variable.values)
    import_optional("scipy.io", "io").savemat(path, arrays, appendmat=False)


@contextmanager
def open_safetensors(path: Path, key: str | None) -> Iterator[Dataset]:
    # Importing it registers bfloat16, in which many weights are stored, with NumPy.
    import_optional("ml_dtypes", "io")
    with import_optional("safetensors", "io").safe_open(path, framework="numpy") as file:
        dataset, dtypes = Dataset({}, {"": file.metadata() or {}}), dict[str, Any]()
        create_array = create_array_loader(
            lambda name: file.get_tensor(name).astype(dtypes[name], copy=False)
        )
        for name in file.offset_keys():
            tensor = file.get_slice(name)
            shape, code = tensor.get_shape(), tensor.get_dtype()
            if code == "BF16":
                dtypes[name], encoding = np.float32, {"itemsize": 2}
            elif match := re.fullmatch(r"([FIUC])(8|16|32|64)|BOOL", code):
                dtypes[name] = f"{match[1].lower()}{int(match[2]) // 8}" if match[1] else bool
                encoding = {}
            else:
                dataset.unreadable[name] = f"its dtype {code} is not supported"
                continue
            values = create_array(name, shape, dtypes[name])
            dataset.variables[name] = Variable(values, encoding=encoding)
        yield dataset


def write_safetensors(path: Path, dataset: Dataset, reader: BlockReader) -> None:
    attrs = dict(dataset.group_attrs.get("", {}))
    for variable in dataset.variables.values():
        if variable.values.dtype == np.complex128:
            raise ValueError("safetensors has no complex128; restore to .npy or .h5")
        attrs |= variable.attrs if len(dataset.variables) == 1 else {}
    texts = {
        name: item["value"] if isinstance(item["value"], str) else json.dumps(item["value"])
        for name, item in serialize_attributes(attrs).items()
    }
    arrays = {name: reader.read_all(v.values) for name, v in dataset.variables.items()}
    import_optional("safetensors.numpy", "io").save_file(arrays, path, texts or None)
