import bz2
import csv
import gzip
import importlib
import json
import lzma
import random
import re
import sys
import time
import zipfile

import numpy as np
import pytest
from support import TINY_TRAIN_ARGS, generate_edge_case_text, generate_prose, get_small_bpe

from langur_gpt import file_utils, hub
from langur_gpt.data import hub_datasets, sources, store
from langur_gpt.data.collator import get_step_indices, iterate_scoring_windows
from langur_gpt.data.corpus import load_corpus
from langur_gpt.data.learned_bpe import can_use_tiktoken
from langur_gpt.data.readers import read_records
from langur_gpt.data.sources import Source
from langur_gpt.data.store import load_tokens
from langur_gpt.data.tokenizer_probe import PROBE_TEXT, compute_tokenizer_probe, get_probe_text
from langur_gpt.data.vocabulary import get_tokenizer
from langur_gpt.errors import UserError
from langur_gpt.formats.hf_io import build_tokenizer_json
from tokenizer import BPETokenizer, CharTokenizer, GPT2Tokenizer, Tokenizer

DOCUMENTS = ['One, "two";\nthree café.', "Second\u2028row 猫", "3"]


def read_documents(spec, **options):
    return ["".join(document) for document in Source(str(spec), **options).iterate_documents()]


def create_sentencepiece_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=120, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    backend.train_from_iterator(generate_prose(5000).split("\n"), trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return BPETokenizer({"kind": "bpe", "json": backend.to_str(), "eot_id": 2, "bos_id": 1})


@pytest.fixture(params=["char", "bpe", "gpt2"])
def any_tokenizer(request):
    if request.param == "char":
        return CharTokenizer.train([generate_edge_case_text(random.Random(0), 5000)])
    return get_small_bpe() if request.param == "bpe" else request.getfixturevalue("gpt2_tokenizer")


def test_tokenizer_round_trips_and_encodes_special_token_strings_as_text(any_tokenizer):
    restored = Tokenizer.from_state(json.loads(json.dumps(any_tokenizer.state)))
    for seed in range(50):
        text = generate_edge_case_text(random.Random(seed), seed)
        ids = any_tokenizer.encode(text)
        assert restored.decode(ids) == text and restored.encode(text) == ids
        assert any_tokenizer.eot_id not in ids


def test_gpt2_ids_match_the_tokenizers_library(gpt2_tokenizer):
    from tokenizers import Tokenizer

    reference = Tokenizer.from_str(build_tokenizer_json(gpt2_tokenizer))
    reference.encode_special_tokens = True
    text = generate_edge_case_text(random.Random(1), 3000)
    assert gpt2_tokenizer.encode(text) == reference.encode(text).ids
    assert gpt2_tokenizer.encode("Hello world") == [15496, 995]
    assert (gpt2_tokenizer.vocab_size, gpt2_tokenizer.eot_id) == (50257, 50256)


@pytest.mark.parametrize("seed", range(5))
def test_chunked_encoding_matches_unchunked_encoding(any_tokenizer, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_CHARACTERS", 13 + seed)
    monkeypatch.setattr(file_utils, "BLOCK_BYTES", 29)
    text = generate_edge_case_text(random.Random(seed), 1500) + "猫猫，猫" * 40
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    eot = any_tokenizer.eot_id
    ids = load_tokens(Source(str(tmp_path / "a.txt")), any_tokenizer).ids
    assert ids.tolist() == [eot, *any_tokenizer.encode(text), eot]


def test_chunked_encoding_handles_prefix_space_and_bos(book, monkeypatch):
    monkeypatch.setattr(store, "CHUNK_CHARACTERS", 100)
    tokenizer = create_sentencepiece_tokenizer()
    expected = [*tokenizer.backend.encode(book.read_text(encoding="utf-8")).ids, 2]
    assert load_tokens(Source(str(book)), tokenizer).ids.tolist() == expected


def test_long_text_without_word_boundary_is_rejected(tmp_path):
    (tmp_path / "dna.txt").write_text("ACGT" * 400_000)
    with pytest.raises(UserError, match="--tokenizer char"):
        load_tokens(Source(str(tmp_path / "dna.txt")), get_small_bpe())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_readers_accept_common_encodings_and_line_endings(tmp_path, encoding, newline):
    def open_output(name):
        return (tmp_path / name).open("w", encoding=encoding, newline=newline)

    with open_output("é b.TXT") as file:
        file.write(DOCUMENTS[0])
    with open_output("a.JSONL") as file:
        file.writelines(json.dumps({"Text": d}, ensure_ascii=False) + "\n\n" for d in DOCUMENTS)
    with open_output("a.json") as file:
        json.dump([{"text": d} for d in DOCUMENTS], file, indent=2)
    assert read_documents(tmp_path / "é b.TXT") == DOCUMENTS[:1]
    assert read_documents(tmp_path / "a.JSONL") == read_documents(tmp_path / "a.json") == DOCUMENTS
    for delimiter in ",;\t":
        with open_output("a.csv") as file:
            rows = [["id", " TEXT"], [], *enumerate(DOCUMENTS), ["", ""]]
            csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
        assert read_documents(tmp_path / "a.csv") == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text\na; b\nc\n"),
        ("a.csv", ",text\n0,a; b\n1,c\n"),
        ("a.csv", 'sep=;\n;;\nid;Price, EUR;text\n1;2,5;"a; b"\n2;3;c\n'),
        ("a.csv", '"id", "text"\n1, "a; b"\n2, c\n'),
        ("a.csv", "id|text\n1|a; b\n2|c"),
        ("a.tsv", "id,text\n1,a; b\n2,c\n"),
        ("a.json", '{"text": "a; b"}\n{"text": "c"}\n'),
        ("a.jsonl", '[\n{"text": "a; b"},\n{"text": "c"}\n]\n'),
    ],
)
def test_readers_accept_common_dialects(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_documents(tmp_path / name) == ["a; b", "c"]


def test_csv_reader_keeps_duplicate_columns_and_reports_repeated_header(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,id,id\na,1,2\ntext,id,id\n")
    [(_, row)] = read_records(tmp_path / "a.csv", "utf-8", "text")
    assert row == {"text": "a", "id": "1", "column 3": "2"}
    assert "line 3, which repeats the header" in capsys.readouterr().err


def test_source_reads_compressed_files_parquet_directories_and_globs(tmp_path):
    import pyarrow.parquet

    lines = "".join(json.dumps({"body": d}) + "\n" for d in DOCUMENTS).encode()
    compressors = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    compressors["zst"] = lambda data: pyarrow.compress(data, "zstd", asbytes=True)
    for suffix, compress in compressors.items():
        (tmp_path / f"a.jsonl.{suffix}").write_bytes(compress(lines))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner/a.jsonl", lines)
        archive.writestr("__MACOSX/._a.jsonl", b"\0")
    pyarrow.parquet.write_table(pyarrow.table({"Body": DOCUMENTS}), tmp_path / "a.parquet")
    (tmp_path / ".DS_Store").write_bytes(b"\0\1")
    assert read_documents(tmp_path, column="body") == DOCUMENTS * 6
    assert read_documents(tmp_path / "*.jsonl.*", column="body") == DOCUMENTS * 4


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b" \n\n", "empty"),
        ("a.txt", b"short", "5 tokens|6 tokens"),
        ("a.txt", b"caf\xe9 au lait", r"a\.txt.*0xe9 at offset 3.*--encoding"),
        ("a.txt", b"PK\3\4\0\0", "binary"),
        ("a.csv", b"", "empty"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "Cannot read"),
        ("a.jsonl", b'{"text": "a"}\n{oops\n', "line 2"),
        ("a.jsonl", b'{"body": "a"}\n', "--text-column"),
        ("a.jsonl", b'{"text": 5}\n', "should be text"),
        ("a.csv", b"text\nan unquoted, comma\n", "line 2"),
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 3"),
        ("a.csv", b"My notes\nid,text\n1,a\n", "no column 'text'.*'my notes'.*first row"),
        ("a.csv", b"text,Text\na,b\n", "two columns named 'text'"),
        ("a.csv", b"id,a;b,text\n1,2,3\n", "no column 'text'.*'id,a', 'b,text'"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "not valid JSON.*line 2"),
        ("a.json", b'[{"text": "a"}, {"text": "b"', "not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', "item 2 has no 'text'"),
        ("a.json", b'{\n"text": "a"}\n{"text": "b"}', "one object on each line"),
        ("a.parquet", b"not parquet", "Parquet"),
    ],
)
def test_invalid_file_raises_short_error_and_writes_no_output(
    cli, tmp_path, name, content, expected
):
    (tmp_path / name).write_bytes(content)
    assert re.search(expected, cli.error(*TINY_TRAIN_ARGS, "--data", name))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_eval_rejects_multiple_sources(cli, book):
    assert "--data once" in cli.error("eval", "--data", book, "--data", "sample")


