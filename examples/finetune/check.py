"""Checks that `transformers` and PEFT get a run's held-out loss from its outputs: check.py OUT..."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-4


@torch.no_grad()
def mean_loss(model: Any, passages: list[list[int]]) -> float:  # noqa: ANN401
    batches = [torch.tensor([passage]) for passage in passages]
    total: float = sum(model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1) for tokens in batches)
    return total / sum(len(passage) - 1 for passage in passages)


def agrees(out: Path) -> bool:
    passages = json.loads((out / "held-out.json").read_text(encoding="utf-8"))
    summary = json.loads((out / "summary.json").read_text(encoding="utf-8"))
    model, loading = AutoModelForCausalLM.from_pretrained(out / "model", output_loading_info=True)
    text = AutoTokenizer.from_pretrained(out / "model").decode(passages[0][:8], skip_special_tokens=True)
    problems = {kind: names for kind, names in loading.items() if names}
    print(f"{out}: the first passage starts {text!r}", problems or "")
    is_right = summary["sample"].startswith(text.rstrip("\ufffd")) and not problems

    losses = [("transformers", mean_loss(model, passages), summary["held-out loss"])]
    if (out / "adapter").exists():
        from peft import PeftConfig, PeftModel

        name = PeftConfig.from_pretrained(str(out / "adapter")).base_model_name_or_path
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        losses.append(("the base", mean_loss(base, passages), summary["held-out loss before"]))
        adapted = PeftModel.from_pretrained(base, out / "adapter")
        losses.append(("PEFT", mean_loss(adapted, passages), summary["held-out loss"]))
    for name, theirs, ours in losses:
        print(f"{name}: {theirs:.6f}, and the run had {ours:.6f}")
    return is_right and all(math.isclose(theirs, ours, rel_tol=TOLERANCE) for _, theirs, ours in losses)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(0 if all([agrees(Path(out)) for out in sys.argv[1:]]) else "they differ")
