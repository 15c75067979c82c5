"""The base class of layers whose weight is a low-rank model."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Module, Parameter, functional

from tenfold._linalg.groups import Group
from tenfold._models.base import Model
from tenfold.nn._dense_layers import promote_to_single
from tenfold.nn._weight_cache import WeightCache

# A quantised array is integers · row scales · column multipliers / MULTIPLIER_DIVISOR.
MULTIPLIER_DIVISOR = 256


class ParameterRole(NamedTuple):
    """Set on a Tucker layer's parameters, because an optimiser receives those and not the layer."""

    layer_token: object
    groups: tuple[Group, ...]
    # None for the core.
    group: Group | None


class FactorizedLayer(Module):
    """A layer with one parameter for each array of a model of its weight.

    A Tucker model without factors is the dense weight, which is how dense layers are quantised.
    If `leading_rows` is given, the weight consists of those rows and then the model's.
    """

    bias: Tensor | None

    def __init__(
        self, model: Model, bias: Tensor | None, leading_rows: Tensor | None = None
    ) -> None:
        super().__init__()
        arrays, self.structure = model.to(xp=torch).to_parameters()
        self.model_type, self._model_array_names, self.rank = type(model), tuple(arrays), model.rank
        # "tucker", "ring", "cp", "low-rank" or "dense".
        self.format = model.kind if len(arrays) > 1 else "dense"
        self.leading_row_count = 0 if leading_rows is None else len(leading_rows)
        arrays = arrays if leading_rows is None else {"leading_rows": leading_rows, **arrays}
        self.array_names = tuple(arrays)
        self.quantized_names: tuple[str, ...] = ()
        for name, array in (arrays | {"bias": bias}).items():
            self.register_parameter(name, None if array is None else _copy_as_parameter(array))
        self._weight_cache, self._factor_cache = WeightCache(), WeightCache()
        self._assign_roles()
        self.register_state_dict_post_hook(_add_weight_placeholder)
        self.register_load_state_dict_pre_hook(_remove_weight_placeholder)
        self.register_load_state_dict_post_hook(FactorizedLayer._assign_roles)

    def _assign_roles(self, _incompatible_keys: Any = None) -> None:
        if self.model_type.kind == "tucker":
            token = object()
            for name, group in zip(self._model_array_names, (None, *self.structure), strict=True):
                getattr(self, name).tenfold_role = ParameterRole(token, self.structure, group)

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        self._weight_cache, self._factor_cache = WeightCache(), WeightCache()
        super()._apply(*arguments, **options)
        self._assign_roles()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A layer that an earlier version pickled has no leading rows.
        defaults = {"leading_row_count": 0, "_model_array_names": state["array_names"]}
        super().__setstate__(defaults | state)
        self._assign_roles()

    def copy_settings(self, layer: Any) -> Self:
        """Take the dtype, training mode and `requires_grad` flags of the layer that is replaced."""
        self.to(layer.weight.dtype).train(layer.training)
        for name, parameter in self.named_parameters():
            source = layer.bias if name == "bias" else get_weight_parameter(layer)
            parameter.requires_grad_(source.requires_grad and parameter.is_floating_point())
        return self

    def set_quantized_array(
        self, name: str, integers: Tensor, scale: Tensor, multiplier: Tensor
    ) -> None:
        """Replace an array by int8 values, with scales along its first and last axes."""
        setattr(self, name, Parameter(integers, requires_grad=False))
        self.register_buffer(f"{name}_scale", scale)
        self.register_buffer(f"{name}_multiplier", multiplier)
        self.quantized_names += (name,)

    def tie_arrays(self, source: "FactorizedLayer") -> None:
        """Use the same parameters and scales as `source` for the weight."""
        for name in self.array_names:
            setattr(self, name, getattr(source, name))
        for name, buffer in source.named_buffers():
            self.register_buffer(name, buffer)
        self.quantized_names = source.quantized_names

    @property
    def arrays(self) -> list[Tensor]:
        """The parameters that form the weight."""
        return [getattr(self, name) for name in self.array_names]

    def get_array(self, name: str, rows: Tensor | None = None) -> Tensor:
        """The floating-point values of an array, or of some rows of a matrix."""
        array = getattr(self, name)
        values = array if rows is None else functional.embedding(rows, array)
        if name not in self.quantized_names:
            return values
        scale, multiplier = getattr(self, f"{name}_scale"), getattr(self, f"{name}_multiplier")
        if rows is not None:
            scale = functional.embedding(rows, scale.expand(len(array), 1))
        return (values * (multiplier.to(scale.dtype) / MULTIPLIER_DIVISOR)).mul_(scale)

    @property
    def model(self) -> Any:
        """The weight as a `Tucker`, `TensorRing` or `CP`. Gradients flow through its arrays."""
        arrays = {name: promote_to_single(self.get_array(name)) for name in self._model_array_names}
        return self.model_type.from_parameters(arrays, self.structure, validate=False)

    @property
    def weight(self) -> Tensor:
        """The dense weight, for modules that read it directly. Gradients flow through it."""
        with suspend_autocast(self.arrays[0]):
            weight = self._get_dense_weight()
        return weight.T if getattr(self, "is_transposed", False) else weight

    def _get_dense_weight(self) -> Tensor:
        if self.format == "dense":
            # A cached copy would take more memory than quantisation saves.
            return self._compute_weight()
        return self._get_cached(self._weight_cache, self._compute_weight)

    def _get_cached(self, cache: WeightCache, compute: Callable[[], Tensor]) -> Tensor:
        buffers = list(self.buffers()) if self.quantized_names else []
        return cache.get_or_compute(compute, self.arrays, buffers)

    def _compute_weight(self) -> Tensor:
        raise NotImplementedError

    def count_multiplications(self) -> int:
        """The multiplications per output position (a row, token or pixel) of a large batch."""
        raise NotImplementedError

    def to_modules(self, dense: bool) -> list[Module]:
        """`torch.nn` modules that compute this layer in sequence; one module if `dense`."""
        raise NotImplementedError

    def _get_factor(self, mode: int) -> Tensor | None:
        for group in self.structure:
            if mode in group:
                return self.get_array(f"factor{group[0]}")
        return None

    def _expand_core(self, modes: Iterable[int]) -> Tensor:
        """The Tucker core times the factors of `modes`, in operations that PyTorch can compile."""
        tensor = self.get_array("core")
        for mode in list(modes)[::-1]:
            if (factor := self._get_factor(mode)) is not None:
                tensor = (tensor.movedim(mode, -1) @ factor.T).movedim(-1, mode)
        return tensor