def test_directory_source_skips_run_outputs(cli, book):
    cli(*TINY_TRAIN_ARGS, "--data", ".", "--max-steps", 1)
    cli("inspect", "--prompt", "a cat")
    cli("plot", ".")
    assert read_documents(".") == read_documents(book)


def test_source_applies_encoding_and_separator(tmp_path, monkeypatch):
    monkeypatch.setattr(file_utils, "BLOCK_BYTES", 5)
    (tmp_path / "a.txt").write_bytes("café<|endoftext|>thé<|end".encode("latin-1"))
    assert read_documents(tmp_path / "a.txt", encoding="latin-1", separator="<|endoftext|>") == [
        "café",
        "thé<|end",
    ]


def test_token_cache_is_reused_until_stale_or_truncated(book, monkeypatch):
    first = load_tokens(Source(str(book)), get_small_bpe())
    with monkeypatch.context() as patch:
        patch.setattr(store, "encode_source", None)
        assert load_tokens(Source(str(book)), get_small_bpe()).digest == first.digest
    book.write_text(book.read_text(encoding="utf-8").replace("cat", "dog"), encoding="utf-8")
    second = load_tokens(Source(str(book)), get_small_bpe())
    expected, path = second.ids.tolist(), second.ids.filename
    assert second.digest != first.digest
    del second
    with open(path, "r+b") as file:
        file.truncate(100)
    assert load_tokens(Source(str(book)), get_small_bpe()).ids.tolist() == expected


