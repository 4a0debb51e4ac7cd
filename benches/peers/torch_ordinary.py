"""The models of src/worker/ordinary.rs, layer for layer."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_models import RESNETS, Loss, resnet

CLASSES = 10
WORDS = 1000


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x)  # type: ignore[no-untyped-call]
        return y.add_(x)


class Skip(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)  # type: ignore[no-untyped-call]


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def pooled(stages: list[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def vgg() -> nn.Module:
    stages: list[nn.Module] = []
    for inputs, outputs in pairwise([3, 64, 128, 256]):
        stages += [*unit(inputs, outputs, 3), nn.ReLU(True), *unit(outputs, outputs, 3), nn.ReLU(True)]
        stages.append(nn.MaxPool2d(2))
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(256 * 16, CLASSES))


def mobilenet() -> nn.Module:
    stages = [*unit(3, 24, 3, 2), nn.ReLU6(True)]
    for inputs, outputs in pairwise([24, 24, 40, 40, 72, 72, 120, 120]):
        wide = 6 * inputs
        depthwise = unit(wide, wide, 3, 1 if inputs == outputs else 2, wide)
        block = [*unit(inputs, wide, 1), nn.ReLU6(True), *depthwise, nn.ReLU6(True), *unit(wide, outputs, 1)]
        stages += [Residual(*block)] if inputs == outputs else block
    return pooled(stages, 120)


def resnext() -> nn.Module:
    stages: list[nn.Module] = []
    for inputs, width in pairwise([3, 96, 192]):
        stages += [*unit(inputs, width, 3), nn.ReLU(True), nn.AvgPool2d(2)]
        for _ in range(2):
            block = [*unit(width, width, 1), nn.ReLU(True), *unit(width, width, 3, 1, 8), nn.ReLU(True)]
            stages += [Residual(*block, *unit(width, width, 1)), nn.ReLU(True)]
    return pooled(stages, 192)


def unet(inputs: int, width: int, depth: int) -> list[nn.Module]:
    def part(channels: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, width, 3, 1, 1, bias=False), nn.GroupNorm(8, width), nn.SiLU()]

    if depth == 0:
        return part(inputs) + part(width)
    up = nn.ConvTranspose2d(2 * width, width, 2, 2)
    return [*part(inputs), Skip(nn.MaxPool2d(2), *unet(width, 2 * width, depth - 1), up), *part(2 * width)]


def dcgan() -> nn.Module:
    stages: list[nn.Module] = []
    for inputs, outputs in pairwise([256, 128, 64]):
        stages += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU(True)]
    return nn.Sequential(*stages, nn.ConvTranspose2d(64, 3, 4, 2, 1), nn.Tanh())


def conv1d() -> nn.Module:
    stages = [layer for _ in range(4) for layer in (nn.Conv1d(64, 64, 5, padding=2), nn.ReLU(True))]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, CLASSES))


class Parts(nn.ModuleList):
    """Modules, and a function that runs an input through them."""

    def __init__(self, run: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__(parts)
        self.run = run

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x, *self)


def encoder(width: int, heads: int, layers: int, dropout: float = 0.1, norm_first: bool = False) -> nn.Module:
    layer = nn.TransformerEncoderLayer(
        width, heads, 4 * width, dropout, "gelu", batch_first=True, norm_first=norm_first
    )
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def padding(tokens: Tensor) -> Tensor:
    batch, length = tokens.shape
    lengths = length - 3 * torch.arange(batch, device=tokens.device) % (length // 4)
    return torch.arange(length, device=tokens.device) >= lengths[:, None]


def translate(
    tokens: Tensor, embed: nn.Module, encode: nn.Module, decode: nn.Module, head: nn.Module
) -> Tensor:
    words, padded = embed(tokens), padding(tokens)
    later = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
    memory = encode(words, src_key_padding_mask=padded)
    logits: Tensor = head(decode(words, memory, later, memory_key_padding_mask=padded, tgt_is_causal=True))
    return logits


def seq2seq() -> nn.Module:
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(160, 4, 640, 0.1, "gelu", batch_first=True), 2)
    return Parts(translate, nn.Embedding(WORDS, 160), encoder(160, 4, 2), decoder, nn.Linear(160, WORDS))


def classifier() -> nn.Module:
    return Parts(
        lambda x, embed, encode, head: head(encode(embed(x), src_key_padding_mask=padding(x))[:, 0]),
        nn.Embedding(WORDS, 256),
        encoder(256, 8, 4),
        nn.Linear(256, CLASSES),
    )


def vit() -> nn.Module:
    return Parts(
        lambda x, patch, encode, head: head(encode(patch(x).flatten(2).transpose(1, 2)).mean(1)),
        nn.Conv2d(3, 192, 12, 12),
        encoder(192, 3, 4, 0.0, True),
        nn.Linear(192, CLASSES),
    )


def lstm() -> nn.Module:
    parts = nn.LSTM(256, 256, batch_first=True), nn.Linear(256, CLASSES)
    return Parts(lambda x, cell, head: head(cell(x)[1][0][0]), *parts)


def gru() -> nn.Module:
    parts = nn.Embedding(WORDS, 112), nn.GRU(112, 200, batch_first=True), nn.Linear(200, WORDS)
    return Parts(lambda x, embed, cell, head: head(cell(embed(x))[0]), *parts)


# Each model, and the shape of a sample. One of a single size is tokens.
MODELS: dict[str, tuple[Callable[[], nn.Module], list[int]]] = {
    "vgg": (vgg, [3, 32, 32]),
    "joined_vgg": (vgg, [3, 32, 32]),
    "imported_resnet20": (lambda: resnet(*RESNETS["resnet20"]), [3, 32, 32]),
    "resnext": (resnext, [3, 32, 32]),
    "mobilenet": (mobilenet, [3, 96, 96]),
    "vit": (vit, [3, 96, 96]),
    "unet": (lambda: nn.Sequential(*unet(3, 24, 2), nn.Conv2d(24, 3, 1, bias=False)), [3, 48, 48]),
    "dcgan": (dcgan, [256, 4, 4]),
    "conv1d": (conv1d, [64, 512]),
    "lstm": (lstm, [100, 256]),
    "encoder": (classifier, [128]),
    "seq2seq": (seq2seq, [44]),
    "gru": (gru, [44]),
}


def build(name: str, batch: int, device: torch.device, channels_last: bool) -> tuple[nn.Module, Loss]:
    """A model, and its loss on a batch that stays on the device."""
    make, shape = MODELS[name]
    net = make().to(device)
    x = torch.randint(CLASSES, (batch, *shape)) if len(shape) == 1 else torch.randn(batch, *shape)
    x, labels = x.to(device), torch.randint(CLASSES, (batch,), device=device)
    if channels_last and len(shape) == 3:
        x = x.contiguous(memory_format=torch.channels_last)
        net = net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss(model: nn.Module) -> Tensor:
        y: Tensor = model(x)
        if y.dim() == 4:
            return y.float().square().mean()
        return functional.cross_entropy(y.flatten(0, -2), labels if y.dim() == 2 else x.flatten())

    return net, loss
