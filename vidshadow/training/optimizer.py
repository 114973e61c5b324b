"""The generator's optimizer: the paper's Adam, or Muon for hidden layers with Adam for the other parameters."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

MIN_MUON_CHANNELS = 16

OptimizerState = dict[str, dict[str, Tensor]]
"""The moments of each parameter, by parameter name."""


class Muon(torch.optim.Muon):
    """torch's Muon in float32. The original always uses bfloat16, which many CPUs emulate at 20 times the cost.

    The update is always scaled as `adjust_lr_fn="match_rms_adamw"` scales it.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        linear, cubic, quintic = group["ns_coefficients"]
        for matrix in (matrix for matrix in group["params"] if matrix.grad is not None):
            momentum = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
            nesterov = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - group["momentum"]), group["momentum"])
            weight, update = (matrix.T, nesterov.T) if len(matrix) > matrix.shape[1] else (matrix, nesterov)
            # Each Newton-Schulz iteration moves every singular value towards 1.
            update = update / (update.norm() + group["eps"])
            for _ in range(group["ns_steps"]):
                gram = update @ update.T
                update = linear * update + (cubic * gram + quintic * gram @ gram) @ update
            weight -= group["lr"] * (group["weight_decay"] * weight + 0.2 * update.shape[1] ** 0.5 * update)


class GeneratorOptimizer:
    """Optimizes a channels-last `model`. Its state is keyed by parameter name, so it survives added layers."""

    def __init__(self, model: nn.Module, algorithm: Literal["muon", "adam"], learning_rate: float) -> None:
        self._learning_rate, self._parameters = learning_rate, dict(model.named_parameters())
        uses_muon = algorithm == "muon"
        adam_names, muon_names = partition_parameter_names(self._parameters.items(), uses_muon=uses_muon)
        adam_parameters = [self._parameters[name] for name in adam_names]
        adam = torch.optim.Adam(adam_parameters, betas=(0.9, 0.99) if uses_muon else (0.0, 0.9), fused=True)
        self._optimizers: list[tuple[torch.optim.Optimizer, list[str]]] = [(adam, adam_names)]
        # Muon accepts only matrices, so it gets 2-D views that alias the convolution kernels.
        self._matrices = {name: nn.Parameter(_view_as_matrix(self._parameters[name].data)) for name in muon_names}
        if muon_names:
            self._optimizers.append((Muon(list(self._matrices.values()), weight_decay=0.03), muon_names))

    def step(self, lr_multiplier: float) -> None:
        if self._matrices:
            nn.utils.clip_grad_norm_(self._parameters.values(), 1)
        for name, matrix in self._matrices.items():
            gradient = self._parameters[name].grad
            matrix.grad = None if gradient is None else gradient.movedim(1, -1).flatten(1)
        for optimizer, _ in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._learning_rate * lr_multiplier
            optimizer.step()

    def state_dict(self) -> OptimizerState:
        return {
            names[index]: moments
            for optimizer, names in self._optimizers
            for index, moments in optimizer.state_dict()["state"].items()
        }

    def load_state_dict(self, state: OptimizerState) -> None:
        """Restore `state`. A parameter that it omits starts with zero moments.

        Raise ValueError if `state` was written by the other algorithm.
        """
        for optimizer, names in self._optimizers:
            moments = {index: state[name] for index, name in enumerate(names) if name in state}
            if any(("momentum_buffer" in entry) != isinstance(optimizer, Muon) for entry in moments.values()):
                raise ValueError("the optimizer state belongs to another algorithm")
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


def partition_parameter_names(
    parameters: Iterable[tuple[str, Tensor]], *, uses_muon: bool
) -> tuple[list[str], list[str]]:
    """Return the names of the `parameters` that Adam updates, and of those that Muon updates, in the given order."""
    adam_names: list[str] = []
    muon_names: list[str] = []
    for name, parameter in parameters:
        is_hidden = parameter.ndim > 1 and min(parameter.shape[:2]) >= MIN_MUON_CHANNELS
        (muon_names if uses_muon and is_hidden else adam_names).append(name)
    return adam_names, muon_names


def _view_as_matrix(kernel: Tensor) -> Tensor:
    """Return a (output channels, -1) view of a channels-last `kernel`."""
    return kernel.movedim(1, -1).view(len(kernel), -1)
