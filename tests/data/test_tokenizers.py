import json
import random
import threading

import pytest

from isotrain.data import load_tokenizer
from isotrain.data.labelled import labelled
from isotrain.data.pairs import pairs
from isotrain.data.stories import stories
from isotrain.data.tokenizers import END, make_tokenizer
from isotrain.errors import UserError

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

ODD = ["  ", "\n\n\n", " </s>", "字字。", "12345", "a" * 700, "'s", " "]
TEXT = "".join(line + random.Random(line).choice(ODD) for line in stories(40).split("."))


@pytest.fixture(scope="module", params=["byte-level", "metaspace", "wordpiece"])
def folder(request, tmp_path_factory):
    """Tokenizers of the three common families. In the second, tokens cross spaces."""
    splitters, models = tokenizers.pre_tokenizers, tokenizers.models
    model, splitter = {
        "byte-level": (models.BPE(), splitters.ByteLevel(add_prefix_space=False)),
        "metaspace": (models.BPE(), splitters.Metaspace(prepend_scheme="first", split=False)),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), splitters.BertPreTokenizer()),
    }[request.param]
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = splitter
    trainer = inner.model.get_trainer()
    trainer.vocab_size, trainer.special_tokens = 400, ["<unk>", "<s>", "</s>"]
    trainer.show_progress = False
    inner.train_from_iterator([TEXT[i : i + 200] for i in range(0, len(TEXT), 200)], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    folder = tmp_path_factory.mktemp("tokenizer")
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    wrapped.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("size", [331, 2000])
def test_pieces_give_the_ids_of_the_whole_text(folder, size):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    whole = reference.encode(TEXT, add_special_tokens=False)
    pieces = [TEXT[start : start + size] for start in range(0, len(TEXT), size)]
    threads = threading.active_count()
    parts = list(load_tokenizer(folder).encode_stream([*pieces, END, *pieces]))
    assert [token for part in parts for token in part] == [1, *whole, 2, 1, *whole]
    assert max(map(len, parts)) < len(whole) / 3
    assert threading.active_count() == threads


def test_records_get_the_special_tokens_that_a_pretrained_model_expects(folder, tmp_path):
    file = tmp_path / "a.jsonl"
    rows = [{"text": TEXT[:300], "label": "fox"}, {"text": "the hat", "label": "owl"}]
    file.write_text("\n".join(map(json.dumps, rows)))
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"tokenizer": str(folder), "val_fraction": 0, "seq_len": 16, "overlong": "cut"}
    for (ids, _), row in zip(labelled(str(file), **options).train, rows, strict=True):
        assert ids.tolist() == reference.encode(row["text"], truncation=True, max_length=16)
    data = pairs(str(file), prompt_column="text", response_column="label", **options)
    assert data.train[1][0].tolist() == reference.encode("the hat\nowl")
    data.tokenizer.save(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.pad_token_id == data.info["pad_id"] == 2


def test_text_that_has_its_special_tokens_gets_no_second_ones(folder, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "<s>the hat", "response": "owl</s>"}))
    ids = pairs(tmp_path / "a.jsonl", tokenizer=str(folder), val_fraction=0).train[0][0].tolist()
    assert (ids[0], ids[-1], ids.count(1), ids.count(2)) == (1, 2, 1, 1)
    assert next(load_tokenizer(folder).encode_stream(["<s>the hat"])).count(1) == 1


class Pretrained:
    context_length = staticmethod(lambda node: None)


def test_the_models_new_tokens_are_single_tokens_also_once_saved(folder, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "the hat", "response": "<plan>owl"}))
    model = {"_target_": f"{__name__}.Pretrained", "new_tokens": ["<plan>", "</s>"]}
    size = load_tokenizer(folder).vocab_size
    data = pairs(tmp_path / "a.jsonl", tokenizer=str(folder), val_fraction=0, model_config=model)
    assert data.info["vocab_size"] == size + 1 and size in data.train[0][0]
    data.tokenizer.save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert saved.new_ids == [size, 2] and saved.identity == data.tokenizer.identity
    assert saved.inner.decode([size, 2], skip_special_tokens=True) == "<plan>"
    with pytest.raises(UserError, match="needs a Hugging Face tokenizer"):
        pairs(tmp_path / "a.jsonl", model_config=model)


def test_the_models_revision_is_that_of_its_own_tokenizer_only(folder, monkeypatch):
    inner, asked = transformers.AutoTokenizer.from_pretrained(folder), {}

    def from_pretrained(name, revision, trust_remote_code):
        asked[name] = revision
        return inner

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", from_pretrained)
    model = {"_target_": f"{__name__}.Pretrained", "name": "org/model", "revision": "abc"}
    for name in ("org/model", "org/other"):
        make_tokenizer(name, [], list, None, model)
    assert asked == {"org/model": "abc", "org/other": None}


def test_a_model_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match="tokenizer"):
        load_tokenizer(tmp_path)
