import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from tests.reviews import write_imdb
from torchx_ops.data import TokenDataset, Vocabulary, basic_english, imdb, pad_batch
from torchx_ops.data.table import read_columns
from torchx_ops.errors import InputError


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("It's GREAT.<br /><br />Really?!", "it ' s great . really ? !"),
        ('a"b (c), d;e:f', "ab ( c ) , d e f"),
        ('ÉTÉ\u00a0x\x85y <br" />z <br/>', "été x y z <br/>"),
        ("", ""),
    ],
)
def test_basic_english(text, tokens):
    assert basic_english(text) == tokens.split()


def test_vocabulary_orders_by_count_then_text():
    vocabulary = Vocabulary.build([list("cbbaad"), list("ccee"), ["<unk>"] * 9], max_tokens=4)
    assert vocabulary.tokens == ["<unk>", "c", "a", "b"]
    assert vocabulary(list("bde")) == [3, 0, 0]


def test_batches():
    dataset = TokenDataset([[5, 6], [], [7]], [1, 0, 1])
    (batch,) = DataLoader(dataset, 3, collate_fn=pad_batch)
    assert [x.tolist() for x in batch] == [[[5, 6], [0, 0], [7, 0]], [2, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"a, b"\n2,"é\n""c"""\n3,\n',
        '\ufeffID; Text \r\n1;a, b\r\n;\r\n\r\n2;"é\n""c"""\r\n3;',
        'Reviews, 2026\n\ntext\tid\t\na, b\t1\n"é\n""c"""\t2\t\n\t3\n',
        'id, text\r1, "a, b"\r2, "é\n""c"""\r3,\r',
        'text\na, b\n\n"é\n""c"""\n""\n',
    ],
)
def test_csv_as_people_save_it(content, tmp_path):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read_columns(tmp_path / "a.csv", ["text"]) == [["a, b"], ['é\n"c"'], [""]]


def test_csv_cell_of_a_megabyte(tmp_path):
    (tmp_path / "a.csv").write_text("text\n" + "x" * 2**20)
    assert read_columns(tmp_path / "a.csv", ["text"]) == [["x" * 2**20]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"id,review\n1,a\n", "column named 'text'; it starts with 'id,review'"),
        (b"text,Text\na,b\n", "line 1: two columns"),
        (b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells, but the header has 2"),
        (b"id,text\n1\n", "line 2: 1 cells"),
        (b'text\na\n"b\nc\n', "line 3: .*quotes"),
        (b"text\na\ncaf\xe9\n", "line 3: not UTF-8"),
    ],
)
def test_csv_errors_name_the_cause(content, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_columns(tmp_path / "a.csv", ["text"])


@pytest.fixture
def folder(tmp_path):
    return write_imdb(tmp_path / "data/aclImdb", per_class=12)


def archive(folder, kind="gztar"):
    return Path(shutil.make_archive(folder.parents[1] / "imdb", kind, folder.parent, folder.name))


@pytest.mark.parametrize("kind", ["gztar", "tar", "zip"])
def test_archive_equals_folder(folder, kind):
    train, test = imdb.load(str(folder))
    assert train.labels == test.labels == [0] * 12 + [1] * 12
    assert train.texts[0] == (folder / "train/neg/0_5.txt").read_text("utf-8")
    assert imdb.load(str(archive(folder, kind))) == imdb.load(str(folder.parent)) == (train, test)


@pytest.mark.parametrize(
    "damage", [lambda x: x[: len(x) // 2], lambda x: x[:-8] + bytes(8), lambda x: b""]
)
def test_damaged_archive(folder, damage):
    path = archive(folder)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="undamaged"):
        imdb.load(str(path))


def test_missing_class(folder):
    shutil.rmtree(folder / "test/pos")
    with pytest.raises(InputError, match="no reviews in test/pos"):
        imdb.load(str(folder))


@pytest.fixture
def requests(folder, tmp_path, monkeypatch):
    """Serves the archive on loopback in place of the official one, and lists what is asked for."""
    path, asked = archive(folder), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(imdb, "URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
    monkeypatch.setattr(imdb, "SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield asked
    server.shutdown()
    server.server_close()


def test_downloads_once(folder, requests):
    assert imdb.load("imdb") == imdb.load("imdb") == imdb.load(str(folder))
    assert len(requests) == 1


@pytest.mark.parametrize(("name", "message"), [("SHA256", "invalid hash"), ("URL", "404")])
def test_failed_download_leaves_nothing(name, message, requests, tmp_path, monkeypatch):
    monkeypatch.setattr(imdb, name, getattr(imdb, name)[:-1] + "x")
    with pytest.raises(InputError, match=f"could not download.*{message}"):
        imdb.load("imdb")
    assert not list((tmp_path / "cache/torchx_ops").iterdir())


def test_sample_holds_out_a_fixed_fifth():
    train, test = imdb.load("imdb-sample")
    assert (len(train.texts), len(test.texts)) == (20_000, 5_000)
    assert sum(train.labels + test.labels) == 12_500 and 2400 < sum(test.labels) < 2600
    assert imdb.load("imdb-sample")[1] == test
