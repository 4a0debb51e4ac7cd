"""Holds the tokens of chats to `transformers`, under TRL's copies of real templates: templates.py PROGRAM

Each answer must follow exactly the tokens that the model would be given for it, and end in a token at which
the published model stops.
"""

import copy
import importlib.util
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import jinja2
import tokenizers
import transformers

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
FAMILIES = re.compile(r"(deepseek_r1_distill|llama3|mistral|qwen2|qwen3|smollm2)(?!.*_vl)")
MARKERS = re.compile(r"<\|\w+\|>|<｜[^｜]+｜>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
# Mistral 7B v0.3 writes the system prompt only into the last question, and only while no answer follows.
MOVING_SYSTEM = (
    "{{ bos_token }}{% for message in messages %}{% if message.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ message.content }}[/INST]{% elif message.tool_calls %}[TOOL_CALLS] "
    "{{ message.tool_calls | map(attribute='function') | list | tojson }}{{ eos_token }}"
    "{% elif message.role == 'assistant' %} {{ message.content | trim }}{{ eos_token }}"
    "{% elif message.role == 'tool' %}[TOOL_RESULTS] {{ message.content }}[/TOOL_RESULTS]"
    "{% endif %}{% endfor %}"
)


def chat(*turns, system=None, **others):
    messages = [
        {"role": ["user", "assistant"][at % 2], "content": ""}
        | (turn if isinstance(turn, dict) else {"content": turn})
        for at, turn in enumerate(turns)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages, **others}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": "Is it < 0 °C?", "parameters": parameters},
    }


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"id": "abcdefghi", "type": "function", "function": function}]}


def result(text):
    return {"role": "tool", "content": text, "tool_call_id": "abcdefghi"}


TOOLS = [
    tool("weather", town={"type": "string"}, step={"type": "number"}),
    tool("clock", zone={"type": "integer"}),
]
WEATHER = call("weather", town="Köln", step=1e-5)
# Each chat has a first question of its own, by which its tokens are found.
CHATS = [
    chat("Q0 Capital of France?", "Paris"),
    chat("Q1 Paris", "Paris", " Größe? 🦀\n", '\nIt is <b>"big"</b>. ', system="Be brief."),
    chat("Q2 Count.", "1", "Go on.", "2", "And?", "3"),
    chat(
        "Q3 Sum?",
        {"content": "four", "reasoning_content": "Add them."},
        "Twice?",
        {"content": "eight", "reasoning_content": "Double it."},
    ),
    chat(
        "Q4 Sum?", "<think>\nAdd them.\n</think>\n\nfour", "Twice?", "<think>\nDouble it.\n</think>\n\neight"
    ),
    chat("Q5 Cold?", WEATHER, result("-3"), "Yes", tools=TOOLS),
    chat(
        "Q6 Cold?",
        WEATHER,
        result("-3"),
        "Yes",
        "Time?",
        call("clock", zone=2),
        result("noon"),
        "Noon",
        tools=TOOLS,
        system="Be brief.",
    ),
    chat(
        "Q7 Cold?",
        WEATHER,
        result("-3"),
        "Yes",
        "Sure?",
        "Quite",
        tools=TOOLS,
        chat_template_kwargs={"enable_thinking": False},
    ),
]


def make_model(folder, template, is_base):
    """A base model's end token is not the one that ends a turn, unless its template leaves that open."""
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = bytes_(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    special = ["<s>", "</s>", *sorted(set(MARKERS.findall(template)))]
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=bytes_.alphabet(), show_progress=False
    )
    # Some of these merges span the start of an answer.
    own.train_from_iterator(["user assistant: Paris is the answer\n\n"], trainer)
    own.add_tokens(["<think>", "</think>"])
    endings = [token for token in ["<|im_end|>", "<|eot_id|>", "<｜end▁of▁sentence｜>"] if token in special]  # noqa: RUF001
    ending = "</s>" if is_base or not endings else endings[0]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, bos_token="<s>", eos_token=ending, chat_template=template
    )
    shutil.copytree("weights", folder)
    tokenizer.save_pretrained(folder)
    config = json.loads(Path(folder, "config.json").read_text()) | {"eos_token_id": tokenizer.eos_token_id}
    Path(folder, "config.json").write_text(json.dumps(config))
    return tokenizer


def for_template(name, template, record):
    """Thoughts go where the template looks for them. DeepSeek's takes a call only as chat APIs send it."""
    record = copy.deepcopy(record)
    for message in record["messages"]:
        inline = re.fullmatch("<think>\n(.*)\n</think>\n\n(.*)", message["content"])
        if inline and "reasoning_content" in template and "</think>" in template:
            message["reasoning_content"], message["content"] = inline.groups()
        if "reasoning_content" in message:
            message["reasoning"] = message["thinking"] = message["reasoning_content"]
        if name.startswith("deepseek") and "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            message["content"] = None
    return record


