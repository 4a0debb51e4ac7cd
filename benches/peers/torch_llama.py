"""SmolLM2-135M's architecture, in PyTorch's fused operations, whole or under FSDP2."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch_models import Loss

VOCABULARY, WIDTH, INNER, HEAD, KEY_WIDTH, LAYERS = 49152, 576, 1536, 64, 192, 30


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.RMSNorm(WIDTH, 1e-5) for _ in range(2))
        self.query, self.output = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(WIDTH, KEY_WIDTH, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        def turn(flat: Tensor) -> Tensor:
            pairs = flat.float().reshape(*flat.shape[:2], -1, HEAD // 2, 2)
            if torch.compiler.is_compiling():
                # The compiler fuses no complex numbers.
                (first, second), (cosine, sine) = pairs.unbind(4), turns.unbind(3)
                pairs = torch.stack([first * cosine - second * sine, second * cosine + first * sine], 4)
            else:
                # One complex product, which is faster than the form that `transformers` has.
                pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
            return pairs.flatten(3).transpose(1, 2)

        y = self.first_norm(x)
        value = self.value(y).unflatten(2, (-1, HEAD)).transpose(1, 2)
        context = functional.scaled_dot_product_attention(
            turn(self.query(y)), turn(self.key(y)), value, is_causal=True, enable_gqa=True
        )
        x = x + self.output(context.transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        result: Tensor = x + self.down(functional.silu(self.gate(y)) * self.up(y))
        return result


class Llama(nn.Module):
    def __init__(self, context: int, device: torch.device) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)
        angles = torch.outer(torch.arange(context), 1e5 ** (-torch.arange(0, HEAD, 2) / HEAD))
        self.turns = torch.stack([angles.cos(), angles.sin()], 2).unsqueeze(1).to(device)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss."""
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def build(context: int, batch: int, device: torch.device) -> tuple[nn.Module, Loss]:
    """A model, and its loss on a batch that stays on the device."""
    tokens = torch.randint(VOCABULARY, (batch, context), device=device)
    return Llama(context, device).to(device), lambda model: model(tokens)


def sharded(context: int, device: torch.device) -> nn.Module:
    model, mesh = Llama(context, device).to(device), init_device_mesh(device.type, (dist.get_world_size(),))
    for part in [*model.blocks, model]:
        fully_shard(part, mesh=mesh)
    return model