def get_weight_parameter(layer: Any) -> Tensor:
    """A dense layer's weight, or the last array of a factorised one."""
    return layer.arrays[-1] if isinstance(layer, FactorizedLayer) else layer.weight


def suspend_autocast(template: Tensor) -> AbstractContextManager[Any]:
    device = template.device.type
    is_enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_enabled else nullcontext()


def assign_parameters(module: Module, weight: Tensor, bias: Tensor | None = None) -> Module:
    """Give `module` copies of `weight` and `bias` as its parameters, and return it."""
    module.weight = _copy_as_parameter(weight)
    if hasattr(module, "bias"):
        module.bias = None if bias is None else _copy_as_parameter(bias)
    return module


def _copy_as_parameter(array: Tensor) -> Parameter:
    return Parameter(array.detach().clone(memory_format=torch.contiguous_format))


def _add_weight_placeholder(layer: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    # Non-strict loaders, such as transformers', initialise a missing weight at random, but refuse
    # one of the wrong shape. So a dense layer cannot load this layer's state without an error.
    state[f"{prefix}weight"] = layer.arrays[0].new_empty(0, dtype=torch.float32)


def _remove_weight_placeholder(layer: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    placeholder, error_messages = state.pop(f"{prefix}weight", None), rest[-1]
    if placeholder is not None and placeholder.numel():
        error_messages.append(f"{prefix}weight is dense, but the layer is a {type(layer).__name__}")