def turns(tokenizer, record):
    """Each answer, with its prompt and the chat up to its end. `None` if the template refuses the chat."""
    messages = record["messages"]
    settings = {"tools": record.get("tools"), "tokenize": False, **record.get("chat_template_kwargs", {})}
    # `transformers` removes a content that is null, which DeepSeek's templates look for.
    template = tokenizer.chat_template.replace("message['content'] is none", "not message['content']")
    settings["chat_template"] = template.replace("message['content'] is not none", "message['content']")
    try:
        return [
            (
                message,
                tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **settings),
                tokenizer.apply_chat_template(messages[: at + 1], **settings),
            )
            for at, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
    except jinja2.TemplateError as error:
        print(f"  {messages[0]['content'][:20]!r} is refused: {error}")
        return None


def finetune(model, file):
    """The labelled sequences, the published model's stop tokens, and what the run said."""
    out = Path(f"{file}-{model}")
    flags = f"--model {model} --text one.txt --validation {file} --max-steps 0 --context 4000 --batch-size 1"
    ended = subprocess.run(
        [sys.argv[1], "--out", out, *flags.split()], capture_output=True, text=True, check=False
    )
    assert ended.returncode == 0, (model, file, ended.stderr)
    read = lambda name: json.loads((out / name).read_text())  # noqa: E731
    stops = read(
        "model/generation_config.json"
        if (out / "model/generation_config.json").exists()
        else "model/config.json"
    )["eos_token_id"]
    sequences = sorted(zip(read("held-out.json"), read("held-out-labels.json"), strict=True))
    return sequences, stops if isinstance(stops, list) else [stops], ended.stdout


def answers_in(tokenizer, sequences):
    """Each trained run of tokens, by the text of its prompt."""
    found = {}
    for tokens, labels in sequences:
        for start in range(1, len(tokens)):
            if labels[start] >= 0 > labels[start - 1]:
                end = next((at for at in range(start, len(tokens)) if labels[at] < 0), len(tokens))
                found[tokenizer.decode(tokens[:start])] = (tokens[:start], tokens[start:end])
    return found


def check(template, tokenizer, expected, outcome):
    sequences, stops, said = outcome
    found = answers_in(tokenizer, sequences)
    for record in expected:
        for message, prompt, whole in record:
            name = message.get("tool_calls", [{}])[0].get("function", {}).get("name")
            if name and name not in whole[whole.rfind("?") :]:
                assert prompt not in found and "drops calls of tools" in said, said
                continue
            assert prompt in found, (prompt, list(found))
            before, answer = found.pop(prompt)
            assert before == tokenizer.encode(prompt, add_special_tokens=False), prompt
            text = tokenizer.decode(answer)
            assert answer[-1] in stops and not set(answer[:-1]) & set(stops), (text, stops)
            thought = re.search("Add them.|Double it.", str(message))
            if thought and prompt.rstrip().endswith("</think>"):
                assert re.match("four|eight", text) and "drops thoughts" in said, (text, said)
            elif thought and "</think>" in template:
                assert re.search(f"<think>\n{thought[0]}\n</think>\\s*(four|eight)", prompt[-20:] + text), (
                    prompt,
                    text,
                )
            elif whole.startswith(prompt):
                # DeepSeek's template forgets to end a turn that is one call.
                right = whole[len(prompt) :]
                assert right.startswith(text) or right + tokenizer.decode(answer[-1]) == text, (right, text)
                assert not thought or thought[0] in text or "drops thoughts" in said, said
            else:
                ending = whole.rstrip().removesuffix(tokenizer.decode(answer[-1]))
                words = text.removeprefix("\n</think>\n\n").removesuffix(tokenizer.decode(answer[-1]))
                assert ending.endswith(words) and (name or message["content"].strip()) in words, (whole, text)
    assert not found, found


def sweep(name, template):
    models = {
        f"{name}-{kind}": make_model(f"{name}-{kind}", template, kind == "base")
        for kind in ["base", "instruct"]
    }
    for model, tokenizer in models.items():
        expected = [(record, turns(tokenizer, for_template(name, template, record))) for record in CHATS]
        records = [record for record, own in expected if own]
        Path(f"{model}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        # The first row names the columns.
        rows = [{"tools": None, "chat_template_kwargs": None} | record for record in records]
        datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(f"{model}.parquet")
        with ThreadPoolExecutor() as pool:
            lines, table = pool.map(finetune, [model] * 2, [f"{model}.jsonl", f"{model}.parquet"])
        assert table[0] == lines[0], f"{model}: Parquet gives other tokens"
        try:
            check(template, tokenizer, [own for _, own in expected if own], lines)
        except AssertionError as error:
            error.add_note(model)
            raise
    print(f"{name}: {len(records)} chats agree", flush=True)


datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()
sizes = {"hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
config = transformers.LlamaConfig(vocab_size=352, max_position_embeddings=4000, **sizes)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained("weights")
Path("weights/generation_config.json").unlink()
Path("one.txt").write_text("Paris is the answer")
templates = {
    file.stem: file.read_text() for file in sorted(FOLDER.glob("*.jinja")) if FAMILIES.match(file.stem)
}
for name, template in (templates | {"moving_system": MOVING_SYSTEM}).items():
    if name in sys.argv[2:] or not sys.argv[2:]:
        sweep(name, template)
