"""The benchmark's models, layer for layer as the Rust side builds them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 96
CONTEXT = 256
# Their widths, the blocks of each width, and whether shortcuts are projected.
RESNETS = {
    "resnet20": ([16, 32, 64], 3, False),
    "resnet56": ([16, 32, 64], 9, False),
    "resnet18": ([64, 128, 256, 512], 2, True),
}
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
        y: Tensor = self.second(self.first(x).relu_())
        if self.projection is not None:
            x = self.projection(x)
        elif x.shape != y.shape:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, x.shape[1]))
        return y.add_(x).relu_()


def resnet(widths: list[int], depth: int, projects: bool) -> nn.Module:
    outputs = [width for width in widths for _ in range(depth)]
    blocks = [Block(a, b, projects) for a, b in zip(outputs[:1] + outputs, outputs, strict=False)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return nn.Sequential(conv_norm(3, widths[0], 3, 1), nn.ReLU(inplace=True), *blocks, *head)


class GptBlock(nn.Module):
    """As `nn.TransformerEncoderLayer`, without the copies that it makes around attention."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        context = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(context.transpose(1, 2).flatten(2))
        result: Tensor = x + self.feed_forward(x)
        return result


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 768)
        self.positions = nn.Embedding(CONTEXT, 768)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.blocks = nn.Sequential(*(GptBlock(768, 12) for _ in range(12)), nn.LayerNorm(768))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return functional.linear(self.blocks(x), self.tokens.weight)


def build(name: str, batch: int, device: torch.device, channels_last: bool) -> tuple[nn.Module, Loss]:
    """A model, and its loss on a batch that stays on the device."""
    if name == "mlp":
        x = torch.randn(batch, 1024, device=device)
        layers = [layer for _ in range(8) for layer in (nn.Linear(1024, 1024), nn.ReLU(inplace=True))]
        return nn.Sequential(*layers).to(device), lambda model: model(x).float().square().mean()
    if name == "gpt":
        tokens = torch.randint(VOCABULARY, (batch, CONTEXT), device=device)
        return Gpt().to(device), lambda model: functional.cross_entropy(
            model(tokens).flatten(0, 1), tokens.flatten()
        )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(batch, 3, 32, 32, device=device).contiguous(memory_format=layout)
    labels = torch.randint(10, (batch,), device=device)
    net = resnet(*RESNETS[name]).to(device, memory_format=layout)  # type: ignore[call-overload]
    return net, lambda model: functional.cross_entropy(model(images), labels)
