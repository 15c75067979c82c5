"""The steps of `tenfold.riemann` as PyTorch optimisers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from tenfold import _backend as backend
from tenfold import riemann
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_svd
from tenfold._linalg.mode_products import multiply_modes
from tenfold._models.tucker import Tucker
from tenfold._utils.validation import validate_number

# A factor is re-orthonormalised once UᴴU − I exceeds this many eps; fewer cost more SVDs.
_ORTHONORMALITY_EPS_COUNT = 64

# A Tucker layer's parameters: the core under None, and each factor under its group of modes.
LayerParameters = dict[Group | None, Tensor]


class _RiemannianOptimiser(torch.optim.Optimizer):
    def _create_manifold_optimiser(self, options: dict[str, Any]) -> Any:
        """The optimiser from `tenfold.riemann` that has a parameter group's options."""
        raise NotImplementedError

    def _step_euclidean(self, parameters: list[Tensor], options: dict[str, Any]) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group
        self._create_manifold_optimiser(options)
        validate_number("weight_decay", options["weight_decay"], zero=True)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), backend.use_full_precision():
            for options in self.param_groups:
                active = [
                    parameter for parameter in options["params"] if parameter.grad is not None
                ]
                layers = list(_iter_complete_layers(active))
                for layer in layers:
                    self._step_on_manifold(layer, options)
                stepped_ids = {id(parameter) for layer in layers for parameter in layer.values()}
                self._step_euclidean(
                    [parameter for parameter in active if id(parameter) not in stepped_ids], options
                )
        return loss

    def _step_on_manifold(self, layer: LayerParameters, options: dict[str, Any]) -> None:
        gradient = _compute_gradient(layer, options["weight_decay"])
        optimiser, point = self._create_manifold_optimiser(options), gradient.point
        # Loading a state casts it to its parameter's dtype, which may be half precision.
        state = {
            name: value.to(point.dtype) if torch.is_tensor(value) else value
            for name, value in (self.state[layer[None]] or optimiser.init(point)).items()
        }
        point, self.state[layer[None]] = optimiser.step(point, gradient, state)
        for group, parameter in layer.items():
            parameter.copy_(point.core if group is None else point.bases[group])


def _iter_complete_layers(parameters: list[Any]) -> Iterator[LayerParameters]:
    """The Tucker layers that have all their parameters here. A partly frozen one has not."""
    layers: dict[int, LayerParameters] = {}
    for parameter in parameters:
        if (role := getattr(parameter, "tenfold_role", None)) is not None:
            layer = layers.setdefault(id(role.layer_token), {})
            layer[role.group] = parameter
            if len(layer) > len(role.groups):
                yield {group: layer[group] for group in (None, *role.groups)}


def _compute_gradient(layer: LayerParameters, weight_decay: float) -> riemann.TangentVector:
    """The Riemannian gradient, from autograd's derivatives in parameters that are in any gauge."""
    dtype = torch.promote_types(layer[None].dtype, torch.float32)
    arrays = {g: (p.detach().to(dtype, copy=True), p.grad.to(dtype)) for g, p in layer.items()}
    core, d_core = arrays.pop(None)
    bases: dict[Any, Tensor] = {}
    d_factors: list[Tensor | None] = [None] * core.ndim
    for group, (factor, d_factor) in arrays.items():
        assert group is not None
        identity = backend.get_cached_identity(factor.shape[1], factor)
        if not torch.allclose(
            factor.mH @ factor,
            identity,
            rtol=0,
            atol=_ORTHONORMALITY_EPS_COUNT * backend.get_eps(core),
        ):
            # The polar factor is the nearest orthonormal one, so stored momentum stays meaningful.
            left, values, right = compute_svd(factor)
            factor, symmetric_factor = left @ right, (right.mH * values) @ right
            inverse = torch.linalg.pinv(symmetric_factor, hermitian=True)
            core = multiply_modes(core, dict.fromkeys(group, symmetric_factor))
            d_core = multiply_modes(d_core, dict.fromkeys(group, inverse))
            d_factor = d_factor @ symmetric_factor
        bases[group], d_factors[group[0]] = factor, d_factor
    point = Tucker.from_validated_arrays(core, bases)
    manifold = riemann.TuckerManifold.of(point)
    return manifold.gradient_from_derivatives(point, d_core + weight_decay * core, d_factors)


class RiemannianSGD(_RiemannianOptimiser):
    """SGD with momentum: on the manifold for Tucker layers, and as usual for all else.

    Parameters
    ----------
    params : iterable of Tensor or of dict
        Parameters or parameter groups, as for `torch.optim.SGD`.
    lr : float, default=1e-3
    momentum : float, default=0.0
    weight_decay : float, default=0.0
        For a Tucker layer, the penalty is on the squared norm of the weight.
    normalize : bool, default=False
        Whether each Tucker layer's gradient is scaled to norm 1 first.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        normalize: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, options | {"normalize": normalize})

    def _create_manifold_optimiser(self, options: dict[str, Any]) -> riemann.SGD:
        return riemann.SGD(options["lr"], options["momentum"], options["normalize"])

    def _step_euclidean(self, parameters: list[Any], options: dict[str, Any]) -> None:
        buffers = [self.state[parameter].get("momentum_buffer") for parameter in parameters]
        sgd(
            parameters,
            [parameter.grad for parameter in parameters],
            buffers,
            has_sparse_grad=any(parameter.grad.is_sparse for parameter in parameters),
            **{name: options[name] for name in ("lr", "momentum", "weight_decay")},
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
        for parameter, buffer in zip(parameters, buffers, strict=True):
            self.state[parameter]["momentum_buffer"] = buffer


class RiemannianAdam(_RiemannianOptimiser):
    """Adam: R-Adam on the manifold for Tucker layers, and the usual one for all else.

    R-Adam moves a whole weight by about `lr` in the Frobenius norm, whereas Adam moves each entry
    by that much. Tucker layers therefore need a parameter group with a larger `lr`.

    Parameters
    ----------
    params : iterable of Tensor or of dict
        Parameters or parameter groups, as for `torch.optim.Adam`.
    lr : float, default=1e-3
    betas : (float, float), default=(0.9, 0.999)
    eps : float, default=1e-8
    weight_decay : float, default=0.0
        For a Tucker layer, the penalty is on the squared norm of the weight.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    def _create_manifold_optimiser(self, options: dict[str, Any]) -> riemann.Adam:
        return riemann.Adam(options["lr"], options["betas"], options["eps"])

    def _step_euclidean(self, parameters: list[Any], options: dict[str, Any]) -> None:
        for parameter in parameters:
            if "step" not in self.state[parameter]:
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                self.state[parameter] = {"step": torch.tensor(0.0), **moments}
        means, squares, steps = (
            [self.state[parameter][name] for parameter in parameters]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            squares,
            [],
            steps,
            has_complex=any(parameter.is_complex() for parameter in parameters),
            **{name: options[name] for name in ("lr", "eps", "weight_decay")},
            beta1=options["betas"][0],
            beta2=options["betas"][1],
            amsgrad=False,
            maximize=False,
        )
