"""A small archive in CIFAR-100's format, served on loopback in place of the real one."""

import hashlib
import io
import pickle
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision.datasets import CIFAR100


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
def cifar_download(monkeypatch, tmp_path):
    files, buffer = cifar_files(), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(f"cifar-100-python/{name}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    state = SimpleNamespace(root=tmp_path / "cifar", body=buffer.getvalue(), requests=0)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(state.body)))
            self.end_headers()

        def do_GET(self):
            state.requests += 1
            self.do_HEAD()
            self.wfile.write(state.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        monkeypatch.setattr(CIFAR100, "tgz_md5", md5(state.body))
        monkeypatch.setattr(CIFAR100, "train_list", [["train", md5(files["train"])]])
        monkeypatch.setattr(CIFAR100, "test_list", [["test", md5(files["test"])]])
        monkeypatch.setitem(CIFAR100.meta, "md5", md5(files["meta"]))
        yield state
        server.shutdown()
