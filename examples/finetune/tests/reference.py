"""Holds the example to `transformers`, in the current folder: reference.py families|dpo PROGRAM"""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import transformers

STEPS = 4
RATE = 0.01
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:\n{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}</s>{% endgeneration %}"
    "{% else %}{{ message.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
FAMILIES = {
    "llama-yarn": ("llama", {"rope_parameters": YARN, "max_position_embeddings": 128}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
}


def chat(*turns, system=None):
    messages = [{"role": ["user", "assistant"][at % 2], "content": turn} for at, turn in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def make_tokenizer(opening, ending, template):
    """Bytes, and a few merges."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = bytes_(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    special = [opening, ending]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=bytes_.alphabet(), show_progress=False
    )
    own.train_from_iterator(["user assistant: Paris is the answer\n\n"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, bos_token=opening, eos_token=ending, chat_template=template
    )


def make_model(folder, kind, tokenizer, settings):
    """Its weights are exact in bf16, and large enough for positions to matter."""
    settings = {
        "num_key_value_heads": 2,
        "vocab_size": len(tokenizer),
        "eos_token_id": 1,
        **SIZES,
        **settings,
    }
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.2)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return load(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def write(file, records):
    Path(file).write_text("".join(json.dumps(record) + "\n" for record in records))


def finetune(out, flags):
    subprocess.run([sys.argv[2], "--out", out, *flags.split()], check=True, stdout=subprocess.DEVNULL)
    return lambda name: json.loads(Path(out, name).read_text())


def mean_loss(model, tokenizer, chats):
    """Each chat goes through the model alone."""
    total, count = 0.0, 0
    for record in chats:
        own = tokenizer.apply_chat_template(
            record["messages"], return_assistant_tokens_mask=True, return_tensors="pt"
        )
        labels = own["input_ids"].masked_fill(own["assistant_masks"] == 0, -100)
        total = total + model(own["input_ids"], labels=labels).loss * own["assistant_masks"].sum()
        count += own["assistant_masks"].sum()
    return total / count


def train(model, tokenizer, chats, validation):
    """The validation loss before and after, under the example's recipe with each step on all chats."""
    before = mean_loss(model, tokenizer, validation).item()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [own for own in weights if own.dim() == dim], "weight_decay": dim - 1.0} for dim in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups, RATE)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, STEPS)
    for _ in range(STEPS):
        mean_loss(model, tokenizer, chats).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return before, mean_loss(model, tokenizer, validation).item()


def families():
    torch.manual_seed(0)
    tokenizer = make_tokenizer("<s>", "</s>", TEMPLATE)
    # Two fit in a pack, and the six packs divide evenly among the ranks.
    chats = [chat(f"{at}+{at}?", f"{2 * at}", "So?", "Paris" + "!" * (at % 3)) for at in range(10, 22)]
    validation = [
        chat("1+1?", "2"),
        chat("7+7?", "14", "So?", "Paris!"),
        chat("Say", "Paris", system="Be"),
    ] * 2
    write("chats.jsonl", chats)
    write("valid.jsonl", validation)
    flags = "--text chats.jsonl --validation valid.jsonl --context 90 --batch-size 6"
    flags += f" --epochs {STEPS} --lr {RATE} --warmup 1 --weight-decay 1"

    def compare(name, more, expected):
        for ranks in (1, 3):
            summary = finetune(f"{name}-{ranks}", f"{flags} {more} --ranks {ranks}")("summary.json")
            ours = summary["held-out loss before"], summary["held-out loss"]
            exported = mean_loss(load(f"{name}-{ranks}/model"), tokenizer, validation).item()
            error = max(
                abs(own - right)
                for own, right in zip([*ours, exported], [*expected, expected[1]], strict=True)
            )
            print(f"{name} on {ranks}: {ours} and {expected} differ by {error:.1e}")
            assert error < 1e-3 and expected[1] < expected[0] - 0.05

    for name, (kind, settings) in FAMILIES.items():
        model = make_model(name, kind, tokenizer, settings)
        compare(name, f"--model {name} --export-file-size 5e-5", train(model, tokenizer, chats, validation))
    lora = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], use_rslora=True, init_lora_weights=False
    )
    model = peft.get_peft_model(load("qwen3"), lora)
    model.save_pretrained("adapter")
    expected = train(model, tokenizer, chats, validation)
    compare("adapter", "--model qwen3 --adapter adapter", expected)
    again = peft.PeftModel.from_pretrained(load("qwen3"), "adapter-3/adapter")
    assert abs(mean_loss(again, tokenizer, validation).item() - expected[1]) < 1e-3

    lora = peft.LoraConfig(
        r=4, target_modules=r".*\.(v|up)_proj", exclude_modules=["0.mlp.up_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(load("qwen3"), lora)
    model.save_pretrained("some-blocks")
    compare("some-blocks", "--model qwen3 --adapter some-blocks", train(model, tokenizer, chats, validation))
    peft.PeftModel.from_pretrained(load("qwen3"), "some-blocks-3/adapter")


def dpo():
    """All pairs are alike, so the order of the data does not matter."""
    import trl

    torch.manual_seed(0)
    tokenizer = make_tokenizer("<s>", "</s>", TEMPLATE)
    tokenizer.pad_token = "<s>"
    model = make_model("base", "llama", tokenizer, {})
    say = lambda role, content: [{"role": role, "content": content}]  # noqa: E731
    pair = {
        "prompt": say("user", "Capital of France?"),
        "chosen": say("assistant", "Paris is the answer"),
        "rejected": say("assistant", "Lyon, or Nice"),
    }
    pairs = [pair] * 4 * 12
    write("pairs.jsonl", pairs)
    output = subprocess.run(
        [sys.argv[2], "base", "pairs.jsonl", "out", "2"], check=True, stdout=subprocess.PIPE, text=True
    )
    ours = [float(line.split()[-1]) for line in output.stdout.splitlines()]

    settings = {
        "learning_rate": 5e-6,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
    }
    config = trl.DPOConfig(
        "trl", logging_steps=1, bf16=False, use_cpu=True, report_to=[], save_strategy="no", **settings
    )
    trainer = trl.DPOTrainer(
        model,
        load("base"),
        config,
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer,
    )
    trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    error = max(abs(own - right) for own, right in zip(ours, theirs, strict=True))
    print(f"{ours} and {theirs} differ by {error:.1e}")
    assert error < 1e-3 and theirs[-1] < theirs[0] - 0.02


transformers.logging.disable_progress_bar()
{"families": families, "dpo": dpo}[sys.argv[1]]()
