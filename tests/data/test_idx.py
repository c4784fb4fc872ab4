import gzip
import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from cfl.data import image_sets
from cfl.data.idx import read_idx
from cfl.data.image_sets import FILES, load_image_set
from cfl.errors import CflError
from tests.commands.localize.idx_files import idx_bytes, write_images

LABELS = b"\x00\x00\x08\x01\x00\x00\x00\x03\x07\x00\x09"
DEBIAN = Path("/usr/share/datasets")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["labels", "labels.gz"])
def test_reads_literal_bytes_whatever_the_file_is_called(tmp_path, pack, name):
    (tmp_path / name).write_bytes(pack(LABELS))
    assert read_idx(tmp_path / name, 1).tolist() == [7, 0, 9]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "does not start as"),
        (b"<html>Not found</html>", "does not start as"),
        (b"\x00\x00\x0d" + LABELS[3:], "does not start as"),
        (LABELS[:-1], "holds only 2"),
        (LABELS + b"\x01", "holds more"),
        (LABELS[:4] + b"\xff\xff\xff\xff", "limit is 2 GiB"),
        (gzip.compress(LABELS, mtime=0)[:-8] + bytes(8), "cannot be unpacked"),
    ],
)
def test_a_damaged_file_is_named_with_the_reason(tmp_path, content, reason):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(CflError, match=f"labels is damaged.*{reason}"):
        read_idx(tmp_path / "labels", 1)


@pytest.mark.parametrize("whole", [LABELS, gzip.compress(LABELS, mtime=0)])
def test_a_file_cut_anywhere_is_refused(tmp_path, whole):
    for length in range(len(whole)):
        (tmp_path / "labels").write_bytes(whole[:length])
        with pytest.raises(CflError, match="damaged"):
            read_idx(tmp_path / "labels", 1)


@pytest.mark.parametrize(
    ("stem", "array", "message"),
    [
        (FILES[1], np.zeros(199, np.uint8), "200 images but .* 199 labels"),
        (FILES[1], np.full(200, 10, np.uint8), "example 0 has label 10"),
        (FILES[2], np.zeros((60, 32, 32), np.uint8), "32 × 32"),
        (FILES[2], np.zeros((0, 28, 28), np.uint8), "no images"),
    ],
)
def test_files_that_do_not_fit_together_are_refused(tmp_path, stem, array, message):
    (write_images(tmp_path) / "mnist" / stem).write_bytes(idx_bytes(array))
    with pytest.raises(CflError, match=message):
        load_image_set(tmp_path, "mnist", download=False)


def test_real_mnist_has_the_published_statistics(real_data, caplog):
    train, test = load_image_set(real_data, "mnist", download=False)
    assert np.bincount(train.labels).tolist() == [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]
    assert train.images.mean() / 255 == pytest.approx(0.1307, abs=5e-5)
    assert test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert not caplog.records


@pytest.mark.skipif(not (DEBIAN / "fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_fashion_mnist_loads_without_a_warning(caplog):
    train, test = load_image_set(DEBIAN, "fashion-mnist", download=False)
    assert np.bincount(train.labels).tolist() == [6000] * 10
    assert test.images.shape == (10_000, 28, 28)
    assert not caplog.records


def test_a_full_sized_file_with_other_content_gets_a_warning(tmp_path, caplog):
    load_image_set(write_images(tmp_path, test=10_000), "mnist", download=False)
    assert "t10k-images-idx3-ubyte.gz differs from the published mnist" in caplog.text


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """A loopback server as MNIST's only source: /good/ is sound, /bad/ is not, and /gone/ is missing."""
    served, requests = tmp_path / "served", []
    write_images(served / "good")
    write_images(served / "bad", seed=1)

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    md5 = tuple(
        hashlib.md5((served / "good/mnist" / f"{stem}.gz").read_bytes()).hexdigest() for stem in FILES
    )
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def use(*names):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{name}/mnist/" for name in names)
        monkeypatch.setitem(
            image_sets.SOURCES, "mnist", replace(image_sets.SOURCES["mnist"], mirrors=urls, md5=md5)
        )
        return requests

    yield use
    server.shutdown()
    server.server_close()


def test_downloads_once_from_the_first_mirror_with_the_right_checksum(tmp_path, mirrors):
    requests = mirrors("gone", "bad", "good")
    train, _ = load_image_set(tmp_path / "root", "mnist")
    assert np.array_equal(train.images, load_image_set(tmp_path / "served/good", "mnist")[0].images)
    requests.clear()
    (tmp_path / "root/mnist" / f"{FILES[3]}.gz").unlink()
    load_image_set(tmp_path / "root", "mnist")
    assert {Path(path).name for path in requests} == {f"{FILES[3]}.gz"}


def test_a_failed_download_says_which_files_to_put_where_and_keeps_nothing(tmp_path, mirrors):
    mirrors("gone", "bad")
    with pytest.raises(CflError) as error:
        load_image_set(tmp_path / "root", "mnist")
    for part in (str(tmp_path / "root/mnist"), *FILES, "404", "wrong checksum", "--data.root"):
        assert part in str(error.value)
    assert not list((tmp_path / "root/mnist").glob("*ubyte*"))


def test_download_can_be_turned_off(tmp_path, mirrors):
    requests = mirrors("good")
    with pytest.raises(CflError, match="download is false"):
        load_image_set(tmp_path / "root", "mnist", download=False)
    assert not requests
