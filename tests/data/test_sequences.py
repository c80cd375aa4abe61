import json
import pickle

import pytest

from isotrain.data.chat import chat
from isotrain.data.labelled import labelled
from isotrain.data.pairs import pairs
from isotrain.data.preferences import preferences
from isotrain.data.text import text
from isotrain.errors import UserError


def table(folder, content, name="a.csv"):
    (folder / name).write_text(content, encoding="utf-8")
    return str(folder / name)


def whole_batch(data):
    data = pickle.loads(pickle.dumps(data))
    return {name: rows.tolist() for name, rows in data.collate(list(data.train)).items()}


def test_only_the_response_and_its_end_count(tmp_path):
    path = table(tmp_path, "prompt,response\nab,c\nd,efg\n")
    batch = whole_batch(pairs(path, val_fraction=0, separator="="))
    assert list(map(bytes, batch["tokens"])) == [b"ab=c\0", b"d=efg"]
    assert batch["targets"] == [[-100, -100, *b"c\0", -100], [-100, *b"efg\0"]]


def test_a_long_pair_keeps_the_end_of_its_prompt_and_the_start_of_its_response(tmp_path, caplog):
    path = table(tmp_path, "prompt,response\na,b\n0123456789,x\n0123456789,abcdefghij\n")
    data = pairs(path, val_fraction=0, seq_len=7, separator="", overlong="cut")
    assert [(bytes(ids.tolist()), prompt) for ids, prompt in data.train] == [
        (b"ab\0", 1),
        (b"456789x\0", 6),
        (b"6789abcd", 4),
    ]
    assert "2 of 3 records" in caplog.text and "line 3" in caplog.text


class Pretrained:
    context_length = staticmethod(lambda node: node["context"])


def test_a_record_is_whole_up_to_the_models_context_and_then_overlong_decides(tmp_path):
    path = table(tmp_path, f"prompt,response\na,b\n{'x' * 600},{'y' * 99}\n")

    def read(context=None, **options):
        model = {"_target_": f"{__name__}.Pretrained", "context": context}
        return pairs(path, val_fraction=0, model_config=model, **options)

    for data in (read(), read(700)):
        assert data.info["seq_len"] == 700
        assert whole_batch(data)["targets"][1][-100:] == [*b"y" * 99, 0]
    with pytest.raises(UserError, match=r"1 of 2 .* context of 699 .*line 3.* Set data.overlong"):
        read(699)
    with pytest.raises(UserError, match=r"1 of 2 .*seq_len=512.* Set data.seq_len=700, or"):
        read(seq_len=512)
    assert read(699, overlong="drop").train.lengths.tolist() == [3]
    assert read(699, overlong="cut").train.lengths.tolist() == [3, 699]


def test_a_test_sample_names_its_record_if_others_were_left_out(tmp_path):
    path = table(tmp_path, f"prompt,response\na,b\n{'x' * 99},y\nc,d\n")
    test = pairs(test_path=path, seq_len=64, overlong="drop").test.dataset
    assert [test.describe(index) for index in range(2)] == [{"record": 0}, {"record": 2}]
    assert pairs(test_path=path).test.dataset.describe is None


@pytest.mark.parametrize("build", [pairs, chat, preferences, labelled, text])
def test_lengths_are_the_tokens_that_the_model_reads(build):
    data = build()
    for part in (data.train, data.val):
        places = range(0, len(part), 23)
        widths = [data.collate([part[i]])["tokens"].size(-1) for i in places]
        assert len(part.lengths) == len(part) and list(part.lengths[::23]) == widths


@pytest.mark.parametrize("build", [pairs, chat, preferences, labelled, text])
def test_a_trained_run_reads_new_data_without_its_own(tmp_path, build):
    header = "chosen,rejected" if build is preferences else "response,label"
    path = table(tmp_path, f"text,prompt,{header}\nfine,Hi,Ho,positive\n")
    trained = build(test_path=path)
    data = build(tmp_path / "gone", test_path=path, trained_info=trained.info)
    found, expected = (one.collate([one.test[0]]) for one in (data, trained))
    assert all(found[name].equal(expected[name]) for name in expected)


@pytest.mark.parametrize(
    ("typed", "meant"), [(r"\n", "\n"), (r"\n\n#\t", "\n\n#\t"), (r"\\n", r"\n"), (r"\d", r"\d")]
)
def test_a_separator_may_be_typed_with_escapes(tmp_path, typed, meant):
    data = pairs(table(tmp_path, "prompt,response\na,b\n"), val_fraction=0, separator=typed)
    assert bytes(data.train[0][0].tolist()) == f"a{meant}b\0".encode()


