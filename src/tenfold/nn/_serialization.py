"""A compressed network in a model file."""

from typing import Any

import torch
from torch.nn import Module

from tenfold._archive import FilePath, read_archive, translate_read_errors, write_archive
from tenfold.nn._huggingface import add_save_overrides
from tenfold.nn._state import deserialize_network, serialize_network


def save(path: FilePath, model: Module) -> None:
    """Write a network with factorised layers, without pickle.

    Every tensor keeps its dtype, and tied tensors are stored once.

    Parameters
    ----------
    path : str or path-like
        The .npz file, which is replaced atomically.
    model : torch.nn.Module
    """
    header, tensors = serialize_network(model)
    members = {name: f"tensor{index}" for index, name in enumerate(tensors)}
    for table in ("state", "buffers"):
        header[table] = {key: members[name] for key, name in header[table].items()}
    # NumPy has no bfloat16, so those tensors are stored as their bits.
    bits = {n: t.view(torch.int16) for n, t in tensors.items() if t.dtype == torch.bfloat16}
    arrays = {members[name]: tensor.numpy(force=True) for name, tensor in (tensors | bits).items()}
    header["bfloat16"] = [members[name] for name in bits]
    write_archive(path, header, arrays, deflate=False)


def load(path: FilePath, original: Module) -> Any:
    """Rebuild a network that `save` wrote.

    Parameters
    ----------
    path : str or path-like
    original : torch.nn.Module
        The uncompressed architecture, which also gives the dtype and device. It is not changed,
        and its weights are not used. If it is on the meta device, the result is on the CPU.

    Returns
    -------
    torch.nn.Module
    """
    header, arrays = read_archive(path)
    if header.get("kind") != "network":
        raise ValueError(f"{path} contains no network; tenfold.load() opens it")
    with translate_read_errors(path):
        tensors = {member: torch.tensor(array, device="cpu") for member, array in arrays.items()}
        tensors |= {m: tensors[m].view(torch.bfloat16) for m in header.get("bfloat16", ())}
    return add_save_overrides(deserialize_network(header, tensors, original, path))
