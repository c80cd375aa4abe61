"""Conversations, and packing."""

import json
import pickle

import pytest
import torch

from isotrain.data import load_tokenizer
from isotrain.data.chat import chat
from isotrain.data.pairs import pairs
from isotrain.errors import UserError
from isotrain.models.gpt import GPT
from tests.data.files import jsonl, write

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Hi"),
    ("user", "2+2?"),
    ("assistant", " 4 "),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
PLAIN = "system:\nBe brief.\nuser:\nHi\nassistant:\nHi\0\nuser:\n2+2?\nassistant:\n 4 \0\n"
EACH = "{% for m in messages %}"
TEMPLATES = {
    EACH + "<s>{{m.role}}\n{{m.content}}</s>\n{% endfor %}": "Hi</s> 4 </s>",
    # It trims, and puts a space before the end token, as Llama 2 does.
    EACH
    + "{% if m.role == 'assistant' %} {{m.content|trim}} </s>"
    + "{% else %}[{{m.content}}]{% endif %}{% endfor %}": " Hi </s> 4 </s>",
}


def one(folder, record, **options):
    data = chat(write(folder / "data", {"a.jsonl": jsonl([record])}), val_fraction=0, **options)
    data = pickle.loads(pickle.dumps(data))
    batch = data.collate([data.train[0]])
    return batch["tokens"][0].tolist(), [t for t in batch["targets"][0].tolist() if t != -100]


def saved_tokenizer(folder, template):
    tokenizers, transformers = map(pytest.importorskip, ["tokenizers", "transformers"])
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(["Hi Hi 4 user assistant"], trainer)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return wrapped


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES},
        {"Messages": json.dumps(MESSAGES)},
        {
            "messages": [
                {"role": r.upper(), "content": [{"type": "text", "text": c}]} for r, c in TURNS
            ]
        },
        {
            "system": "Be brief.",
            "messages": [
                {"from": {"user": "human"}.get(r, "gpt"), "value": c} for r, c in TURNS[1:]
            ],
        },
    ],
)
def test_only_the_assistant_counts_however_the_turns_are_written(tmp_path, record):
    assert list(map(bytes, one(tmp_path, record))) == [PLAIN[:-1].encode(), b"Hi\0 4 \0"]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"train": False}]
)
def test_a_turn_that_is_marked_does_not_count(tmp_path, mark):
    messages = [*MESSAGES[:2], MESSAGES[2] | mark, *MESSAGES[3:]]
    assert bytes(one(tmp_path, {"messages": messages})[1]) == b" 4 \0"


@pytest.mark.parametrize(
    ("record", "targets"),
    [
        ({"conversations": MESSAGES}, b"Hi\0 4 \0"),
        ({"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}, b" 4 \0"),
        (
            {
                "system": "Be brief.",
                "history": [["Hi", "Hi"]],
                "instruction": "2+2?",
                "output": " 4 ",
            },
            b"Hi\0 4 \0",
        ),
        ({"messages": MESSAGES, "response": "a copy", "label": True, "images": []}, b"Hi\0 4 \0"),
    ],
)
def test_a_record_may_have_another_format(tmp_path, record, targets):
    assert list(map(bytes, one(tmp_path, record))) == [PLAIN[:-1].encode(), targets]


def test_the_assistant_may_speak_first(tmp_path):
    assert bytes(one(tmp_path, {"messages": MESSAGES[2:]})[1]) == b"Hi\0 4 \0"


FUNCTION = {"name": "add", "arguments": {"a": 2}}
AS_TEXT = FUNCTION | {"arguments": '{"a": 2}'}


@pytest.mark.parametrize(
    "caller",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": AS_TEXT}]},
        {"role": "assistant", "function_call": AS_TEXT},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(FUNCTION)}]},
    ],
)
def test_a_tool_call_counts_and_its_result_does_not(tmp_path, caller):
    messages = [MESSAGES[3], caller, {"from": "observation", "value": {"sum": 4}}, MESSAGES[4]]
    tokens, targets = one(tmp_path, {"messages": messages, "tools": '[{"name": "add"}]'})
    assert bytes(targets) == f"<tool_call>{json.dumps(FUNCTION)}</tool_call>\0 4 \0".encode()
    assert bytes(tokens).startswith(b'tools:\n[{"type": "function", "function": {"name": "add"}}]')
    assert b'tool:\n{"sum": 4}' in bytes(tokens)


