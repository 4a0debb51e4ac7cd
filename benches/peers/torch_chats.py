"""A LoRA step of SmolLM2-135M's architecture on packed chats, in `transformers` and PEFT under DDP."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch_llama import HEAD, INNER, KEY_WIDTH, LAYERS, VOCABULARY, WIDTH

# The tokens of each prompt and answer in a pack, as in src/worker/models.rs.
CHATS = [(70, 40), (56, 30), (42, 18)]


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        transformers = importlib.import_module("transformers")
        peft = importlib.import_module("peft")
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=INNER,
            num_hidden_layers=LAYERS,
            num_attention_heads=WIDTH // HEAD,
            num_key_value_heads=KEY_WIDTH // HEAD,
            tie_word_embeddings=True,
            use_cache=False,
        )
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        self.llama = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).get_base_model()

    def forward(self, tokens: Tensor, positions: Tensor, places: Tensor) -> Tensor:
        """The loss. Positions keep the chats apart. Only the answers get logits, as on our side."""
        features = self.llama.model(tokens, position_ids=positions).last_hidden_state
        logits = self.llama.lm_head(features.flatten(0, 1)[places - 1])
        return functional.cross_entropy(logits, tokens.flatten()[places])


@functools.cache
def step(batch: int, device: torch.device) -> Callable[[], object]:
    model = DistributedDataParallel(
        Adapted().to(device), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], 1e-4, fused=True
    )
    positions = (
        torch.cat([torch.arange(prompt + answer) for prompt, answer in CHATS]).repeat(batch, 1).to(device)
    )
    is_answer = torch.cat([torch.arange(prompt + answer) >= prompt for prompt, answer in CHATS])
    places = is_answer.repeat(batch).nonzero().flatten().to(device)
    tokens = torch.randint(VOCABULARY, positions.shape, device=device)

    def run() -> None:
        model(tokens, positions, places).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        run()
    return run