def test_tokenizer_probe_is_stable_and_detects_changed_ids(monkeypatch):
    tokenizer = GPT2Tokenizer({"kind": "gpt2", "merges": "t h\nth e"})
    assert (
        compute_tokenizer_probe(tokenizer) == "195ef9653e3ac66fe0b4"
    )  # checkpoints store this value
    monkeypatch.setattr(tokenizer, "encode", lambda text: Tokenizer.encode(tokenizer, text.lower()))
    assert compute_tokenizer_probe(tokenizer) != "195ef9653e3ac66fe0b4"


def test_probe_text_is_restricted_to_the_vocabulary():
    from tokenizers import Tokenizer, models

    backend = Tokenizer(models.BPE({"a": 0, "b": 1}, [], unk_token="missing"))
    restricted_bpe = BPETokenizer({"kind": "bpe", "json": backend.to_str(), "eot_id": 1})
    for tokenizer, characters in (
        (CharTokenizer.train("a\u03a9"), "a\u03a9"),
        (restricted_bpe, "ab"),
    ):
        text = get_probe_text(tokenizer)
        assert set(text) == set(characters) and len(tokenizer.encode(text)) == len(text)
    assert get_probe_text(get_small_bpe()) == PROBE_TEXT
    assert compute_tokenizer_probe(CharTokenizer.train(""))


def test_token_cache_detects_monkeypatch_that_does_not_affect_the_probe(book, monkeypatch):
    source, tokenizer, encode_many = Source(str(book)), get_small_bpe(), BPETokenizer.encode_many
    probe = compute_tokenizer_probe(tokenizer)
    assert can_use_tiktoken(tokenizer, ["a river"])
    assert "river" in tokenizer.decode(load_tokens(source, tokenizer).ids)

    def encode_without_river(self, texts):
        return encode_many(self, [text.replace("river", "") for text in texts])

    monkeypatch.setattr(BPETokenizer, "encode_many", encode_without_river)
    assert compute_tokenizer_probe(tokenizer) == probe
    assert "river" not in tokenizer.decode(load_tokens(source, tokenizer).ids)


