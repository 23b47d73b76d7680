"""The hub's own client, in a process of its own, against a mock hub on the loopback."""

import hashlib
import json
import multiprocessing
import os
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from safetensors.numpy import save

import tiny
from castref_engine.checkpoint.castfile import write_cast_file
from castref_engine.checkpoint.sources import open_checkpoint
from castref_engine.errors import CastrefError

UP = "model.layers.1.mlp.up_proj"
# Run by name in the client's process, which cannot import this file.
OPEN = "__import__('castref_engine.checkpoint.sources', fromlist=['']).open_checkpoint({!r}).read_float('layers.1.up')"
WITHOUT_PATHS = "__import__('castref.quality', fromlist=['']).without_paths({{'teacher': {{'name': {!r}}}}})['teacher']"


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The server's ``repos`` maps a name and a revision to files, and ``sent`` lists those that were downloaded."""

    def do_GET(self):
        words = [unquote(word) for word in urlsplit(self.path).path.split("/")[1:]]
        is_api = words[0] == "api"
        owner, name, verb, revision, *file = [*words[2:], "revision", "main"][:4] if is_api else words
        repo = f"{owner}/{name}"
        if self.server.silent and self.server.silent in self.path:
            return self.rfile.read()  # until the client hangs up
        if self.server.closed:
            return self.answer(403)
        if repo not in self.server.repos:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commits = {sha(f"{repo}{each}".encode()): files for each, files in self.server.repos[repo].items()}
        commit = revision if revision in commits else sha(f"{repo}{revision}".encode())
        if (files := commits.get(commit)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            tree = [{"type": "file", "path": path, "size": len(data), "oid": sha(data)} for path, data in files.items()]
            return self.answer(200, body=json.dumps(tree).encode())
        if is_api:
            about = {"id": repo, "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self.answer(200, body=json.dumps(about).encode())
        if name == "gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        data = files["/".join(file)]
        self.server.sent += ["/".join(file)] * (self.command == "GET")
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{sha(data)}"'}, data)

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def model_files(seed):
    tensors = tiny.hf_tensors(seed)
    shard_of = {name: f"part[{index % 2}].safetensors" for index, name in enumerate(tensors)}
    files = {shard: save({n: tensors[n] for n in tensors if shard_of[n] == shard}) for shard in shard_of.values()}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()
    return files | {"config.json": json.dumps(tiny.HF_CONFIG).encode(), "chat_template.jinja": b"hello"}


@pytest.fixture(scope="module")
def hub(tmp_path_factory, folder, has_links):
    home = tmp_path_factory.mktemp("hub")
    write_cast_file(home / "cast", open_checkpoint(folder))
    cast, extras = (home / "cast").read_bytes(), {"model-old.safetensors": b"?", "original/params.json": b"?"}
    about = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "base_model_name_or_path": "a/base", "revision": "refs/pr/1"}
    shapes = {"A": (1, 24), "B": (50, 1)}
    matrices = {f"base_model.model.{UP}.lora_{key}.weight": np.ones(shapes[key], np.float32) for key in shapes}
    adapter = {"adapter_config.json": json.dumps(about).encode(), "adapter_model.safetensors": save(matrices)}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.home, server.sent, server.closed, server.silent = home, [], False, None
        server.has_links = has_links
        server.repos = {
            "a/base": {"main": model_files(0) | extras, "refs/pr/1": model_files(1)},
            "a/fresh": {"main": model_files(2) | extras},
            "a/partial": {"main": model_files(3)},
            "a/gated": {"main": model_files(0)},
            "a/cast": {"main": {"README.md": b"?", "config.json": b"{}", "int4.safetensors": cast}},
            "a/casts": {"main": {"x/one.safetensors": cast, "two.safetensors": b"?"}},
            "a/lora": {"main": adapter},
            "a/pickle": {"main": {"config.json": b"{}", "pytorch_model.bin": b"?"}},
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def client_of(hub, offline, **settings):
    """A function from a hub id to one of its matrices. The client reads its settings once, as it is imported."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(hub.home), "no_proxy": "*"}
    environment |= {"HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    environment |= {"HF_HUB_DISABLE_SYMLINKS": str(int(not hub.has_links))} | settings  # its own check trusts Wine
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment, clear=True):
            pool.submit(warnings.filterwarnings, "error", "the hub did not").result()
        yield lambda source, code=OPEN: pool.submit(eval, code.format(source)).result()


@pytest.fixture(scope="module")
def fetch(hub):
    with client_of(hub, offline=False) as fetch:
        yield fetch


@pytest.mark.parametrize(
    ("source", "seed", "added"),
    [
        ("a/base", 0, 0),
        ("a/base@refs/pr/1", 1, 0),
        ("a/cast", 0, 0),
        ("a/casts@main:x/one.safetensors", 0, 0),
        ("a/lora", 1, 2),
    ],
)
def test_a_hub_id_gives_its_model(fetch, source, seed, added):
    assert np.array_equal(fetch(source), tiny.hf_tensors(seed)[f"{UP}.weight"] + added)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a/gated", "a/gated is gated; ask for access at http://127.0.0.1:.*/a/gated, then log in"),
        ("a/none", "neither a local path nor a model on the hub; check the name"),
        ("a/base@v9", "has no revision v9"),
        ("a/casts", "name a cast file among a/casts:x/one.safetensors, a/casts:two.safetensors"),
        ("a/casts:three.safetensors", "has no file three.safetensors; it has x/one"),
        ("a/pickle", "a/pickle/pytorch_model.bin is a pickle"),
    ],
)
def test_what_the_hub_cannot_give_gets_its_cure(fetch, source, message):
    with pytest.raises(CastrefError, match=message):
        fetch(source)


def test_only_what_is_read_is_downloaded_and_it_then_serves_offline(hub, fetch, monkeypatch):
    hub.sent.clear()
    expected, cast = fetch("a/fresh"), fetch("a/cast")
    assert set(hub.sent) - {"int4.safetensors"} == set(model_files(2))
    monkeypatch.setattr(hub, "closed", True)
    with pytest.raises(UserWarning, match="the copy in the cache is used"):
        fetch("a/fresh")
    with pytest.raises(CastrefError, match=r"did not supply it .*; check the network"):
        fetch("a/other")
    with client_of(hub, offline=True) as offline:
        assert np.array_equal(offline("a/fresh"), expected)
        assert np.array_equal(offline("a/cast"), cast)
        with pytest.raises(CastrefError, match="unset HF_HUB_OFFLINE"):
            offline("a/other")


def test_a_hub_that_does_not_answer_gives_way_to_the_cache(hub, fetch, monkeypatch):
    fetch("a/base")
    monkeypatch.setattr(hub, "silent", "/a/")
    with client_of(hub, offline=False, HF_HUB_ETAG_TIMEOUT="1") as impatient:
        with pytest.raises(UserWarning, match=r"timed out.*, so the copy in the cache is used"):
            impatient("a/base")
        with pytest.raises(CastrefError, match=r"did not supply it .*timed out"):
            impatient("a/other")


def test_an_older_teacher_s_name_is_a_hub_id_only_if_its_model_is_whole_in_the_cache(hub, fetch, monkeypatch):
    for name in ("a/partial", "a/lora", "a/cast"):
        fetch(name)
    monkeypatch.setattr(hub, "silent", "/")  # so that any use of the network would show
    for name in ("a/partial", "a/lora", "a/cast"):
        assert fetch(name, WITHOUT_PATHS) == {"hub_id": name}
    next(hub.home.glob("hub/models--a--partial/snapshots/*/part*")).unlink()
    for name in ("a/partial", "a/cast@v9", "models/base", "a/b--c", "/a/cast"):
        assert fetch(name, WITHOUT_PATHS) == {}