@pytest.mark.parametrize(
    "fields",
    [
        *({key: "Hm.", "content": "4"} for key in ("reasoning_content", "reasoning", "thinking")),
        {"content": [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "4"}]},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "4"}]},
        {"content": "<think>\nHm.\n</think>\n\n4"},
    ],
)
def test_reasoning_counts_however_it_is_written(tmp_path, fields):
    targets = one(tmp_path, {"messages": [MESSAGES[3], {"role": "assistant"} | fields]})[1]
    assert bytes(targets) == b"<think>\nHm.\n</think>\n\n4\0"


@pytest.mark.parametrize(
    ("build", "field", "value", "cause"),
    [
        (chat, "label", False, "KTO"),
        (chat, "images", ["a.png"], "Pictures"),
        (chat, "rejected", "No.", "data=preferences"),
        (chat, "rejected_messages", MESSAGES, "data=preferences"),
        (chat, "weight", 0.5, "Weights"),
        (pairs, "label", False, "KTO"),
        (pairs, "system", "Be brief.", "data=chat"),
        (pairs, "history", [["a", "b"]], "data=chat"),
    ],
)
def test_a_field_that_matters_is_refused_until_it_is_ignored(tmp_path, build, field, value, cause):
    record = {"prompt": "a", "response": "b"}
    write(tmp_path, {"a.jsonl": jsonl([record]), "b.jsonl": jsonl([record | {field: value}])})
    with pytest.raises(UserError, match=f"line 1: '{field}' is .*{cause}"):
        build(tmp_path / "b.jsonl")
    ignoring = build(tmp_path / "b.jsonl", val_fraction=0, ignore_fields=[field])
    assert ignoring.fingerprint == build(tmp_path / "a.jsonl", val_fraction=0).fingerprint


def test_a_table_holds_conversations_and_a_missing_column_is_named(tmp_path):
    write(
        tmp_path, {"a.csv": "instruction;input;output\nPlural;mouse;mice\n", "b.csv": "x,y\n1,2\n"}
    )
    data = chat(tmp_path / "a.csv", val_fraction=0)
    tokens = data.collate([data.train[0]])["tokens"][0].tolist()
    assert bytes(tokens) == b"user:\nPlural\n\nmouse\nassistant:\nmice\0"
    with pytest.raises(UserError, match=r"no column 'messages'\. Choose from: x, y"):
        chat(tmp_path / "b.csv")
    with pytest.raises(UserError, match="no column 'talk'"):
        chat(tmp_path / "a.csv", messages_column="talk")


@pytest.mark.parametrize("template", TEMPLATES, ids=["chatml", "trims"])
def test_the_ids_are_those_of_the_tokenizers_own_template(tmp_path, template):
    reference = saved_tokenizer(tmp_path, template)
    tokens, targets = one(tmp_path, {"messages": MESSAGES}, tokenizer=str(tmp_path))
    assert tokens == reference.apply_chat_template(MESSAGES)["input_ids"][:-1]
    assert reference.decode(targets) == TEMPLATES[template]


def test_a_tokenizer_without_a_template_gets_the_plain_one_also_once_saved(tmp_path, caplog):
    reference = saved_tokenizer(tmp_path, None)
    tokens, targets = one(tmp_path, {"messages": MESSAGES}, tokenizer=str(tmp_path))
    assert reference.decode(tokens) == PLAIN[:-1].replace("\0", "</s>")
    assert reference.decode(targets) == "Hi</s> 4 </s>" and "no chat template" in caplog.text
    prompt = load_tokenizer(tmp_path).apply_chat_template(MESSAGES[1:2], add_generation_prompt=True)
    assert prompt == "user:\nHi\nassistant:\n"


@pytest.mark.parametrize("end", [None, "</s>", "<s>"])
def test_a_prompt_is_what_training_puts_before_an_answer(tmp_path, end):
    opening = "{% if add_generation_prompt %}assistant\n{% endif %}"
    template = end and EACH + "{{m.role}}\n{{m.content}}" + end + "\n{% endfor %}" + opening
    saved_tokenizer(tmp_path, template)
    tokens, targets = one(tmp_path, {"messages": MESSAGES[:3]}, tokenizer=str(tmp_path))
    tokenizer = load_tokenizer(tmp_path)
    prompt = tokenizer.encode(tokenizer.chat.prompt(MESSAGES[:2], {}))
    assert prompt + targets == tokens[: len(prompt) + len(targets)]
    assert tokenizer.stop_ids[0] == targets[-1] == tokenizer.encode(end or "</s>")[0]


def test_a_template_sees_one_date_and_its_faults_are_named(tmp_path):
    saved_tokenizer(tmp_path, "{{strftime_now('%d %b %Y')}}")
    assert load_tokenizer(tmp_path).apply_chat_template(MESSAGES) == "26 Jul 2024"
    for template, message in (
        ("{{raise_exception('No system turn')}}", "refuses the conversation: No system turn"),
        (EACH + "{{m.content|replace('Hi', 'Ho')}}{% endfor %}", "rewrites the answer in turn 3"),
    ):
        saved_tokenizer(tmp_path, template)
        with pytest.raises(UserError, match=f"line 1: The chat template {message}"):
            one(tmp_path, {"messages": MESSAGES}, tokenizer=str(tmp_path))


