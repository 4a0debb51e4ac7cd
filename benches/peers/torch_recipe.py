"""The step of src/worker/recipe.rs under DDP: the same network, with Muon shared out among the ranks."""

import contextlib
import functools
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

GLOBAL_BATCH = 2000


def network(trains_whitening: bool) -> nn.Module:
    def conv(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)

    def before_pooling(inputs: int, outputs: int) -> list[nn.Module]:
        # As ours, it leaves out the row and the column that the pooling would drop.
        return [nn.ZeroPad2d((1, 0, 1, 0)), nn.Conv2d(inputs, outputs, 3, bias=False)]

    def norm(channels: int) -> list[nn.Module]:
        layer = nn.BatchNorm2d(channels, 1e-12, 0.4)
        layer.weight.requires_grad_(False)
        return [layer, nn.GELU()]

    whitening = nn.Conv2d(3, 24, 2).requires_grad_(trains_whitening)
    whitening.weight.requires_grad_(False)
    layers: list[nn.Module] = [whitening, nn.GELU()]
    for inputs, width in pairwise([24, 64, 256, 256]):
        layers += [
            *before_pooling(inputs, width),
            nn.MaxPool2d(2),
            *norm(width),
            conv(width, width),
            *norm(width),
        ]
    return nn.Sequential(*layers, nn.MaxPool2d(3), nn.Flatten(), nn.Linear(256, 10, bias=False))


def orthogonalise(matrix: Tensor) -> Tensor:
    x = functional.normalize(matrix, dim=(0, 1), eps=1e-7)  # type: ignore[arg-type]
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


@functools.cache
def step(batch: int, in_bf16: bool, trains_whitening: bool, device: torch.device) -> Callable[[], None]:
    plain = network(trains_whitening).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model = DistributedDataParallel(plain, gradient_as_bucket_view=True, broadcast_buffers=False)
    trained = [weight for weight in plain.parameters() if weight.requires_grad]
    filters = sorted((weight for weight in trained if weight.dim() == 4), key=Tensor.numel)
    velocities = [torch.zeros_like(weight) for weight in filters]
    others = [weight for weight in trained if weight.dim() < 4]
    sgd = torch.optim.SGD(others, 1e-2, momentum=0.85, nesterov=True, weight_decay=4e-5, fused=True)
    images = torch.randn(batch, 3, 32, 32, device=device).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (batch,), device=device)
    ranks = dist.get_world_size()
    micro_batches = -(-GLOBAL_BATCH // (batch * ranks))

    @torch.no_grad()
    def muon() -> None:
        # In this order, a filter's values are as they lie in memory.
        matrices = [weight.permute(0, 2, 3, 1).flatten(1) for weight in filters]
        for index in range(dist.get_rank(), len(filters), ranks):
            gradient, velocity, matrix = filters[index].grad, velocities[index], matrices[index]
            direction = velocity.mul_(0.6).add_(gradient).mul(0.6).add_(gradient).permute(0, 2, 3, 1)
            update = orthogonalise(direction.flatten(1).to(torch.bfloat16 if in_bf16 else torch.float32))
            matrix.mul_(len(matrix) ** 0.5 / matrix.norm()).sub_(update, alpha=0.024)
        for index, matrix in enumerate(matrices):
            dist.broadcast(matrix, index % ranks)

    def run() -> None:
        for left in reversed(range(micro_batches)):
            with model.no_sync() if left else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16):
                    loss = functional.cross_entropy(model(images) / 256, labels, label_smoothing=0.2)
                torch.autograd.backward(loss / micro_batches)
        sgd.step()
        muon()
        model.zero_grad()

    for _ in range(2):
        run()
    return run
