"""Holds the example to `transformers`, in the current folder: reference.py families|templates PROGRAM"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

STEPS = 4
RATE = 0.01
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {% if message.role == 'assistant' %}{% generation %}"
    "{{ message.content }}</s>{% endgeneration %}{% else %}{{ message.content }}</s>{% endif %}{% endfor %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
FAMILIES = {
    "llama-yarn": ("llama", {"rope_parameters": YARN, "max_position_embeddings": 128}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
}
# Each template, with the tokens that open a chat and end a turn.
CHATML = ("<|im_start|>", "<|im_end|>")
LLAMA3 = ("<|begin_of_text|>", "<|eot_id|>")
TEMPLATES = dict.fromkeys(["smollm2", "qwen2", "qwen2_5", "qwen3", "qwen3_training"], CHATML)
TEMPLATES |= dict.fromkeys(["llama3", "llama3_1", "llama3_2"], LLAMA3)
TEMPLATES |= dict.fromkeys(["mistral", "mistral_v2"], ("<s>", "</s>"))
WITH_TOOLS = ["qwen2_5", "qwen3", "llama3_1", "llama3_2"]


def chat(*turns, system=None):
    messages = [{"role": ["user", "assistant"][at % 2], "content": turn} for at, turn in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def make_tokenizer(opening, ending, template):
    """Bytes, and a few merges, some of which span the start of an answer."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = bytes_(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    special = [opening, ending, "<|start_header_id|>", "<|end_header_id|>"]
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


def templates():
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    plain = [
        chat("Capital of France?", "Paris"),
        chat("Paris", "Paris", " Größe? 🦀\n", '\nIt is <b>"big"</b>. ', system="Be brief."),
        chat("Count.", "1", "Go on.", "2", "And?", "3"),
    ]
    tool = {
        "name": "weather",
        "description": "Is it < 0 °C?",
        "parameters": {"type": "object", "required": []},
    }
    call = {"type": "function", "function": {"name": "weather", "arguments": {"town": "Köln", "days": 2}}}
    calling = chat("Cold?", "", "-3", "Yes") | {"tools": [{"type": "function", "function": tool}]}
    calling["messages"][1]["tool_calls"] = [call]
    calling["messages"][2]["role"] = "tool"
    for name, (opening, ending) in TEMPLATES.items():
        tokenizer = make_tokenizer(opening, ending, (folder / f"{name}.jinja").read_text())
        make_model(name, "llama", tokenizer, {})
        chats = plain + [calling] * (name in WITH_TOOLS)
        write("chats.jsonl", plain)
        write("valid.jsonl", chats)
        read = finetune(
            f"{name}-out",
            f"--model {name} --text chats.jsonl --validation valid.jsonl --max-steps 0 --context 2000",
        )
        labels = dict(zip(map(tuple, read("held-out.json")), read("held-out-labels.json"), strict=True))
        for record in chats:
            tokens = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"))["input_ids"]
            assert tuple(tokens) in labels, (
                name,
                tokenizer.decode(tokens),
                [tokenizer.decode(own) for own in labels],
            )
            trained = tokenizer.decode([label for label in labels[tuple(tokens)] if label >= 0])
            *turns, rest = trained.replace("<think>\n\n</think>", "").split(ending)
            answers = [message for message in record["messages"] if message["role"] == "assistant"]
            for turn, answer in zip(turns, answers, strict=True):
                is_right = (
                    '"town": "Köln"' in turn
                    if "tool_calls" in answer
                    else turn.strip() == answer["content"].strip()
                )
                assert is_right and not rest and "assistant" not in turn, (name, trained)
        print(f"{name}: {len(chats)} chats agree")


transformers.logging.disable_progress_bar()
{"families": families, "templates": templates}[sys.argv[1]]()
