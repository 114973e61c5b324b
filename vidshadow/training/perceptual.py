"""S3R-Net's perceptual and feature losses, on the activations of a frozen VGG."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.errors import VidshadowError
from vidshadow.models.hub import download_checkpoint
from vidshadow.training.batch import Batch, GeneratorOutput, split_branches

FEATURE_LAYER = 22
"""relu4_3 of VGG-16. The paper calls it Conv22."""


class Vgg(nn.Module):
    """The feature stack of a VGG without batch norm. `source` is a hub model name or a safetensors path."""

    def __init__(self, source: str) -> None:
        super().__init__()
        path = (
            Path(source)
            if Path(source).is_file()
            else download_checkpoint(source, None, "choose another with --perceptual")
        )
        self.layers = nn.Sequential()
        self.scale_layer_indices = [1]
        """The index of the first ReLU at each resolution."""
        try:
            with safe_open(path, "pt") as file:
                names = list(file.keys())
                for index in sorted({int(name.split(".")[1]) for name in names if name.startswith("features.")}):
                    if index > len(self.layers):
                        self.layers.append(nn.MaxPool2d(2))
                        self.scale_layer_indices.append(index + 1)
                    state = {part: file.get_tensor(f"features.{index}.{part}") for part in ("weight", "bias")}
                    conv = nn.Conv2d(state["weight"].shape[1], len(state["bias"]), 3, padding=1)
                    conv.load_state_dict(state)
                    self.layers.extend([conv, nn.ReLU()])
            self.layers[FEATURE_LAYER]
        except (SafetensorError, IndexError, ValueError, RuntimeError) as error:
            raise VidshadowError(f"{source} is not a VGG in safetensors, without batch norm") from error
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.requires_grad_(False)
        self._cached_activations: tuple[Tensor, list[Tensor]] | None = None

    def forward(self, image: Tensor) -> list[Tensor]:
        """Return the activations of every layer up to the deepest one that either loss reads."""
        outputs = [((image - self.mean) / self.std).contiguous(memory_format=torch.channels_last)]
        for layer in list(self.layers)[: max(self.scale_layer_indices[-1], FEATURE_LAYER) + 1]:
            outputs.append(layer(outputs[-1]))
        return outputs[1:]

    def compute_perceptual_loss(self, batch: Batch, output: GeneratorOutput) -> Tensor:
        """Return the L1 distance between the two branches' activations, summed over resolutions."""
        activations, total = self._get_output_activations(batch, output), output.relit.new_zeros(())
        for index in self.scale_layer_indices:
            branch_a, branch_b = split_branches(batch, activations[index])
            overlap = F.adaptive_avg_pool2d(batch.overlap_mask, branch_a.shape[2:])  # type: ignore[arg-type]
            total = total + ((branch_a - branch_b).abs().mean(1, keepdim=True, dtype=torch.float32) * overlap).mean()
        return total

    def compute_feature_loss(self, batch: Batch, output: GeneratorOutput) -> Tensor:
        """Return the L1 distance between input and output at FEATURE_LAYER, summed over both branches."""
        input_activations = self(batch.image[: 2 * len(batch.overlap_mask)])[FEATURE_LAYER]
        return 2 * (self._get_output_activations(batch, output)[FEATURE_LAYER] - input_activations).abs().mean(
            dtype=torch.float32
        )

    def _get_output_activations(self, batch: Batch, output: GeneratorOutput) -> list[Tensor]:
        """Return the activations of `output.relit`, cached so that two losses on one backbone need one pass."""
        if self._cached_activations is None or self._cached_activations[0] is not output.relit:
            self._cached_activations = output.relit, self(output.relit[: 2 * len(batch.overlap_mask)])
        return self._cached_activations[1]
