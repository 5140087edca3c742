"""From a file's bytes to the batches that `fusedops compare` trains on."""

import itertools
import json
from types import SimpleNamespace

import pytest
import torch

from fusedops.cli import records, training
from fusedops.cli.tokens import BuiltInTokenizer
from tests.cli.jobs import BRIEF, SHORT, WORDS, chat, prepared, save_records, save_tokenizer, save_uneven
from tests.hf.models import TRANSFORMERS_4

CHAT = "user a </s> assistant b c </s>"
SHAREGPT = [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b c"}]
# A record, its tokens, and how many at their end are learned.
FORMS = {
    "messages": ({"messages": chat("a", "b c"), "text": None, "images": []}, CHAT, 6),
    "conversations": ({"conversations": SHAREGPT}, CHAT, 6),
    "system": ({"conversations": SHAREGPT, "system": "c"}, f"system c </s> {CHAT}", 9),
    "parts": ({"messages": chat([{"type": "text", "text": "a"}], "b c")}, CHAT, 6),
    "tools": ({"messages": chat("a", "b c"), "tools": '[{"name": "tool"}]'}, f"tool {CHAT}", 7),
    "chat completion": ({"prompt": chat("a", "")[:1], "completion": chat("", "b c")[1:]}, CHAT, 3),
    "completion": ({"prompt": "a b", "completion": " c"}, "<s> a b c </s>", 2),
    "text": ({"text": "a b"}, "<s> a b </s>", 3),
    "too long": ({"text": "a " * 20}, "<s>" + " a" * 15, 15),
}


def first_row(folder, record):
    inputs = prepared(folder, *BRIEF, "--data", save_records(folder.parent / "data", record)).batches[0].inputs
    return " ".join(WORDS[each] for each in inputs["input_ids"][0]), inputs["input_ids"][0], inputs["labels"][0]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_record(form, folder):
    record, expected, learned = FORMS[form]
    save_tokenizer(folder)
    words, ids, labels = first_row(folder, record)
    assert words == expected
    assert labels.tolist() == [-100] * (len(ids) - learned) + ids[-learned:].tolist()


def test_a_processors_template_that_reads_only_parts(folder):
    save_tokenizer(folder, template=None)
    template = "{% for m in messages %}{{ m.role }} {% for p in m.content %}{{ p.text }} {% endfor %}{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert first_row(folder, {"messages": chat("a", "b c")})[0] == "user a assistant b c"


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (None, {"messages": chat("a", "b")}, "has no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", {"messages": chat("a", "b")}, "data, line 1: Roles must"),
        (None, {"prompt": "a " * 20, "completion": "b"}, "its prompts fill --seq-len 16"),
        ("nothing", {"messages": [{"role": "bot", "content": "a"}]}, 'does not know the role "bot"'),
        (None, {"text": ""}, "its texts are empty"),
    ],
)
def test_records_that_the_tokenizer_cannot_use(template, record, cause, folder, refused):
    save_tokenizer(folder, template)
    assert cause in refused(folder, *BRIEF, "--data", save_records(folder.parent / "data", record))


