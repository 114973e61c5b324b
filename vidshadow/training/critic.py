"""S3R-Net's adversarial objective: a WGAN-GP critic whose real samples are shadow-free images."""

import torch
from torch import Tensor, nn

from vidshadow.training.batch import Batch, GeneratorOutput

GRADIENT_PENALTY_WEIGHT = 10


class CriticTrainer:
    def __init__(self, critic: nn.Module, learning_rate: float) -> None:
        self.critic, self._learning_rate = critic.requires_grad_(False), learning_rate
        self.optimizer = torch.optim.Adam(critic.parameters(), betas=(0.0, 0.9), fused=True)

    def compute_generator_loss(self, batch: Batch, output: GeneratorOutput) -> Tensor:
        """Return the negated mean score of the paired rows' outputs."""
        return -self.critic(output.native_output[: 2 * len(batch.overlap_mask)]).mean()

    def compute_critic_loss(self, generated: Tensor, real: Tensor) -> Tensor:
        """Return the Wasserstein loss plus the gradient penalty on random interpolates of `generated` and `real`."""
        interpolation_weights = torch.rand(len(generated), 1, 1, 1, device=generated.device)
        interpolates = torch.lerp(generated, real, interpolation_weights).requires_grad_()
        (gradient,) = torch.autograd.grad(self.critic(interpolates).sum(), interpolates, create_graph=True)
        penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
        return self.critic(generated).mean() - self.critic(real).mean() + GRADIENT_PENALTY_WEIGHT * penalty

    def update_critic(self, batch: Batch, output: GeneratorOutput, lr_multiplier: float) -> float:
        """Update the critic on the shadow-free rows and as many outputs. Return the loss, or 0 with no such row."""
        real = output.native_input[batch.is_shadow_free][: 2 * len(batch.overlap_mask)]
        if not len(real):
            return 0
        self.critic.requires_grad_(True).zero_grad()
        loss = self.compute_critic_loss(output.native_output[: len(real)].detach(), real)
        loss.backward()
        self.optimizer.param_groups[0]["lr"] = self._learning_rate * lr_multiplier
        self.optimizer.step()
        self.critic.requires_grad_(False)
        return loss.item()
