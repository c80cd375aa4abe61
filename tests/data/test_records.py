import gzip
import json

import pytest

from isotrain.data import read_records
from isotrain.data.readers import record, tables
from isotrain.errors import UserError

ROWS = [("Café, please", "yes"), ('He said "no"\ntwice', "no"), (" naïve; €5", "yes")]
CSV = 'text,label\n"Café, please",yes\n"He said ""no""\ntwice",no\n" naïve; €5",yes\n'
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def separated(by):
    return CSV.replace(",yes", by + "yes").replace(",no", by + "no").replace(",la", by + "la")


def read(folder, name, content, columns=("text", "label"), **options):
    file = folder / name
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(map(row.text, columns)) for row in read_records(file, columns, **options)]


SAVED = {
    "clean.csv": CSV,
    "mark.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "utf32.csv": CSV.encode("utf-32"),
    "blank-rows.csv": CSV.replace("yes\n", "yes\n\n , \n"),
    "semicolons.csv": "sep=;\n" + separated(";"),
    "tabs.tsv": separated("\t"),
    "excel-unicode.txt": separated("\t").encode("utf-16"),
    "bars.csv": separated("|"),
    "typed.csv": separated(", "),
    "header.csv": CSV.replace("text,label", " TEXT , Label "),
    "title.csv": 'Reviews, "spring; 2024\n,\n\n' + CSV,
    "empty-columns.csv": CSV.replace("label\n", "label,,\n").replace("yes\n", "yes,,\n"),
    "totals.csv": CSV + "Total,3\n",
    "joined.csv": CSV.replace('"He', '\ufefftext,label\n"He'),
    "données 1.CSV.GZ": gzip.compress(CSV.encode("utf-16")),
    "clean.jsonl": JSONL,
    "blank-lines.jsonl": ("\n" + JSONL.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "keys.ndjson": JSONL.replace('"text"', '"Text "'),
    "array.json": json.dumps(OBJECTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "tags": [{"a": 1}], "data": OBJECTS}, indent=1),
    "wrapped-line.json": json.dumps({"rows": OBJECTS}) + "\n",
    "lines.json": JSONL,
    "joined-case.csv": CSV.replace('"He', 'Text,LABEL \n"He'),
    "joined-order.csv": CSV[: CSV.index('" na')] + 'id,Label,text\n7,yes," naïve; €5"\n',
    "blank-totals.csv": CSV + "Sum:,\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_records(tmp_path, name):
    assert read(tmp_path, name, SAVED[name]) == ROWS


def test_parquet_gives_the_same_records_and_a_cut_file_is_named(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(OBJECTS), tmp_path / "whole")
    content = (tmp_path / "whole").read_bytes()
    assert read(tmp_path, "a.PARQUET", content) == ROWS
    assert read(tmp_path, "a.parquet.gz", gzip.compress(content)) == ROWS
    with pytest.raises(UserError, match=r"b\.parquet is not a whole Parquet file"):
        read(tmp_path, "b.parquet", content[:-9])


def test_unquoted_values_are_read_where_there_is_one_reading(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "text\none, two; three\n", ["text"]) == [("one, two; three",)]
    assert read(tmp_path, "b.csv", "Text\n\nid,text\n1,one\n", ["text"]) == [("one",)]
    assert read(tmp_path, "a.tsv", 'text\tlabel\n"Hi," I said\t1\n') == [('"Hi," I said', "1")]
    assert "quotes are text" in caplog.text
    assert read(tmp_path, "c.csv", 'id, text, label\n1,"a", b\n2, c, d') == [("a", "b"), ("c", "d")]
    assert read(tmp_path, "d.csv", "label, text\na,b\nc, d") == [("b", "a"), (" d", "c")]


BROKEN = [
    ("a.csv", CSV + "one, two,yes\n", "line 6: 3 field.s., but the header has 2"),
    ("a.csv", CSV + "one\n", "line 6: 1 field"),
    ("a.csv", CSV + '"open,yes\nmore,no\n', "line 6: .* each quote is closed"),
    ("a.csv", "Title\ntxet;label\na;b\n", "line 2: there is no column 'text'. Did you mean 'txet'"),
    ("a.csv", "Text,TEXT,label\na,b,c\n", "line 1: there are 2 columns 'text'"),
    ("a.csv", "text,label\n", "has no records"),
    ("a.csv", "", "has no records"),
    ("a.csv", CSV.encode() + "é,no\n".encode("cp1252"), "line 6: not valid UTF-8.*mixes"),
    (
        "a.csv",
        (CSV + "It\u2019s all as it was, and no more,no\n" * 9).encode() + b"caf\xe9,no",
        "line 15: not valid UTF-8",
    ),
    ("a.csv", "text,label\né,1\n".encode("cp1252"), "line 2: not valid UTF-8.*Set data.encoding"),
    ("a.jsonl", "".join(json.dumps(row, indent=1) for row in OBJECTS), "line 4: not valid JSON"),
    ("a.csv", CSV.encode("utf-16")[:-1], "line 5: not valid UTF-16"),
    ("a.csv", CSV + "a\0b,no\n", "line 6: a NUL"),
    ("a.xlsx", b"PK\3\4\x14\0\0\0\x08\0\0\0!\0", "is not text.*spreadsheet"),
    ("a.json", json.dumps({"data": [{"label": 1}, *OBJECTS]}), "record 1: there is no column"),
    ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "ended before"),
    ("a.jsonl", JSONL + '\n{"text": "cut', "line 5: not valid JSON"),
    ("a.jsonl", JSONL + '{"text": null, "label": 1}', "line 4: 'text' must be text, but is null"),
    ("a.jsonl", JSONL + '{"text": "\\ud83d", "label": 1}', "line 4: .*surrogate"),
    ("a.json", '{\n"data": [\n{"text": }]}', "line 3: not valid JSON"),
    (
        "a.json",
        json.dumps({"train": OBJECTS, "test": OBJECTS}),
        "records under each of train, test",
    ),
    ("a.json", "[" * 100_000, "nested too deeply"),
    ("a.jsonl", JSONL + '{"text":' * 100_000, "line 4: .*nested too deeply"),
    ("a.csv", "text:label\na:b\n", "set data.delimiter"),
    ("a.jsonl", JSONL + '"text"', "line 4: expected a JSON object"),
    ("a.json", '[{"text": "a", "label": 1},\n{"text": "b"}]', "record 2: there is no column"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_named_with_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_record_may_be_large_but_has_a_limit(tmp_path, monkeypatch):
    large = "a" * 200_000  # over the csv module's own limit
    assert read(tmp_path, "a.csv", f"text,label\n{large},1\n") == [(large, "1")]
    for module in record, tables:
        monkeypatch.setattr(module, "MAX_RECORD", 100)
    for name, content in (
        ("a.csv", 'text,label\n"' + "a\n" * 99),
        ("a.jsonl", "\n" + json.dumps({"text": large})),
    ):
        with pytest.raises(UserError, match="line 2: the record is over the limit"):
            read(tmp_path, name, content)


def test_a_json_array_on_one_line_may_exceed_the_limit_of_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_RECORD", 100)
    for whole in OBJECTS * 9, {"data": OBJECTS * 9}:
        for ending in "", "\n":
            assert read(tmp_path, "a.json", json.dumps(whole) + ending) == ROWS * 9


def test_stray_quotes_swallow_no_rows(tmp_path):
    rows = [("Before", "a"), ('"It began.', "a"), ("Between", "b"), ('It ended."', "b")]
    table = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert read(tmp_path, "a.tsv", table) == rows
    for separator in ",", ", ", ";":  # valid CSV, with two readings
        with pytest.raises(UserError, match="line 3: a quoted value runs over lines that each"):
            read(tmp_path, "a.csv", table.replace("\t", separator))
    meant = [("f(a,b)\ng()", "code"), ("One.\nTwo.", "prose"), ("Three.\nFour.", "prose")]
    table = "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in meant)
    assert read(tmp_path, "a.csv", table) == meant


@pytest.mark.parametrize(
    ("table", "kept"),
    [
        ("text,label\nproduct,noun\nsum,noun", True),
        ("text,label\na,0\nb,1\nc,0\ntotal,1", True),
        ("text,label\na,10\nb,20\nsum,7", True),
        ("text\nproduct\nsum", True),
        ("text,label\na,10\nb,20\nsum,30", False),
        ('text,label\na,900\nb,900\nTotal,"1,800"', False),
        ("id,text,label\n1,a,b\nTotal,1 text,1 label", False),
    ],
)
def test_a_last_row_is_a_total_only_if_it_is_unlike_the_others(tmp_path, table, kept):
    assert len(read(tmp_path, "a.csv", table, ["text"])) == table.count("\n") - (not kept)


def test_an_encoding_and_a_delimiter_may_be_stated(tmp_path):
    table = "text:label\nThe shop in Łódź, closed:bad\n"
    expected, options = [("The shop in Łódź, closed", "bad")], {"delimiter": ":"}
    for saved in "cp1250", "utf-8", "utf-8-sig", "utf-16":
        assert (
            read(tmp_path, "a.csv", table.encode(saved), encoding="cp1250", **options) == expected
        )
    assert read(tmp_path, "a.csv", separated("\t"), delimiter="tab") == ROWS
    for key in "encoding", "delimiter":
        with pytest.raises(UserError, match=f"data.{key}.*klingon"):
            read(tmp_path, "a.csv", CSV, **{key: "klingon"})


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
@pytest.mark.parametrize("value", ["-1.5 +2%", "€5 ½ ©", "ÉÀÈÇ éàèç ", "é", "c+AOk- \x1b[1m"])
def test_short_and_odd_texts_open_in_each_documented_encoding(tmp_path, encoding, value):
    assert read(tmp_path, "a.csv", f"x;y\n{value};1\n".encode(encoding), ["x"]) == [(value,)]


CODE_PAGES = {
    "cp1250": ["Pociąg przyjechał późno", "Książka była świetna", "Obsługa życzliwa i miła"],
    "cp1251": ["Поезд опоздал на час", "Книга была отличная", "Очень вежливый персонал"],
    "cp1252": ["Le train était en retard", "Un très bon livre à lire", "L\u2019hôtel coûte 50 €"],
    "gbk": ["火车晚点了一个小时", "这本书写得很好", "服务员非常热情"],
    "sjis": ["電車が一時間遅れました", "とても良い本でした", "店員さんが親切でした"],
}


@pytest.mark.parametrize("encoding", CODE_PAGES)
@pytest.mark.parametrize("english", [0, 9000])
def test_a_code_page_is_found_also_among_many_english_rows(tmp_path, encoding, english):
    texts = ["The room was clean and the staff were kind"] * english + CODE_PAGES[encoding]
    table = "text;label\r\n" + "".join(f"{text};1\r\n" for text in texts)
    assert read(tmp_path, "a.csv", table.encode(encoding)) == [(text, "1") for text in texts]


def test_a_decimal_sign_is_stated_and_never_guessed(tmp_path):
    (tmp_path / "a.csv").write_text("point;comma;hole\n -1.5e3 ;1,234;NaN\n")
    [row] = read_records(tmp_path / "a.csv", ["point", "comma", "hole"])
    assert (row.number("point"), row.number("comma", decimal=",")) == (-1500, 1.234)
    for column, decimal in ("comma", "."), ("point", ","), ("hole", "."):
        with pytest.raises(UserError, match=f"line 2: '{column}' must be a number"):
            row.number(column, decimal)
