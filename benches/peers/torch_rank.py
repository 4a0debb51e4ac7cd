"""One rank of PyTorch's side. It answers the requests of src/request.rs, one JSON line each."""

import contextlib
import functools
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_chats
import torch_layers
import torch_llama
import torch_models
import torch_ordinary
import torch_recipe
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.nn.parallel import DistributedDataParallel

Work = Callable[[], object]


@functools.cache
def all_reduce(size: int, device: torch.device) -> Work:
    buffer = torch.zeros(size // 4, device=device)
    return lambda: dist.all_reduce(buffer)


def compressing(model: nn.Module) -> nn.Module:
    # The hook can hang on Gloo with several buckets. It starts after the two steps of warm-up.
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=1000)
    state = power_sgd.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    parallel.register_comm_hook(state, power_sgd.powerSGD_hook)
    return parallel


@functools.cache
def step(name: str | int, batch: int, trainer: str, device: torch.device) -> Work:
    """`name` is a model's, or a Llama's number of tokens."""
    if isinstance(name, int):
        plain, loss = torch_llama.build(name, batch, device)
    else:
        build = torch_ordinary.build if name in torch_ordinary.MODELS else torch_models.build
        plain, loss = build(
            name, batch, device, trainer in ("channels_last", "compiled") or trainer.endswith("bf16")
        )
    model: nn.Module = plain
    if trainer == "power_sgd":
        model = compressing(plain)
    elif trainer != "plain":
        model = DistributedDataParallel(plain, gradient_as_bucket_view=True, broadcast_buffers=False)
    if trainer.startswith("compiled"):
        model.compile()
    elif trainer == "replayed_bf16":
        model.compile(mode="reduce-overhead")
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)

    def run() -> None:
        local = isinstance(model, DistributedDataParallel) and trainer == "no_sync"
        with DistributedDataParallel.no_sync(model) if local else contextlib.nullcontext():  # type: ignore[arg-type]
            with torch.autocast(device.type, torch.bfloat16, enabled=trainer.endswith("bf16")):
                value = loss(model)
            torch.autograd.backward(value)
        optimizer.step()
        optimizer.zero_grad()

    # The first steps tune kernels, rebuild the buckets and capture graphs.
    for _ in range(5 if trainer == "replayed_bf16" else 2):
        run()
    return run


@functools.cache
def sharded_step(context: int, batch: int, device: torch.device) -> Work:
    model = torch_llama.sharded(context, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    tokens = torch.randint(torch_llama.VOCABULARY, (batch, context), device=device)

    def run() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        run()
    return run


def seconds_each(work: Work, count: int, device: torch.device) -> float:
    def finish() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    if count > 1:
        work()
    finish()
    dist.barrier()
    start = finish()
    for _ in range(count):
        work()
    return (finish() - start) / count


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def growth(name: str, batch: int, device: torch.device) -> float:
    # A first step imports hundreds of modules, which are no part of its memory.
    tiny = DistributedDataParallel(nn.Linear(1, 1))
    tiny(torch.ones(1)).backward()
    torch.optim.SGD(tiny.parameters(), 1e-4, momentum=0.9, fused=True).step()
    idle = peak_bytes()
    step(name, batch, "channels_last", device)()
    return peak_bytes() - idle


def answer(request: dict[str, Any], device: torch.device) -> float:
    if request["task"] == "growth":
        return growth(request["model"], request["batch"], device)
    if request["task"] == "layer":
        work = torch_layers.one_pass(request["layer"], request["channels_last"])
        return seconds_each(work, torch_layers.PASSES, device)
    if request["task"] == "recipe":
        work = torch_recipe.step(request["batch"], request["in_bf16"], request["trains_whitening"], device)
        return seconds_each(work, 20 if device.type == "cuda" else 1, device)
    if request["task"] == "all_reduce":
        work = all_reduce(request["bytes"], device)
    elif request["model"] == "chats":
        work = torch_chats.step(request["batch"], device)
    elif request["trainer"] == "sharded":
        work = sharded_step(request["model"]["llama"], request["batch"], device)
    else:
        model = request["model"]
        work = step(
            model if isinstance(model, str) else model["llama"], request["batch"], request["trainer"], device
        )
    return seconds_each(work, request["count"], device)


def main() -> None:
    device, rank = torch.device(sys.argv[1]), int(os.environ["RANK"])
    if device.type == "cuda":
        if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
            # NCCL lets ranks share a GPU only if they seem to be on different machines.
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for line in sys.stdin:
        print("answer", answer(json.loads(line), device), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
