"""The frozen context encoder: DINOv2-small, reimplemented so that it exports to a plain graph."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from vidshadow.models.grid import PATCH_SIZE

NATIVE_PATCH_SIZE = 14
EMBEDDING_WIDTH = 384
HEAD_COUNT = 6
POSITION_GRID_SIZE = 37
OUTPUT_LAYERS = (4, 8, 12)
"""The layers, counted from 1, whose outputs are concatenated."""


class TransformerLayer(nn.Module):
    """One layer, with the checkpoint's layer scales and norm parameters folded into its projections."""

    def __init__(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        super().__init__()

        def get_parameters(name: str) -> tuple[Tensor, Tensor]:
            return state_dict[f"{prefix}.{name}.weight"], state_dict[f"{prefix}.{name}.bias"]

        def fold_layer_scale(name: str, scale_name: str) -> nn.Linear:
            weight, bias = get_parameters(name)
            scale = state_dict[f"{prefix}.{scale_name}.lambda1"]
            return _create_linear(weight * scale[:, None], bias * scale)

        def fold_norm(norm_name: str, *names: str) -> nn.Linear:
            # The norm's gain has a few outlier channels, which lose far less to int8 in weights than in activations.
            gain, shift = get_parameters(norm_name)
            weight, bias = (torch.cat(parts) for parts in zip(*map(get_parameters, names), strict=True))
            return _create_linear(weight * gain, bias + weight @ shift)

        self.qkv = fold_norm("norm1", *(f"attention.attention.{part}" for part in ("query", "key", "value")))
        self.attention_output = fold_layer_scale("attention.output.dense", "layer_scale1")
        self.mlp_input = fold_norm("norm2", "mlp.fc1")
        self.mlp_output = fold_layer_scale("mlp.fc2", "layer_scale2")

    def forward(self, tokens: Tensor, other_key_values: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the next `tokens`, and their keys and values. They attend to `other_key_values` too."""
        query, key_values = self.qkv(_normalize_tokens(tokens)).split([EMBEDDING_WIDTH, 2 * EMBEDDING_WIDTH], 2)
        visible = key_values if other_key_values is None else torch.cat([key_values, other_key_values], 1)
        parts = query, *visible.split(EMBEDDING_WIDTH, 2)
        query, key, value = (part.unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.attention_output(attended)
        return tokens + self.mlp_output(F.gelu(self.mlp_input(_normalize_tokens(tokens)))), key_values


class Dinov2Encoder(nn.Module):
    """Maps (B, 3, H, W) RGB in 0..1 to (B, H / PATCH_SIZE, W / PATCH_SIZE, FEATURE_CHANNELS) features."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        state_dict = {name: tensor.float() for name, tensor in load_file(checkpoint).items()}
        mean = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
        std = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
        kernel = state_dict["embeddings.patch_embeddings.projection.weight"] / std
        bias = state_dict["embeddings.patch_embeddings.projection.bias"] - (kernel * mean).sum((1, 2, 3))
        self.kernel, self.bias = nn.Buffer(kernel), nn.Buffer(bias)
        positions = state_dict["embeddings.position_embeddings"]
        self.class_token = nn.Buffer(state_dict["embeddings.cls_token"] + positions[:, :1])
        self.positions = nn.Buffer(positions[0, 1:].reshape(POSITION_GRID_SIZE, -1))
        self.identity = nn.Buffer(torch.eye(POSITION_GRID_SIZE)[None, None])
        self.layers = nn.ModuleList(
            TransformerLayer(state_dict, f"encoder.layer.{index}") for index in range(OUTPUT_LAYERS[-1])
        )
        self.requires_grad_(False).eval()

    def forward(self, image: Tensor) -> Tensor:
        features, _ = self._run_layers(self._embed_patches(image), [None] * len(self.layers))
        return features.unflatten(1, (image.shape[2] // PATCH_SIZE, image.shape[3] // PATCH_SIZE))

    def encode_patches(self, image: Tensor, indices: Tensor, other_key_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (1, N, FEATURE_CHANNELS) features of N patches of one image, and their keys and values.

        `indices` are in row-major order. `other_key_values` are the remaining patches', from earlier calls, and like
        the result they are (layers, patches, channels).
        """
        memories = [other_key_values[index : index + 1] for index in range(len(self.layers))]
        features, key_values = self._run_layers(self._embed_patches(image).index_select(1, indices), memories)
        return features, torch.cat([layer_key_values[:, 1:] for layer_key_values in key_values])

    def _embed_patches(self, image: Tensor) -> Tensor:
        rows, columns = image.shape[2] // PATCH_SIZE, image.shape[3] // PATCH_SIZE
        image = F.interpolate(image, size=(rows * NATIVE_PATCH_SIZE, columns * NATIVE_PATCH_SIZE), mode="bilinear")
        patches = F.conv2d(image, self.kernel, self.bias, stride=NATIVE_PATCH_SIZE).flatten(2).transpose(1, 2)
        # Bicubic resizing as two matrix products: ONNX Runtime's own takes a third of the encoder's time.
        vertical, horizontal = (
            F.interpolate(self.identity, size=(count, POSITION_GRID_SIZE), mode="bicubic")[0, 0]
            for count in (rows, columns)
        )
        positions = horizontal @ (vertical @ self.positions).unflatten(1, (POSITION_GRID_SIZE, EMBEDDING_WIDTH))
        return patches + positions.flatten(0, 1)

    def _run_layers(self, patches: Tensor, other_key_values: Sequence[Tensor | None]) -> tuple[Tensor, list[Tensor]]:
        tokens = torch.cat([self.class_token.expand(patches.shape[0], 1, -1), patches], 1)
        outputs, key_values = [], []
        for layer_number, (layer, others) in enumerate(zip(self.layers, other_key_values, strict=True), 1):
            tokens, layer_key_values = layer(tokens, others)
            key_values.append(layer_key_values)
            if layer_number in OUTPUT_LAYERS:
                outputs.append(_normalize_tokens(tokens[:, 1:]))
        return torch.cat(outputs, 2), key_values


def _normalize_tokens(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, (EMBEDDING_WIDTH,), eps=1e-6)


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return layer