def test_token_cache_detects_edit_to_tokenizer_subclass(book, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for word in ("river", "quickly"):
        (tmp_path / "custom_tokenizer.py").write_text(
            "from tokenizer import BPETokenizer\n"
            "class Custom(BPETokenizer):\n"
            "    def encode_many(self, texts):\n"
            f"        return super().encode_many([text.replace({word!r}, '') for text in texts])\n"
        )
        importlib.invalidate_caches()
        tokenizer = importlib.import_module("custom_tokenizer").Custom(get_small_bpe().state)
        text = tokenizer.decode(load_tokens(Source(str(book)), tokenizer).ids)
        del sys.modules["custom_tokenizer"]
        assert ("river" in text, "quickly" in text) == (word != "river", word != "quickly")


def test_token_store_supports_vocab_size_over_65536(tmp_path):
    text = "".join(map(chr, range(0x20000, 0x20000 + 70_000)))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    source = Source(str(tmp_path / "a.txt"))
    assert load_tokens(source, get_tokenizer("char", [source])).ids[1:].tolist() == list(
        range(70_001)
    )


def test_validation_span_is_disjoint_from_training_tokens(book):
    corpus = load_corpus(Source(str(book)), None, get_small_bpe(), 16)
    all_ids = load_tokens(Source(str(book)), get_small_bpe()).ids
    train, start = (
        corpus.train[0 : len(corpus.train)].tolist(),
        (len(all_ids) - len(corpus.val)) // 2,
    )
    assert corpus.val.tolist() + train == np.roll(all_ids, -start).tolist()
    assert all(corpus.train[i : i + 17].tolist() == train[i : i + 17] for i in range(len(train)))


def test_each_epoch_is_a_new_permutation_of_all_windows():
    indices = [index for step in range(14) for _, index in get_step_indices(step, 3, 21, seed=1)]
    assert sorted(indices[:21]) == sorted(indices[21:]) == list(range(21))
    assert indices[:21] != indices[21:] and get_step_indices(0, 9, 21, 1) != get_step_indices(
        0, 9, 21, 2
    )


@pytest.mark.parametrize("seed", range(30))
def test_scoring_windows_score_every_token_once(seed):
    rng = random.Random(seed)
    tokens, context = np.arange(rng.randint(2, 90)), rng.randint(1, 20)
    batches = list(
        iterate_scoring_windows(tokens, context, rng.randint(1, context), rng.randint(1, 4))
    )
    assert [t for b in batches for t in b.targets[b.targets >= 0].tolist()] == tokens[1:].tolist()
    assert all((b.targets == b.ids + 1)[b.targets >= 0].all() for b in batches)


@pytest.fixture
def local_wikitext(tmp_path, monkeypatch):
    """A local dataset in the Hub's layout, which `datasets` loads like the real one."""
    import datasets
    import pyarrow.parquet

    directory, articles = tmp_path / "wiki_hub", {}
    directory.mkdir()
    for seed, split in enumerate(["train", "validation", "test"]):
        body = [f" {line}\n" for line in generate_prose(900, seed).splitlines()]
        article = [
            "",
            " = Title = \n",
            "",
            *body,
            "",
            " = = Section = = \n",
            "",
            " = Fake = \n",
            *body,
            "",
        ]
        articles[split] = "".join(row or " \n" for row in article)
        pyarrow.parquet.write_table(
            pyarrow.table({"text": article * 3}), directory / f"{split}.parquet"
        )
    (directory / "README.md").write_text("---\nconfigs:\n- config_name: wikitext-103-raw-v1\n---\n")
    for module in (sources, hub_datasets):
        monkeypatch.setattr(module, "WIKITEXT", (str(directory), "wikitext-103-raw-v1"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("LANGUR_GPT_CACHE", str(tmp_path / "cache"))
    return articles


def test_wikitext_is_rebuilt_into_articles_with_its_own_splits(cli, local_wikitext):
    assert read_documents("wikitext", split="test") == [local_wikitext["test"]] * 3
    result = cli.json(*TINY_TRAIN_ARGS, "--max-steps", 3)
    evaluation = cli.json(
        "eval", "--data", "wikitext", "--split", "validation", "--precision", "fp32"
    )
    assert result["data"] == "WikiText-103"
    assert evaluation["loss"] == pytest.approx(result["val_loss"], abs=1e-5)
    assert evaluation["tokens"] == 3 * (len(local_wikitext["validation"]) + 1)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(hub, "probe_repository", lambda *_: hub.HubUnreachable("No network."))
    monkeypatch.setattr(hub, "find_cached_model", lambda *_: None)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setenv("LANGUR_GPT_CACHE", str(tmp_path / "cache"))


def test_default_run_falls_back_to_sample_when_offline(cli, offline):
    result = cli.json("--max-steps", 2, "--device", "cpu")
    assert "sample" in result["data"] and "sample" in cli.err and len(result["samples"]) == 3
    assert "sample" in cli.json("inspect")["data"]


@pytest.mark.parametrize(
    "flags", ["--preset tiny", "--data wikitext", "--d-model 96", "--data a/b --tokenizer char"]
)
def test_run_with_explicit_flags_does_not_fall_back_to_sample(cli, offline, flags):
    assert "--data sample" in cli.error(*flags.split())


def test_existing_wikitext_run_does_not_fall_back_to_sample(cli, local_wikitext, request):
    cli(*TINY_TRAIN_ARGS, "--max-steps", 1)
    request.getfixturevalue("offline")
    assert "--data sample" in cli.error("--max-steps", 1)


def test_hub_probe_times_out(monkeypatch):
    monkeypatch.setattr(hub, "PROBE_TIMEOUT", 0.05)
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", lambda *_, **__: time.sleep(3))
    assert "timed out" in str(hub.probe_repository("a/b", "dataset"))