CLEAN = [{"messages": chat("é\u2028\x85", "b")}, {"text": "c"}]
LINES = [json.dumps(each, ensure_ascii=False) for each in CLEAN]
AS_SAVED = {
    "mark": "\ufeff" + "\n".join(LINES) + "\n",
    "crlf": "\r\n".join(LINES) + "\r\n",
    "blank lines": "\n" + "\n \n\n".join(LINES) + "\n\n",
    "no final newline": "\n".join(LINES),
    "array": json.dumps(CLEAN, indent=2),
    "indented": "\n".join(json.dumps(each, indent=2) for each in CLEAN),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them(form, tmp_path):
    (tmp_path / "data").write_bytes(AS_SAVED[form].encode())
    assert [record.whole for record in records.read(tmp_path / "data")] == [CLEAN[0]["messages"], "c"]


GOOD = b'{"text": "a"}\r\n\r\n'
BAD_FILES = {
    b"": "data has no records",
    b"[]": "data has no records",
    LINES[0].encode("utf-16"): "data is not UTF-8",
    LINES[1].encode("utf-16-le"): "data is not UTF-8",
    GOOD + b'{"text": "\xe9"}': "data is not UTF-8 text (at line 3)",
    GOOD + b'{"text": "b"\n' + GOOD: "data, line 3 is not JSON",
    b'[\n{"text": "a"},\n{text}]': "data, line 3 is not JSON",
    b"Once upon a time": "plain text goes to --text",
    GOOD + b'"b"': "data, line 3: a record must be a JSON object",
    b'[{"text": "a"}, {"prompt": "b"}]': "data, item 2 of the array at line 1: a record needs",
    GOOD + b'{"instruction": "b"}': 'but this has "instruction"',
    GOOD + b'{"text": 5}': 'line 3: "text" must be a string',
    GOOD + b'{"text": "\\ud83d"}': "data, line 3: 'utf-8' codec",
    GOOD + b'{"messages": []}': 'line 3: "messages" must be a list of one or more',
    GOOD + b'{"messages": [{"role": "user"}]}': 'line 3: message 1 of "messages" needs',
    GOOD + b'{"prompt": "a", "completion": []}': 'line 3: "prompt" and "completion" must both',
    GOOD + b'{"text": "a", "image": "cat.png"}': 'line 3 has "image", but compare trains on text alone',
    b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': 'has a part of type "image"',
}


@pytest.mark.parametrize(("content", "cause"), BAD_FILES.items(), ids=BAD_FILES.values())
def test_a_bad_file_gets_its_line_and_cause(content, cause, tmp_path, refused):
    (tmp_path / "data").write_bytes(content)
    assert cause in refused("--data", tmp_path / "data")


def test_data_is_neither_a_folder_nor_the_output(tmp_path, refused):
    assert "Is a directory" in refused("--data", tmp_path)
    path = save_uneven(tmp_path)
    assert "would overwrite the input" in refused("--data", path, "--json", path)
    assert len(records.read(path)) == 2


def test_padding_is_dropped_and_not_counted(folder, compare, monkeypatch):
    save_tokenizer(folder)
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=itertools.count().__next__))  # a second a step
    status, result = compare(folder, *SHORT, "--device", "cpu", "--text", save_uneven(folder.parent))
    assert (status, result["layout"], result["records"], result["padding"]) == (0, "padded", 2, 11 / 32)
    assert result["stock"]["tokens_per_second"] == result["patched"]["tokens_per_second"] == 16 + 5
    assert result["calls"]["unpad"]["fused"] == (0 if TRANSFORMERS_4 else 4)


def test_packed_documents_do_not_see_each_other(folder, compare):
    save_tokenizer(folder)
    data = save_records(folder.parent / "data", {"text": "a b"})
    options = [folder, *BRIEF, "--device", "cpu", "--data", data, "--packed"]
    job, alone = prepared(*options), torch.tensor([[1, 6, 7, 2]])
    assert job.batches[0].inputs["position_ids"].tolist() == [[0, 1, 2, 3] * 4] * 2
    status, result = compare(*options)
    assert (status, result["layout"], result["padding"]) == (0, "packed", 0)
    assert result["patched"]["losses"][0] == pytest.approx(job.model(alone, labels=alone).loss.item(), rel=1e-5)
    assert result["calls"]["attention"]["fused"] == (0 if TRANSFORMERS_4 else 4)


def test_a_text_is_padded_by_paragraphs_with_the_fullest_batch_untimed(folder):
    save_tokenizer(folder)
    (path := folder.parent / "text").write_text("a a\nb\n\n" + "c " * 20 + "\n \nb b\n")
    job = prepared(folder, *SHORT, "--batch-size", 1, "--text", path, "--padded")
    widths = [batch.inputs["attention_mask"].shape[1] for batch in job.batches]
    assert (sorted(widths), widths[1]) == ([2, 3, 4, 16], 16)


def test_the_built_in_tokenizer():
    text = "a be be it é"
    assert BuiltInTokenizer([text], 257).encode(text) == [97, 256, 256, *b" it", *" é".encode()]
    assert max(BuiltInTokenizer([text], 50).encode(text)) < 50
    assert bytes(BuiltInTokenizer([], 256).encode(chat("a", "b"))) == b"user: a\nassistant: b\n"