def test_labels_are_numbered_in_their_own_order_and_padding_is_masked(tmp_path):
    path = table(tmp_path, "text,label\nabc,10\nd, 9 \nef,10.0\n")
    data = labelled(path, table(tmp_path, "text,label\nx,9\n", "val.csv"))
    assert data.info["classes"] == ["9", "10"] and data.val[0][1] == 0
    assert whole_batch(data) == {
        "tokens": [[*b"abc"], [*b"d\0\0"], [*b"ef\0"]],
        "mask": [[1, 1, 1], [1, 0, 0], [1, 1, 0]],
        "targets": [1, 0, 1],
    }


def test_the_fingerprint_follows_the_records_and_not_the_format(tmp_path):
    def fingerprint(content, name):
        return labelled(table(tmp_path, content, name), tokenizer="characters").fingerprint

    rows = [{"text": "ab", "label": 0}, {"text": "c", "label": 1}, {"text": "c", "label": 1}]
    clean = fingerprint("\n".join(map(json.dumps, rows)), "a.jsonl")
    assert fingerprint("Label;Text\n0;ab\n1;c\n1;c\n", "a.csv") == clean
    assert fingerprint("Label;Text\n0;ab\n1;c\n0;c\n", "a.csv") != clean


def test_listed_classes_may_look_missing_and_set_the_order(tmp_path, caplog):
    path = table(tmp_path, "text,label\na,yes\nb,N/A\n")
    data = labelled(path, classes=["yes", "no", "N/A"], val_fraction=0)
    assert whole_batch(data)["targets"] == [0, 2]
    assert labelled(path, classes=["N/A", "yes"], val_fraction=0).fingerprint != data.fingerprint
    assert labelled(table(tmp_path, "text,label\na,mild\nb,None\n")).info["num_classes"] == 2
    assert "line 3: 'None' is taken for a class" in caplog.text


def test_a_word_among_numbers_is_a_class_with_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text,label\na,0\nb,1\nc,about 1\n")
    assert labelled(str(tmp_path / "a.csv")).info["classes"] == ["0", "1", "about 1"]
    assert "holds numbers and 'about 1'" in caplog.text


def test_an_instruction_is_followed_by_its_input(tmp_path):
    path = table(tmp_path, "instruction,input,hint,output\nPlural,mouse,m,mice\nGreet,,g,hi\n")

    def prompts(**options):
        data = pairs(path, None, 99, "bytes", 0, "instruction", "output", **options)
        return [bytes(ids[:length].tolist()) for ids, length in data.train]

    assert prompts() == [b"Plural\n\nmouse\n", b"Greet\n"]
    assert prompts(input_column="hint") == [b"Plural\n\nm\n", b"Greet\n\ng\n"]
    assert prompts(input_column=None) == [b"Plural\n", b"Greet\n"]


@pytest.mark.parametrize(
    ("build", "content", "message"),
    [
        (pairs, "prompt,response\na,b\nc, \n", "line 3: 'response' is empty"),
        (
            pairs,
            "instruction,output\na,b\n",
            "no column 'prompt'. Choose from: instruction, output",
        ),
        (labelled, "text,label\na,\n", "line 2: 'label' is empty"),
        (labelled, "text,label\na,spam\nb,Spam\n", "line 3: the label 'Spam' was 'spam' before"),
        *[
            (labelled, f"text,label\na,spam\nb,{gap}\n", "line 3: .* 'label' is missing")
            for gap in ("NaN", "#N/A", "<NA>", "NULL", r"\N")
        ],
        (
            labelled,
            "text,label\na,0\nb,1\nc,none\n",
            "numbers and 'none', which looks like a missing",
        ),
        *[
            (labelled, f"text;label\na;{one}\nb;{other}\n", f"line 3: .* was '{one}' before")
            for one, other in [
                ("1", "01"),
                ("1", "+1"),
                ("0.5", ".50"),
                ("0.5", "0,5"),
                ("10", "1e1"),
            ]
        ],
        (labelled, "text,label\n" + "".join(f"a,{n}\n" for n in range(10)), "as an id has"),
        (labelled, "text,label\na,spam\nb,spam\n", "A classifier needs two"),
        (labelled, "text,label\na,spam\nb,ham\n", "label 'spams', which .* Did you mean 'spam'"),
    ],
)
def test_mistakes_are_named(tmp_path, build, content, message):
    val = table(tmp_path, "prompt,response,text,label\na,b,c,spams\n", "val.csv")
    with pytest.raises(UserError, match=message):
        build(table(tmp_path, content), val)
