"""Small archives, served on loopback in place of the real ones."""

import hashlib
import io
import pickle
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision.datasets import CIFAR100

from avl_prompts.data.datasets import ARCHIVES


def cifar_files():
    """Every image of class c has red c, green 100 and blue 200."""

    def split(per_class):
        labels = list(range(100)) * per_class
        colours = np.array([[label, 100, 200] for label in labels], dtype=np.uint8)
        return pickle.dumps({"data": colours.repeat(32 * 32, axis=1), "fine_labels": labels})

    names = [f"class{label:02}" for label in range(100)]
    return {"train": split(2), "test": split(1), "meta": pickle.dumps({"fine_label_names": names})}


def md5(data):
    return hashlib.md5(data).hexdigest()


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """`serve(name, body)` makes `body` the archive of a named dataset."""
    state = SimpleNamespace(root=tmp_path / "downloads", body=b"", requests=0, length=None)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(state.length or len(state.body)))
            self.end_headers()

        def do_GET(self):
            state.requests += 1
            self.do_HEAD()
            self.wfile.write(state.body)

        def log_message(self, *arguments):
            pass

    def serve(name, body):
        file = ARCHIVES[name].url.rpartition("/")[2]
        url, state.body = f"http://127.0.0.1:{server.server_port}/{file}", body
        monkeypatch.setitem(ARCHIVES, name, replace(ARCHIVES[name], url=url, md5=md5(body)))
        return state

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield serve
        server.shutdown()


@pytest.fixture
def cifar_download(monkeypatch, serve):
    files, buffer = cifar_files(), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(f"cifar-100-python/{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    monkeypatch.setattr(CIFAR100, "train_list", [["train", md5(files["train"])]])
    monkeypatch.setattr(CIFAR100, "test_list", [["test", md5(files["test"])]])
    monkeypatch.setitem(CIFAR100.meta, "md5", md5(files["meta"]))
    state = serve("cifar100", buffer.getvalue())
    monkeypatch.setattr(CIFAR100, "url", ARCHIVES["cifar100"].url)  # For Avalanche's own loader.
    monkeypatch.setattr(CIFAR100, "tgz_md5", ARCHIVES["cifar100"].md5)
    return state
