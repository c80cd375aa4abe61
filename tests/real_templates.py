"""TRL's copies of real chat templates, each on a tokenizer of bytes, beside TRL's loss masks."""

# ruff: noqa: RUF001

import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from isotrain.data import load_tokenizer
from isotrain.data.templates import Conversation
from isotrain.errors import UserError

tokenizers, transformers, trl = map(pytest.importorskip, ["tokenizers", "transformers", "trl"])

FOLDER = Path(trl.__file__).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
SPECIAL = re.compile(
    r"<[|｜][\w▁|]+[|｜]?>|<\w+\|>|</?think>|</?tool_call>|</?assistant>|<\w+_of_\w+>|\[/?[A-Z_]+\]"
)
ENDS = {"cohere": "<|END_OF_TURN_TOKEN|>", "deepseek": "<｜end▁of▁sentence｜>"}

TOOL = {
    "name": "add",
    "description": "Adds two numbers.",
    "parameters": {
        "type": "object",
        "properties": {name: {"type": "integer", "description": "A term."} for name in "ab"},
        "required": ["a", "b"],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 17, "b": 25}}}


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


ASKED, ANSWER = turns("What is 17 + 25?", "It is 42.")
CALLER = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "add", "content": "forty-two"}
THOUGHT = {"reasoning_content": "Carry the one."}
RECORDS = {
    "one turn": {"messages": [ASKED, ANSWER]},
    "two turns": {"messages": [*turns("Say é.", "Voilà: é"), ASKED, ANSWER]},
    "system": {"messages": [{"role": "system", "content": "Be brief."}, ASKED, ANSWER]},
    "reasoning": {"messages": [ASKED, ANSWER | THOUGHT]},
    "think block": {
        "messages": turns("17 + 25?", "<think>\nCarry the one.\n</think>\n\nIt is 42.")
    },
    "tools": {"messages": [ASKED, CALLER, RESULT, ANSWER], "tools": TOOLS},
    "reasoned tools": {
        "messages": [ASKED, CALLER | {"reasoning_content": "Use add."}, RESULT, ANSWER | THOUGHT],
        "tools": TOOLS,
    },
}

# Where the rule departs from TRL's mask on purpose: the templates, and the kinds of record.
DEPARTURES = {
    "TRL trains a part of the generation prompt": ("nemotron|lfm2_2_5_v3", ""),
    "TRL trains a token after the one that stops": ("phi3|phi4_mini", ""),
    "TRL omits a header that the prompt lacks": ("diffusion_gemma", "tools"),
    "TRL leaves thinking off": ("gemma4_v10|qwen3_5_nothink|laguna(_v2)?$", "reason|think"),
    "TRL trains an earlier answer after another prompt than its own": (
        "glm5_1|gemma4_v(7|8|9|10)|deepseekv4",
        "two turns",
    ),
    "TRL trains a <think> block beside the template's place for reasoning": (
        "muse|laguna|deepseekv(4|3_v[56])|qwen3_8|mistral_[lm]|gemma4_v5|diffusion|gptoss|inkling",
        "think block",
    ),
}


def byte_tokenizer(template, specials=(), end="</s>", adds_bos=False):
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    if adds_bos:
        processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        core.post_processor = processor
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=end, chat_template=template
    )
    made.add_tokens(list(specials), special_tokens=True)
    return made


