"""The benchmark's models, layer for layer as the Rust side builds them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 96
CONTEXT = 256
Loss = Callable[[nn.Module], Tensor]


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, projects: bool) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = conv_norm(inputs, outputs, 3, stride)
        self.second = conv_norm(outputs, outputs, 3, 1)
        self.projection = conv_norm(inputs, outputs, 1, stride) if projects and stride > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x).relu())
        if self.projection is not None:
            x = self.projection(x)
        elif x.shape != y.shape:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))
        return (y + x).relu()


def resnet(widths: list[int], depth: int, projects: bool) -> nn.Module:
    outputs = [width for width in widths for _ in range(depth)]
    blocks = [Block(a, b, projects) for a, b in zip(outputs[:1] + outputs, outputs, strict=False)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return nn.Sequential(conv_norm(3, widths[0], 3, 1), nn.ReLU(), *blocks, *head)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 768)
        self.positions = nn.Embedding(CONTEXT, 768)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), enable_nested_tensor=False)

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        x = self.tokens(tokens) + self.positions.weight[:length]
        return functional.linear(self.blocks(x, mask, is_causal=True), self.tokens.weight)


def build(name: str, batch: int, device: torch.device) -> tuple[nn.Module, Loss]:
    """A model, and its loss on a batch that stays on the device."""
    if name == "mlp":
        x = torch.randn(batch, 1024, device=device)
        layers = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
        return nn.Sequential(*layers).to(device), lambda model: model(x).float().square().mean()
    if name == "gpt":
        tokens = torch.randint(VOCABULARY, (batch, CONTEXT), device=device)
        return Gpt().to(device), lambda model: functional.cross_entropy(
            model(tokens).flatten(0, 1), tokens.flatten()
        )
    images = torch.randn(batch, 3, 32, 32, device=device)
    labels = torch.randint(10, (batch,), device=device)
    net = resnet([16, 32, 64], 3, False) if name == "resnet20" else resnet([64, 128, 256, 512], 2, True)
    return net.to(device), lambda model: functional.cross_entropy(model(images), labels)
