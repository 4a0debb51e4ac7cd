"""Checks that `transformers` and PEFT get a run's held-out loss from its outputs: check.py OUT..."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# By the type that a run computed in, or that its export has.
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}
IGNORED = -100


def read(file: Path) -> Any:  # noqa: ANN401
    return json.loads(file.read_text(encoding="utf-8"))


@torch.no_grad()
def mean_loss(model: Any, records: list[tuple[list[int], list[int]]]) -> float:  # noqa: ANN401
    """Each record goes through the model alone, with its labels."""
    counts = [sum(label != IGNORED for label in labels[1:]) for _, labels in records]
    losses = [
        model(torch.tensor([tokens]), labels=torch.tensor([labels])).loss.item() for tokens, labels in records
    ]
    total: float = sum(loss * count for loss, count in zip(losses, counts, strict=True))
    return total / sum(counts)


def agrees(out: Path) -> bool:
    tokens = read(out / "held-out.json")
    labels = read(out / "held-out-labels.json") if (out / "held-out-labels.json").exists() else tokens
    records = list(zip(tokens, labels, strict=True))
    summary = read(out / "summary.json")
    model, loading = AutoModelForCausalLM.from_pretrained(
        out / "model", dtype=torch.float32, output_loading_info=True
    )
    prompt = next((at for at, label in enumerate(labels[0]) if at > 1 and label != IGNORED), 1)
    text = AutoTokenizer.from_pretrained(out / "model").decode(tokens[0][:prompt])
    problems = {kind: names for kind, names in loading.items() if names}
    print(f"{out}: the first record starts {text!r}", problems or "")
    is_right = summary.get("sample prompt", text).startswith(text.rstrip("\ufffd")) and not problems

    computed = TOLERANCES["bfloat16" if summary.get("computed in") == "bf16" else "float32"]
    exported = max(computed, TOLERANCES[read(out / "model/config.json")["dtype"]])
    losses = [("transformers", mean_loss(model, records), summary["held-out loss"], exported)]
    if (out / "adapter").exists():
        from peft import PeftConfig, PeftModel

        name = PeftConfig.from_pretrained(str(out / "adapter")).base_model_name_or_path
        base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if "started from" not in summary:
            losses.append(("the base", mean_loss(base, records), summary["held-out loss before"], computed))
        adapted = PeftModel.from_pretrained(base, out / "adapter")
        losses.append(("PEFT", mean_loss(adapted, records), summary["held-out loss"], computed))
    for name, theirs, ours, _ in losses:
        print(f"{name}: {theirs:.6f}, and the run had {ours:.6f}")
    return is_right and all(math.isclose(theirs, ours, rel_tol=most) for _, theirs, ours, most in losses)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(0 if all([agrees(Path(out)) for out in sys.argv[1:]]) else "they differ")
