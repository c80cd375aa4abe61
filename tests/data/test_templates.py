"""What is learnt of a conversation, on real templates and on those that TRL does not know."""

import json

import pytest

from isotrain.data import load_tokenizer
from isotrain.data.chat import chat
from isotrain.errors import UserError
from tests import real_templates as real
from tests.real_templates import ANSWER, ASKED, CALLER, RECORDS, RESULT, THOUGHT, turns

QUICK = ["qwen3", "llama3_1", "glm4moe", "cohere2", "gptoss", "gemma4_v5", "inkling", "idefics3"]
QUICK += ["deepseekv3_v5", "phi3", "nemotron_3_nano"]


def read(folder, tokenizer, record):
    """Each sample's text and learnt stretches, and the tokenizer as a run would save it."""
    tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "a.jsonl").write_text(json.dumps(record))
    data = chat(folder / "a.jsonl", tokenizer=str(folder / "tokenizer"), val_fraction=0)
    data.tokenizer.save(folder / "saved")
    samples = [real.learnt(data, index) for index in range(len(data.train))]
    return samples, load_tokenizer(folder / "saved")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in real.NAMES]
)
def test_the_mask_is_trls_and_begins_after_the_generation_prompt(tmp_path, name):
    verdicts = real.compare(name, tmp_path)
    assert verdicts["one turn"] != "refused"
    assert not {kind: verdict for kind, verdict in verdicts.items() if verdict.startswith("wrong")}


EACH = "{% for m in messages %}<|{{ m.role }}|>"
OPENING = "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
SPECIALS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|close|>", "<|call|>"]
TALK = {"messages": [{"role": "system", "content": "Be brief."}, *turns("a?", "A.", "b?", "B.")]}


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("{{ m.content }}", [["A.<|user|>", "B.<|user|>"]]),
        ("{{ m.content }}<|close|></s>", [["A.<|close|></s>", "B.<|close|></s>"]]),
        ("{{ m.content }}<|close|><|call|>\n", [["A.<|close|><|call|>", "B.<|close|><|call|>"]]),
        (
            "{{ m.content }}<|close|>{{ '</s>' if loop.last and not add_generation_prompt }}",
            [["A.<|close|>", "B.<|close|>"]],
        ),
        ("{{ m.content }} [end]</s>", [["A. [end]</s>", "B. [end]</s>"]]),
    ],
    ids=["next role", "two closers", "no end token", "end of the talk", "words"],
)
def test_an_answer_is_learnt_through_the_token_that_stops_it(tmp_path, turn, expected):
    samples, saved = read(tmp_path, real.byte_tokenizer(EACH + turn + OPENING, SPECIALS), TALK)
    assert [stretches for _, stretches in samples] == expected
    assert expected[0][0].endswith(saved.decode(saved.stop_ids[:1]))


def test_a_template_with_no_special_token_gets_the_end_token(tmp_path):
    template = "{% for m in messages %}# {{ m.role }}: {{ m.content }}\n{% endfor %}"
    samples, _ = read(tmp_path, real.byte_tokenizer(template), TALK)
    assert [stretches for _, stretches in samples] == [["A.</s>"], ["B.</s>"]]


def test_a_system_turn_that_only_a_last_question_shows_precedes_every_answer(tmp_path):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "[{{ messages[0].content + ' ' if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    samples, _ = read(tmp_path, real.byte_tokenizer(template), TALK)
    assert samples == [
        ("[Be brief. a?]A.</s>", ["A.</s>"]),
        ("[a?]A.</s>[Be brief. b?]B.</s>", ["B.</s>"]),
    ]


def test_reasoning_that_a_later_turn_hides_is_learnt_in_a_sample_of_its_own(tmp_path):
    messages = [ASKED, ANSWER | THOUGHT, *turns("Sure?", "Yes.")]
    samples, _ = read(tmp_path, real.real_tokenizer("glm4moe"), {"messages": messages})
    assert [stretches for _, stretches in samples] == [
        ["\n<think>Carry the one.</think>\nIt is 42.<|user|>"],
        ["\n<think></think>\nYes.<|user|>"],
    ]
    assert "Carry" not in samples[1][0]


def test_reasoning_that_a_template_would_not_set_apart_becomes_a_block(tmp_path):
    tokenizer = real.byte_tokenizer(EACH + "{{ m.reasoning }}{{ m.content }}</s>" + OPENING)
    samples, _ = read(tmp_path, tokenizer, RECORDS["reasoning"])
    assert samples[0][1] == ["<think>\nCarry the one.\n</think>\n\nIt is 42.</s>"]


def test_a_tool_call_has_its_own_template_and_its_own_stop(tmp_path):
    calls = "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}"
    with_tools = "{{ tools | tojson }}" + EACH + calls + "{{ m.content }}</s>{% endif %}" + OPENING
    named = {"default": EACH + "{{ m.content }}</s>" + OPENING, "tool_use": with_tools}
    samples, saved = read(tmp_path, real.byte_tokenizer(named, SPECIALS), RECORDS["tools"])
    assert samples[0][1] == [json.dumps(real.CALL["function"]) + "<|call|>", "It is 42.</s>"]
    assert saved.decode(saved.stop_ids) == "</s><|call|>"
    assert saved.decode(saved.chat_ids) == "</s><|system|><|user|><|assistant|><|tool|><|call|>"


@pytest.mark.parametrize(
    ("name", "record", "dropped"),
    [
        ("qwen3", {"messages": [{"role": "developer", "content": "a"}, ASKED, ANSWER]}, "turn 1"),
        ("smollm2", {"messages": [ASKED, CALLER, RESULT, ANSWER]}, "a tool call of turn 2"),
        ("smollm2", {"messages": [ASKED, ANSWER], "tools": real.TOOLS}, "the list of tools"),
        ("gemma4", RECORDS["reasoning"], "the reasoning of turn 2"),
    ],
)
def test_what_a_template_drops_is_refused(tmp_path, name, record, dropped):
    with pytest.raises(UserError, match=f"line 1: The chat template drops {dropped}"):
        read(tmp_path, real.real_tokenizer(name), record)


def test_a_record_may_give_the_template_its_options(tmp_path):
    record = RECORDS["one turn"] | {"chat_template_kwargs": {"enable_thinking": False}}
    samples, _ = read(tmp_path, real.real_tokenizer("qwen3"), record)
    assert samples[0][1] == ["It is 42.<|im_end|>"]


@pytest.mark.parametrize("own", [True, False])
def test_plain_transformers_prompts_the_saved_tokenizer_as_training_did(tmp_path, own):
    tokenizer = real.real_tokenizer("qwen3") if own else real.byte_tokenizer(None, adds_bos=True)
    [(text, learnt)], saved = read(tmp_path, tokenizer, TALK)
    plain = real.transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    prompt = plain.apply_chat_template(TALK["messages"][:-1], add_generation_prompt=True)
    assert text.startswith(plain.decode(prompt["input_ids"]) + learnt[-1]) and saved.for_chats
