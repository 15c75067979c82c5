"""Compressed transformers models as a directory of a configuration and safetensors."""

import copy
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from tenfold._archive import FilePath
from tenfold._utils.atomic import write_atomically
from tenfold._utils.optional import import_optional
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._state import deserialize_network, serialize_network

_WEIGHTS_NAME, _CONFIG_NAME = "model.safetensors", "config.json"
_GENERATION_CONFIG_NAME = "generation_config.json"
_VERSION = 1
# transformers takes this entry of a configuration as the weights' file name. It raises ValueError,
# quoting the entry, if that does not end in .safetensors.
_LOADER_GUARD = {
    "transformers_weights": "this model is compressed; load it with tenfold.nn.from_pretrained()"
}
# Options of transformers' `save_pretrained` that do not affect the model that is loaded.
_IGNORED_OPTIONS = frozenset(
    {"max_shard_size", "safe_serialization", "save_function", "save_original_format",
     "save_peft_format", "token"}
)  # fmt: skip


def save_pretrained(model: Any, directory: FilePath) -> None:
    """Write a compressed transformers model for `from_pretrained`.

    The directory gets `config.json`, `model.safetensors` and, for a model that generates,
    `generation_config.json`. Every tensor keeps its dtype. Other files in it are left as they are.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    directory : str or path-like
        It is created if necessary.
    """
    _write_directory(model, directory, {})


def _write_directory(model: Any, directory: FilePath, overrides: Mapping[str, Tensor]) -> None:
    if not _is_transformers_model(model):
        raise TypeError(
            f"model must be a transformers.PreTrainedModel, not {type(model).__name__}; "
            "tenfold.nn.save() writes other modules"
        )
    safetensors = import_optional("safetensors.torch", "transformers")
    header, tensors = serialize_network(model)
    # Copies, because safetensors refuses tensors that are strided or share memory.
    tensors = {
        name: overrides.get(name, tensor).to(
            "cpu", memory_format=torch.contiguous_format, copy=True
        )
        for name, tensor in tensors.items()
    }
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = next(t.dtype for t in tensors.values() if t.is_floating_point() and t.numel())
    settings = json.loads(config.to_json_string())
    settings.pop("transformers_weights", None)
    settings |= _LOADER_GUARD if header["layers"] else {}
    texts = {_CONFIG_NAME: json.dumps(settings, indent=2)}
    if model.can_generate():
        texts[_GENERATION_CONFIG_NAME] = model.generation_config.to_json_string()
    Path(directory).mkdir(parents=True, exist_ok=True)
    metadata = {"format": "pt", "tenfold": json.dumps(header | {"version": _VERSION})}
    with write_atomically(Path(directory, _WEIGHTS_NAME)) as temporary_path:
        safetensors.save_file(tensors, temporary_path, metadata)
    for name, text in texts.items():
        with write_atomically(Path(directory, name)) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def from_pretrained(directory: FilePath, original: Module | None = None) -> Any:
    """Load a model that `save_pretrained` wrote, without allocating the uncompressed model.

    Parameters
    ----------
    directory : str or path-like
    original : transformers.PreTrainedModel, optional
        The uncompressed architecture, for a class that transformers does not export. It may be on
        the meta device, and gives the dtype. By default the stored configuration builds it, and
        every tensor keeps its stored dtype.

    Returns
    -------
    transformers.PreTrainedModel
        In evaluation mode, on the CPU unless `original` is on another device.
    """
    transformers = import_optional("transformers", "transformers")
    header, tensors = _read_weights(Path(directory, _WEIGHTS_NAME))
    template = _build_on_meta_device(transformers, directory) if original is None else original
    model = deserialize_network(
        header, tensors, template, directory, keep_stored_dtypes=original is None
    )
    if Path(directory, _GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
    return add_save_overrides(model.eval())


def _read_weights(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    safetensors = import_optional("safetensors", "transformers")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get("tenfold", "{}"))
            if "version" not in header:
                raise ValueError(f"{path} was not written by tenfold; transformers itself loads it")
            if header["version"] != _VERSION:
                raise ValueError(f"{path} has format version {header['version']}; upgrade tenfold")
            return header, {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from error


def _build_on_meta_device(transformers: Any, directory: FilePath) -> Module:
    settings = json.loads(Path(directory, _CONFIG_NAME).read_text(encoding="utf-8"))
    class_name = settings["architectures"][0]
    model_class: Any = getattr(transformers, class_name, None)
    if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
        raise ValueError(
            f"{directory} contains a {class_name}, which is not a model class of transformers; "
            "pass an instance as original"
        )
    config = model_class.config_class.from_json_file(Path(directory, _CONFIG_NAME))
    vars(config).pop("transformers_weights", None)
    with torch.device("meta"):
        return model_class(config)


def _is_transformers_model(module: Any) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def add_save_overrides(model: Any) -> Any:
    """Redirect the `save_pretrained` method of each transformers model with factorised layers."""
    for module in filter(_is_transformers_model, model.modules()):
        if any(isinstance(layer, FactorizedLayer) for layer in module.modules()):
            module.save_pretrained = partial(_save_as_method, module)
    return model


def remove_save_overrides(model: Any) -> Any:
    for module in filter(_is_transformers_model, model.modules()):
        vars(module).pop("save_pretrained", None)
    return model


def _save_as_method(
    model: Any,
    save_directory: FilePath,
    is_main_process: bool = True,
    state_dict: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> None:
    """`save_pretrained` with the signature of transformers' method."""
    for name, value in options.items():
        if value and name not in _IGNORED_OPTIONS:
            raise ValueError(f"a compressed model's save_pretrained does not take {name}={value!r}")
    if is_main_process:
        _write_directory(model, save_directory, state_dict or {})
