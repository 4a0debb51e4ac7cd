"""Records what PyTorch's PowerSGD hook makes of the training in ranks/power_sgd.rs.

torchrun --nproc-per-node 3 record.py
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

STEPS = 6
MASK = 2**64 - 1


def wave(rows: int, columns: int, seed: int) -> torch.Tensor:
    at = torch.arange(rows * columns)
    return ((at * at * 7 + at * 3 + seed * 101).float() * 0.37).sin().view(rows, columns)


def starting_value(at: int) -> float:
    bits = (at + 1) * 0x9E3779B97F4A7C15 & MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return ((bits ^ bits >> 31) >> 40) / 2**23 - 1


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Parameter(wave(20, 24, 1) * 0.3)
        self.bias = nn.Parameter(wave(1, 24, 2).flatten() * 0.3)
        self.second = nn.Parameter((wave(24, 18, 3) * 0.3).view(24, 2, 9))

    def forward(self, seed: int) -> torch.Tensor:
        hidden = (wave(8, 20, seed) @ self.first + self.bias).tanh()
        return (hidden @ self.second.view(24, 18) - wave(8, 18, seed + 50)).square().mean()


def hook(state: power_sgd.PowerSGDState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    if not state.q_memory_dict:
        rank = state.matrix_approximation_rank
        shapes = [gradient.flatten(1).shape for gradient in bucket.gradients() if gradient.dim() > 1]
        starts = [torch.tensor([starting_value(at) for at in range(rank * size)]) for _, size in shapes]
        state.q_memory_dict[0] = torch.cat([start.view(rank, -1).T.flatten() for start in starts])
        state.p_memory_dict[0] = torch.empty(sum(rank * rows for rows, _ in shapes))
    return power_sgd.powerSGD_hook(state, bucket)


def train(rank: int) -> list[float]:
    model = Model()
    # With this flag the one bucket keeps its order, which the hook's memory relies on.
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    state = power_sgd.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)
    state.start_powerSGD_iter = 0
    parallel.register_comm_hook(state, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    for step in range(STEPS):
        parallel(10 * step + dist.get_rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [round(value, 6) for weight in model.parameters() for value in weight.flatten().tolist()]


def main() -> None:
    dist.init_process_group("gloo")
    weights = {rank: train(rank) for rank in (1, 4)}
    if dist.get_rank() == 0:
        Path(__file__).with_name("weights.json").write_text(json.dumps(weights) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
