"""The single layers of src/worker/layers.rs."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

PASSES = 3


class Block(nn.Module):
    """As `nn.TransformerEncoderLayer`, without the copies that it makes around attention."""

    def __init__(self, is_causal: bool, dropout: float) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.drop = nn.Dropout(dropout)
        self.project = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3 * 768))
        self.output = nn.Linear(768, 768)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(), self.drop, nn.Linear(3072, 768), self.drop
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.transpose(1, 2) for part in self.project(x).unflatten(2, (3, 12, -1)).unbind(2)
        )
        context = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.drop.p, is_causal=self.is_causal
        )
        x = x + self.drop(self.output(context.transpose(1, 2).flatten(2)))
        result: Tensor = x + self.feed_forward(x)
        return result


@functools.cache
def one_pass(name: str, channels_last: bool) -> Callable[[], object]:
    """A forward and a backward pass. The output's gradient is ones, in the output's own layout."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    layer: nn.Module
    others = []
    if name in ("bidirectional", "causal_dropout"):
        layer = (
            Block(is_causal=False, dropout=0.0)
            if name == "bidirectional"
            else Block(is_causal=True, dropout=0.1)
        )
        x = torch.randn(2, 512, 768)
    elif name == "smoothed_loss":
        layer = nn.CrossEntropyLoss(label_smoothing=0.1)
        x = torch.randn(512, 8000)
        others.append(torch.randint(8000, (512,)))
    elif name == "group_norm":
        layer = nn.GroupNorm(32, 256)
        x = torch.randn(8, 256, 32, 32).contiguous(memory_format=layout)
    else:
        kernel = int(name.removeprefix("depthwise"))
        layer = nn.Conv2d(192, 192, kernel, padding=kernel // 2, groups=192)
        layer.to(memory_format=layout)  # type: ignore[call-overload]
        x = torch.randn(16, 192, 28, 28).contiguous(memory_format=layout)
    leaves = [x.requires_grad_(), *layer.parameters()]

    def run() -> None:
        y = layer(x, *others)
        torch.autograd.grad(y, leaves, torch.ones_like(y))

    return run
