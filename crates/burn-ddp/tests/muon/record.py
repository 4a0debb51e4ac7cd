"""Records what a plain composition in PyTorch makes of the training in ranks/muon.rs.

python record.py
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch

LR = 0.05
# The linear layer's weight is in Burn's layout, with a column for each output.
SHAPES = {"filter": (4, 2, 3, 3), "tall": (3, 7), "bias": (7,), "table": (5, 3)}


def wave(shape: Sequence[int], seed: int) -> torch.Tensor:
    at = torch.arange(math.prod(shape))
    return torch.sin((at * at * 7 + at * 3 + seed * 101).float() * 0.37).reshape(shape)


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Through the singular values, and so without the iteration's own products."""
    u, values, vt = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (u * values @ vt).float()


def train(nesterov: bool, rescale: bool) -> list[float]:
    weights = {name: wave(shape, seed).requires_grad_() for seed, (name, shape) in enumerate(SHAPES.items())}
    groups = [{"params": [weights["bias"]]}, {"params": [weights["table"]], "weight_decay": 0.5}]
    adamw = torch.optim.AdamW(groups, LR, eps=1e-3, weight_decay=0.1)
    velocities = {"filter": 0, "tall": 0}
    for step in range(4):
        loss = sum((weight - wave(weight.shape, 10 + step)).square().mean() for weight in weights.values())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        adamw.step()
        for name in velocities:
            weight, gradient = weights[name].data, weights[name].grad
            velocities[name] = 0.9 * velocities[name] + gradient
            direction = gradient + 0.9 * velocities[name] if nesterov else velocities[name]
            weight, direction = (x.T if name == "tall" else x.flatten(1) for x in (weight, direction))
            outputs, inputs = weight.shape
            if rescale:
                weight *= outputs**0.5 / weight.norm()
            weight *= 1 - 2 * LR * 0.2
            weight -= 2 * LR * max(1, outputs / inputs) ** 0.5 * orthogonalised(direction)
        for weight in weights.values():
            weight.grad = None
    return [round(value, 6) for weight in weights.values() for value in weight.flatten().tolist()]


results = [train(nesterov=True, rescale=False), train(nesterov=False, rescale=True)]
Path(__file__).with_name("weights.json").write_text(json.dumps(results) + "\n")
