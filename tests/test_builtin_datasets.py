import gzip
import hashlib
import io
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
import scipy.io
from fault_injection import limit_file_size, run_in_subprocess
from PIL import Image
from platformdirs import user_cache_path
from torchvision import datasets

from oodlab.cli.error_handling import exit_on_user_error
from oodlab.data.builtin import downloads, readers
from oodlab.data.builtin.downloads import Archive
from oodlab.data.builtin.sources import SOURCES, get_default_data_directory, prepare_npz
from oodlab.errors import OodlabError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.server.files.get(self.path)
        if len(self.server.requests) <= self.server.failure_count:
            self.send_error(503)
            return
        if content is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.truncate_at])
        time.sleep(self.server.stall_seconds)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """Record pooch's delays between retries instead of sleeping."""
    delays = []
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=delays.append))
    return delays


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.truncate_at, server.stall_seconds = {}, [], None, 0
        server.failure_count = 0
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def serve_archives(server, monkeypatch):
    """Serve these contents in place of a set's archives, and return their URLs."""

    def serve_archives(key, *contents, port=server.server_port):
        archives = []
        for archive, content in zip(SOURCES[key].archives, contents, strict=True):
            path = urlsplit(archive.url)._replace(scheme="", netloc="").geturl()
            server.files[path] = content
            archives.append(Archive(f"http://127.0.0.1:{port}{path}", compute_md5(content)))
        monkeypatch.setitem(SOURCES, key, replace(SOURCES[key], archives=archives))
        return [archive.url for archive in archives]

    return serve_archives


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def create_noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def encode_image(pixels, format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()


def build_tar(files, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_zip(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def load_prepared_arrays(key, data_dir):
    path = prepare_npz(*key.split("/"), data_dir)
    assert path == data_dir / f"{key}.npz"
    with np.load(path, allow_pickle=False) as arrays:
        assert arrays["images"].dtype == np.uint8
        return dict(arrays)


def get_error_message(key, data_dir):
    with pytest.raises(OodlabError) as error_info:
        prepare_npz(*key.split("/"), data_dir)
    return str(error_info.value)


def list_file_names(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file() and path.name != ".lock")


ISUN_IMAGE = create_noise(32, 32, 3)
ISUN = build_tar({"iSUN/iSUN_patches/0.png": encode_image(ISUN_IMAGE)})


@pytest.mark.parametrize("split", ["train", "test"])
def test_mnist_order_is_preserved(split, serve_archives, tmp_path):
    images = create_noise(3, 28, 28)
    serve_archives(
        f"mnist/{split}",
        gzip.compress(struct.pack(">4i", 2051, 3, 28, 28) + images.tobytes()),
        gzip.compress(struct.pack(">2i", 2049, 3) + bytes([7, 2, 1])),
    )
    arrays = load_prepared_arrays(f"mnist/{split}", tmp_path)
    np.testing.assert_array_equal(arrays["images"], images)
    assert arrays["labels"].tolist() == [7, 2, 1]
    assert arrays["classes"].tolist() == list("0123456789")


@pytest.mark.parametrize(
    ("name", "directory", "batches", "meta", "prefix"),
    [
        ("cifar10", "cifar-10-batches-py", [*(f"data_batch_{n}" for n in "12345"), "test_batch"], "batches.meta", ""),
        ("cifar100", "cifar-100-python", ["train", "test"], "meta", "fine_"),
    ],
)
def test_cifar_splits_share_one_download(
    name, directory, batches, meta, prefix, serve_archives, server, tmp_path, monkeypatch
):
    images = create_noise(len(batches), 32, 32, 3)
    files = {
        batch: {"data": images[index].transpose(2, 0, 1).reshape(1, 3072), f"{prefix}labels": [index]}
        for index, batch in enumerate(batches)
    } | {meta: {f"{prefix}label_names": list("abcdef")}}
    archive = build_tar({f"{directory}/{file}": pickle.dumps(content) for file, content in files.items()})
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    serve_archives(f"{name}/train", archive)
    serve_archives(f"{name}/test", archive)

    train, test = load_prepared_arrays(f"{name}/train", tmp_path), load_prepared_arrays(f"{name}/test", tmp_path)

    np.testing.assert_array_equal(train["images"], images[:-1])
    np.testing.assert_array_equal(test["images"], images[-1:])
    assert [*train["labels"], *test["labels"]] == list(range(len(batches)))
    assert test["classes"].tolist() == list("abcdef")
    assert len(server.requests) == 1


def test_svhn_label_10_maps_to_0(serve_archives, tmp_path, monkeypatch):
    images, mat = create_noise(3, 32, 32, 3), io.BytesIO()
    scipy.io.savemat(mat, {"X": images.transpose(1, 2, 3, 0), "y": [[5], [10], [1]]})
    monkeypatch.setattr(datasets.svhn, "check_integrity", lambda path, _: path.endswith("test_32x32.mat"))
    serve_archives("svhn/test", mat.getvalue())
    arrays = load_prepared_arrays("svhn/test", tmp_path)
    np.testing.assert_array_equal(arrays["images"], images)
    assert arrays["labels"].tolist() == [5, 0, 1]


def test_omniglot_polarity_and_labels(serve_archives, tmp_path):
    characters = ["Greek/character01", "Greek/character02", "Latin/character01"]
    pixels = np.ones((3, 105, 105), bool)
    pixels[[0, 1, 2], [0, 1, 2]] = False
    files = {f"images_background/{name}/0394_01.png": encode_image(pixels[row]) for row, name in enumerate(characters)}
    serve_archives("omniglot/test", build_zip(files))
    arrays = load_prepared_arrays("omniglot/test", tmp_path)
    assert arrays["classes"].tolist() == characters
    np.testing.assert_array_equal(arrays["images"], 255 * pixels[arrays["labels"]])


def test_notmnist_sample_is_seeded_and_skips_corrupt_files(serve_archives, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_IMAGE_COUNT", 8)
    files = {f"notMNIST_small/{'AB'[n // 5]}/{n}.png": encode_image(np.full((28, 28), n, np.uint8)) for n in range(10)}
    files |= {"notMNIST_small/A/empty.png": b"", "notMNIST_small/B/cut.png": encode_image(create_noise(28, 28))[:200]}
    for directory, members in [("forward", files), ("backward", dict(reversed(files.items())))]:
        serve_archives("notmnist/test", build_zip(members))
        arrays = load_prepared_arrays("notmnist/test", tmp_path / directory)
        assert arrays["images"].shape == (8, 28, 28)
        assert arrays["images"][:, 0, 0].tolist() == [5, 4, 9, 2, 7, 1, 6, 8]
        assert "".join(arrays["classes"][arrays["labels"]]) == "BABABABB"


def test_tinyimagenet_reads_test_split_as_rgb(serve_archives, tmp_path):
    files = {
        "tiny-imagenet-200/test/images/test_0.JPEG": encode_image(np.full((64, 64), 90, np.uint8), "JPEG"),
        "tiny-imagenet-200/val/images/val_0.JPEG": encode_image(create_noise(64, 64, 3), "JPEG"),
        "tiny-imagenet-200/wnids.txt": b"n02124075",
    }
    serve_archives("tinyimagenet/test", build_zip(files))
    arrays = load_prepared_arrays("tinyimagenet/test", tmp_path)
    assert list(arrays) == ["images"]
    np.testing.assert_array_equal(arrays["images"], np.full((1, 64, 64, 3), 90))


def test_places_is_resized_with_antialiasing(serve_archives, tmp_path):
    stripes = np.tile(np.array([0, 255], np.uint8), (256, 128))
    serve_archives(
        "places/val", build_tar({"val_256/Places365_val_00000001.jpg": encode_image(stripes, "JPEG")}, mode="w")
    )
    images = load_prepared_arrays("places/val", tmp_path)["images"]
    assert images.shape == (1, 128, 128, 3)
    np.testing.assert_allclose(images[:, :, 1:-1], 127.5, atol=5)


def test_textures_are_center_cropped(serve_archives, tmp_path):
    wide = np.pad(np.full((300, 320), 200, np.uint8), ((0, 0), (160, 160)))
    files = {
        "dtd/images/banded/banded_0002.jpg": encode_image(wide, "JPEG"),
        "dtd/images/waffled/waffled_0003.jpg": encode_image(wide.T, "JPEG"),
        "dtd/images/waffled/.directory": b"[Dolphin]",
        "dtd/labels/test1.txt": b"banded/banded_0002.jpg",
    }
    serve_archives("textures/test", build_tar(files))
    arrays = load_prepared_arrays("textures/test", tmp_path)
    np.testing.assert_array_equal(arrays["images"], np.full((2, 64, 64, 3), 200))
    assert arrays["classes"].tolist() == ["banded", "waffled"]


@pytest.mark.parametrize(
    ("name", "member", "format", "border"),
    [
        ("isun", "iSUN/iSUN_patches/0.jpeg", "JPEG", 0),
        ("odin_tinyimagenet_crop", "Imagenet/test/0.png", "PNG", 2),
        ("odin_tinyimagenet_resize", "Imagenet_resize/Imagenet_resize/0.jpg", "JPEG", 0),
        ("odin_lsun_crop", "LSUN/test/0.png", "PNG", 2),
        ("odin_lsun_resize", "LSUN_resize/LSUN_resize/0.jpg", "JPEG", 0),
    ],
)
def test_odin_pixels_are_unchanged(name, member, format, border, serve_archives, tmp_path):
    file = encode_image(np.pad(create_noise(32, 32, 3), ((border, border), (border, border), (0, 0))), format)
    serve_archives(f"{name}/test", build_tar({member: file}))
    np.testing.assert_array_equal(
        load_prepared_arrays(f"{name}/test", tmp_path)["images"], [np.asarray(Image.open(io.BytesIO(file)))]
    )


def test_urls_and_checksums_match_torchvision():
    mnist, omniglot, places = datasets.MNIST, datasets.Omniglot, datasets.Places365
    svhn_url, _, svhn_md5 = datasets.SVHN.split_list["test"]
    places_file, places_md5 = places._IMAGES_META["val", True]
    assert {archive for source in SOURCES.values() for archive in source.archives} >= {
        *(Archive(mnist.mirrors[0] + file, checksum) for file, checksum in mnist.resources),
        *(Archive(cifar.url, cifar.tgz_md5) for cifar in (datasets.CIFAR10, datasets.CIFAR100)),
        Archive(svhn_url, svhn_md5),
        Archive(f"{omniglot.download_url_prefix}/images_background.zip", omniglot.zips_md5["images_background"]),
        Archive(places._BASE_URL + places_file, places_md5),
        Archive(datasets.DTD._URL, datasets.DTD._MD5),
    }


def test_prepared_file_needs_no_write_or_torchvision(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/test.npz").write_bytes(b"as it is")
    program = (
        "import pathlib, sys; from oodlab.data.builtin.sources import prepare_npz;"
        "print(prepare_npz('mine', 'test', pathlib.Path(sys.argv[1])).read_text(), 'torchvision' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "as it is False\n"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "test.npz"]


@pytest.mark.parametrize(
    ("inject_fault", "cause"),
    [
        (lambda server: server.files.clear(), "404 Client Error"),
        (lambda server: server.files.update(dict.fromkeys(server.files, b"other")), "does not match the known hash"),
        (lambda server: server.files.update(dict.fromkeys(server.files, b"\n<!DOCTYPE html>")), "is an HTML page"),
        (lambda server: vars(server).update(failure_count=99), "503 Server Error"),
        (lambda server: vars(server).update(truncate_at=100), "IncompleteRead"),
    ],
    ids=["missing", "altered", "html", "unavailable", "truncated"],
)
def test_failed_download_leaves_no_file(inject_fault, cause, serve_archives, server, tmp_path):
    [url] = serve_archives("isun/test", ISUN)
    inject_fault(server)
    message = get_error_message("isun/test", tmp_path)
    assert cause in message
    assert f"save {url} as {tmp_path / 'isun/iSUN.tar.gz'}" in message
    assert str(tmp_path / "isun/test.npz") in message
    assert list_file_names(tmp_path) == []


def test_transient_errors_are_retried_with_backoff(serve_archives, server, retry_delays, tmp_path):
    serve_archives("isun/test", ISUN)
    server.failure_count = 3
    np.testing.assert_array_equal(load_prepared_arrays("isun/test", tmp_path)["images"], [ISUN_IMAGE])
    assert retry_delays == [1, 2, 3]
    assert (tmp_path / "isun/iSUN.tar.gz").stat().st_mode == (tmp_path / "isun/test.npz").stat().st_mode


def test_stalled_download_times_out(serve_archives, server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.1)
    serve_archives("isun/test", ISUN)
    server.truncate_at, server.stall_seconds = 100, 5
    assert "timed out" in get_error_message("isun/test", tmp_path)
    assert list_file_names(tmp_path) == []


def test_connection_error_lists_all_archives(serve_archives, tmp_path):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        urls = serve_archives("mnist/test", b"images", b"labels", port=closed_socket.getsockname()[1])
        message = get_error_message("mnist/test", tmp_path)
    assert "refused" in message
    assert all(url in message for url in urls)
    assert list_file_names(tmp_path) == []


def test_manual_archive_is_verified_offline(serve_archives, server, tmp_path):
    serve_archives("isun/test", ISUN)
    archive = tmp_path / "isun/iSUN.tar.gz"
    archive.parent.mkdir()

    archive.write_bytes(ISUN[:100])
    assert f"{archive} has the wrong checksum" in get_error_message("isun/test", tmp_path)
    assert archive.read_bytes() == ISUN[:100]

    archive.write_bytes(b"<html>Sign in</html>")
    assert f"{archive} is an HTML page" in get_error_message("isun/test", tmp_path)

    archive.write_bytes(ISUN)
    np.testing.assert_array_equal(load_prepared_arrays("isun/test", tmp_path)["images"], [ISUN_IMAGE])
    assert server.requests == []


def test_concurrent_threads_download_once(serve_archives, server, tmp_path):
    serve_archives("isun/test", ISUN)
    with ThreadPoolExecutor() as pool:
        for arrays in pool.map(load_prepared_arrays, ["isun/test"] * 2, [tmp_path] * 2):
            np.testing.assert_array_equal(arrays["images"], [ISUN_IMAGE])
    assert len(server.requests) == 1
    assert list_file_names(tmp_path) == ["iSUN.tar.gz", "test.npz"]


def prepare_isun(source, data_dir):
    SOURCES["isun/test"] = source
    with exit_on_user_error():
        prepare_npz("isun", "test", data_dir)


def test_concurrent_processes_download_once(serve_archives, server, tmp_path):
    serve_archives("isun/test", ISUN)
    with ThreadPoolExecutor() as pool:
        results = pool.map(run_in_subprocess, [partial(prepare_isun, SOURCES["isun/test"], tmp_path)] * 2)
    assert [result.code for result in results] == [0, 0] and len(server.requests) == 1


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "disk full"])
def test_interrupted_write_leaves_no_partial_file(serve_archives, tmp_path, kill):
    serve_archives("isun/test", ISUN)
    prepare = partial(prepare_isun, SOURCES["isun/test"], tmp_path)
    for name, size in zip(("iSUN.tar.gz", "test.npz"), np.random.default_rng(0).integers(1, 3000, 2), strict=True):
        target = tmp_path / "isun" / name
        directory, suffix = (target.parent, ".npz") if name == "test.npz" else (target.with_name(".download"), "")
        result = run_in_subprocess(prepare, partial(limit_file_size, directory, suffix, size, kill))
        assert result.code == -signal.SIGXFSZ if kill else "File too large" in result.printed
        assert not target.exists()
    np.testing.assert_array_equal(load_prepared_arrays("isun/test", tmp_path)["images"], [ISUN_IMAGE])
    assert list_file_names(tmp_path) == ["iSUN.tar.gz", "test.npz"]


def test_archive_path_traversal_is_rejected(serve_archives, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    serve_archives("cifar10/test", build_tar({"../escaped": b""}))
    assert "outside the destination" in get_error_message("cifar10/test", tmp_path)
    assert list_file_names(tmp_path) == ["cifar-10-python.tar.gz"]


def test_invalid_data_directory_is_reported(serve_archives, tmp_path):
    serve_archives("isun/test", ISUN)
    (tmp_path / "file").touch()
    assert f"Not a directory: '{tmp_path / 'file/isun'}'" in get_error_message("isun/test", tmp_path / "file")


def test_unknown_dataset_error_lists_choices(tmp_path):
    message = get_error_message("svhn/train", tmp_path)
    assert "svhn/train is not a built-in set" in message
    assert "svhn/test" in message
    assert list(tmp_path.iterdir()) == []


def test_default_data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("OODLAB_DATA_DIR", str(tmp_path))
    assert get_default_data_directory() == tmp_path
    monkeypatch.delenv("OODLAB_DATA_DIR")
    assert get_default_data_directory() == user_cache_path("oodlab")