def real_tokenizer(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    end = next((end for family, end in ENDS.items() if name.startswith(family)), "</s>")
    return byte_tokenizer(template, sorted(set(SPECIAL.findall(template))), end)


def learnt_by_trl(tokenizer, record, as_parts=False):
    """The text and each stretch that TRL trains, or None if its text lacks some of the record."""
    from trl.chat_template_utils import get_training_chat_template

    messages = record["messages"]
    needed = [m.get(key) for m in messages for key in ("content", "reasoning_content")]
    needed = [part for text in needed if text for part in re.split(r"\s*</?think>\s*", text)]
    needed += ["Adds two numbers."] if "tools" in record else []
    if as_parts:
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    try:
        template = get_training_chat_template(tokenizer, require_prefix_preservation=False)
        template = undated(template or tokenizer.chat_template)
        found = tokenizer.apply_chat_template(
            messages, record.get("tools"), chat_template=template, return_assistant_tokens_mask=True
        )
        text = tokenizer.decode(found["input_ids"])
    except Exception:
        text = ""
    called = "tools" not in record or text.count("25") > 1
    if called and all(part in text for part in needed):
        return text, stretches(tokenizer, found["input_ids"], found["assistant_masks"])
    return None if as_parts else learnt_by_trl(tokenizer, record, as_parts=True)


def compare(name, folder):
    """A verdict for each of RECORDS on this template."""
    reference = real_tokenizer(name)
    reference.save_pretrained(folder / name)
    tokenizer, verdicts = load_tokenizer(folder / name), {}
    stops = tokenizer.stop_ids
    for kind, record in RECORDS.items():
        theirs, messages = learnt_by_trl(reference, record), record["messages"]
        answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        options = {"tools": TOOLS} if "tools" in record else {}
        try:
            texts = tokenizer.chat.mark(Conversation(messages, answers, options))
        except UserError as error:
            verdicts[kind] = f"wrong: {error}" if theirs else "refused"
            continue
        ours = [s for text in texts for s in _parts(tokenizer, tokenizer.encode_marked(*text))[1]]
        verdicts[kind] = _verdict(name, kind, [text for text, _ in texts], ours, theirs)
        if not ours[-1].endswith(tuple(reference.convert_ids_to_tokens(stops))):
            verdicts[kind] = f"wrong: {ours} does not stop"
        elif verdicts[kind] in DEPARTURES:
            text, spans = texts[0]
            if not _is_prompt(reference, messages[: answers[0]], options, text[: spans[0][0]]):
                verdicts[kind] = f"wrong: {ours} does not follow the generation prompt"
    return verdicts


def _is_prompt(reference, messages, options, text):
    """By the model's own template, with thinking as it is or switched on."""
    options = options | {"add_generation_prompt": True, "tokenize": False}
    options["chat_template"] = undated(reference.chat_template)
    switches = ({}, {"enable_thinking": True, "thinking": True})
    prompts = (reference.apply_chat_template(messages, **options, **more) for more in switches)
    return text.rstrip() in map(str.rstrip, prompts)


def undated(template):
    return re.sub(r"strftime_now\([^)]*\)", "'26 Jul 2024'", template)


def _verdict(name, kind, texts, ours, theirs):
    thinks = kind in ("reasoning", "think block", "reasoned tools")
    if "It is 42." not in ours[-1] or thinks != ("Carry the one." in ours[-1]):
        return f"wrong: {ours}"
    if theirs is None:
        return "beyond TRL"
    if (texts, [s.strip() for s in ours]) == ([theirs[0]], [s.strip() for s in theirs[1]]):
        return "same"
    for reason, (families, kinds) in DEPARTURES.items():
        if re.match(families, name) and re.search(kinds, kind):
            return reason
    return f"wrong: {ours} in {texts}, beside {theirs}"


def stretches(tokenizer, ids, counts):
    runs = [[]]
    for token, count in zip(ids, counts, strict=True):
        if count:
            runs[-1].append(token)
        elif runs[-1]:
            runs.append([])
    return [tokenizer.decode(run) for run in runs if run]


def learnt(data, index=0):
    """A sample's text, and each stretch of it that counts."""
    return _parts(data.tokenizer, data.train[index][0].tolist())


def _parts(tokenizer, signed):
    ids = [max(token, ~token) for token in signed]
    return tokenizer.decode(ids), stretches(tokenizer, ids, [token >= 0 for token in signed])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        counts = Counter(v for name in NAMES for v in compare(name, Path(scratch)).values())
    print(*(f"{count:4} {verdict}" for verdict, count in counts.most_common()), sep="\n")
