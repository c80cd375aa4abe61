import json

import pytest

from isotrain.data.chat import chat
from isotrain.data.preferences import preferences
from isotrain.errors import UserError
from tests.data.files import jsonl, write

SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT = [SYSTEM, *({"role": r, "content": c} for r, c in [("user", "Hi"), ("assistant", "Ho")])]
PROMPT += [{"role": "user", "content": "2+2?"}]
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("4", "Five"))


def shared_gpt(turn):
    speaker = {"user": "human", "assistant": "gpt"}.get(turn["role"], "system")
    return {"from": speaker, "value": turn["content"]}


def read(folder, *records, build=preferences, **options):
    return build(write(folder / "data", {"a.jsonl": jsonl(records)}), val_fraction=0, **options)


def sides(data):
    """Of the first record, each side's tokens up to its last target, and its targets."""
    batch = data.collate([data.train[0]])
    return [
        (
            bytes(tokens[: (targets >= 0).nonzero().max() + 1].tolist()),
            bytes(targets[targets >= 0].tolist()),
        )
        for tokens, targets in zip(batch["tokens"][0], batch["targets"][0], strict=True)
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": PROMPT, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": json.dumps(PROMPT), "chosen": json.dumps([GOOD]), "rejected": "Five"},
        {"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
        {
            "prompt": "2+2?",
            "messages": [*PROMPT, GOOD],
            "chosen": [*PROMPT, GOOD],
            "rejected": [*PROMPT, BAD],
        },
        {"chosen_messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
        {
            "conversations": list(map(shared_gpt, PROMPT)),
            "chosen": shared_gpt(GOOD),
            "rejected": shared_gpt(BAD),
        },
        {
            "system": "Be brief.",
            "history": [["Hi", "Ho"]],
            "instruction": "2+2?",
            "chosen": "4",
            "rejected": "Five",
        },
    ],
)
def test_only_the_two_answers_count_in_every_format(tmp_path, record):
    data = read(tmp_path, record)
    prompt = b"system:\nBe brief.\nuser:\nHi\nassistant:\nHo\0\nuser:\n2+2?\nassistant:\n"
    assert sides(data) == [(prompt + b"4", b"4\0"), (prompt + b"Five", b"Five\0")]
    assert data.tokenizer.for_chats


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " red."},
        {"chosen": "The sky is blue.", "rejected": "The sky is red."},
    ],
)
def test_plain_texts_get_no_template(tmp_path, record):
    data = read(tmp_path, record)
    assert sides(data) == [(b"The sky is blue.", b" blue.\0"), (b"The sky is red.", b" red.\0")]
    assert not data.tokenizer.for_chats


def test_each_side_is_what_chat_makes_of_it_on_a_real_template(tmp_path):
    from tests.real_templates import real_tokenizer

    real_tokenizer("qwen3").save_pretrained(tmp_path)
    answers = [[GOOD | {"reasoning_content": "Count."}], [BAD]]
    record = {"prompt": PROMPT, "chosen": answers[0], "rejected": answers[1]}
    data = read(tmp_path, record, tokenizer=str(tmp_path))
    records = [{"prompt": PROMPT, "completion": answer} for answer in answers]
    chats = read(tmp_path, *records, build=chat, tokenizer=str(tmp_path))
    found, expected = data.collate([data.train[0]]), chats.collate(list(chats.train))
    assert all(found[name][0].equal(expected[name]) for name in ("tokens", "targets"))


def test_both_sides_keep_the_same_prompt_when_they_are_cut(tmp_path):
    record = {"prompt": "0123456789", "chosen": "a", "rejected": "bcdefghij"}
    with pytest.raises(UserError, match=r"data\.seq_len=19"):
        read(tmp_path, record, seq_len=7)
    data = read(tmp_path, record, seq_len=7, overlong="cut")
    assert sides(data) == [(b"6789a", b"a\0"), (b"6789bcd", b"bcde")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [*PROMPT, GOOD], "label": False}, "no column 'chosen'"),
        ({"prompt": "a", "chosen": "b"}, "'rejected' must be text"),
        ({"chosen": "a", "rejected": "b"}, "share no beginning"),
        ({"chosen": [*PROMPT, GOOD], "rejected": [*PROMPT[1:], BAD]}, "differ in the prompt"),
        (
            {"chosen": [*PROMPT[:3], PROMPT[1], GOOD], "rejected": [*PROMPT, BAD]},
            "differ in the prompt",
        ),
        ({"prompt": PROMPT, "chosen": [GOOD | {"weight": 0}], "rejected": [BAD]}, "no answer"),
        ({"prompt": "a", "chosen": "b", "rejected": "c", "images": ["a.png"]}, "Pictures"),
    ],
)
def test_mistakes_are_named(tmp_path, record, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        read(tmp_path, record)