def test_a_long_conversation_keeps_the_start_of_its_first_answer(tmp_path, caplog):
    messages = [
        {"role": "user", "content": "x" * 99},
        {"role": "assistant", "content": "0123456789"},
    ]
    assert list(map(bytes, one(tmp_path, {"messages": messages}, seq_len=7, overlong="cut"))) == [
        b"nt:\n012",
        b"0123",
    ]
    assert "1 of 1 records are longer" in caplog.text


def test_a_long_question_is_cut_inside_its_turn(tmp_path):
    turns = {"system": "Be brief.", "user": "x" * 99 + "why?", "assistant": "So."}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    read = bytes(one(tmp_path, {"messages": messages}, seq_len=48, overlong="cut")[0])
    assert read.startswith(b"system:\nBe brief.\nuser:\nx") and b"xwhy?\nassistant:\nSo." in read


def test_a_test_conversation_may_end_in_a_question(tmp_path):
    files = {"train.jsonl": [MESSAGES[:3]] * 2, "test.jsonl": [MESSAGES[1:2], MESSAGES]}
    root = write(tmp_path, {n: jsonl({"messages": m} for m in rows) for n, rows in files.items()})
    data = chat(root, pack=True, val_fraction=0)
    batch = data.collate([data.test[0]])
    assert bytes(batch["tokens"][0].tolist()) == b"user:\nHi\nassistant:\n"
    assert (batch["targets"] == -100).all() and len(data.test) == 2


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hi", "'messages' must be a JSON list"),
        (MESSAGES[:2], "the assistant has no turn"),
        ([{"role": "asistant", "content": "a"}], "turn 1: the role must be .* not 'asistant'"),
        ([{"role": "assistant", "content": " "}], "turn 1: 'content' is empty"),
        ([{"role": "user", "content": [{"type": "image"}]}], "turn 1: .* part of type 'image'"),
        ([{"role": "user", "text": "a"}], "turn 1: 'content' must be text"),
        ([{"role": "assistant", "tool_calls": [{}]}], "a tool call needs a 'name'"),
        ([MESSAGES[1], MESSAGES[2] | {"weight": 0.5}], "turn 2: 'weight' is 0.5"),
        ([MESSAGES[1] | {"train": True}, MESSAGES[2]], "only the assistant's turns can be learnt"),
    ],
)
def test_a_broken_conversation_is_named(tmp_path, messages, message):
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        one(tmp_path, {"messages": messages})


def total_loss(model, data):
    batches = [
        data.collate([data.val[i] for i in range(j, min(j + 8, len(data.val)))])
        for j in range(0, len(data.val), 8)
    ]
    with torch.no_grad():
        return [sum(method(b)["loss"].item() for b in batches) for method in (model, model.counts)]


@pytest.mark.parametrize("build", [chat, pairs])
def test_packing_keeps_every_sample_and_the_validation_loss(build):
    options = {"seq_len": 160, "val_fraction": 0.02, "tokenizer": "characters"}
    plain, packed = build(**options), build(**options, pack=True)
    assert packed.info == plain.info and packed.fingerprint != plain.fingerprint
    rows = [[ids.tolist() for ids, _ in row] for row in packed.train]
    assert sorted(ids for row in rows for ids in row) == sorted(i.tolist() for i, _ in plain.train)
    assert max(sum(len(ids) - 1 for ids in row) for row in rows) <= 160
    assert packed.train.lengths.tolist() == [sum(len(ids) - 1 for ids in row) for row in rows]
    assert packed.train.fill > 0.85
    torch.manual_seed(0)
    model = GPT(plain.info["vocab_size"], layers=2, heads=2, width=16)
    assert total_loss(model, packed) == pytest.approx(total_loss(model, plain), rel=1e-6)


def test_a_packed_batch(tmp_path):
    root = write(tmp_path, {"a.csv": "prompt,response\na,b\na,b\nc,def\n"})
    data = pairs(root, seq_len=6, val_fraction=0, pack=True)
    batch = data.collate(sorted(data.train, key=len))
    assert list(map(bytes, batch["tokens"].tolist())) == [b"c\ndef\0", b"a\nba\nb"]
    assert batch["targets"].tolist() == [[-100, *b"def\0", -100], [-100, *b"b\0"] * 2]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 0], [0, 1, 2] * 2]
