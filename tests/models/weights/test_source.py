"""Hub names, against a stand-in for the hub on loopback."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from harness.config.compose import compose
from harness.config.job import JobConfig
from harness.errors import InputError
from harness.models.weights.source import find_model
from harness.placement import Placement
from tests.language_models import write_model

CPU = Placement(device="cpu", reason="test", devices=1, processes=1)


def use_hub(monkeypatch, port, cache):
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files, requests = tmp_path / "published", []
    write_model(files, form="bin", shards=2)
    commit = hashlib.sha1(bytes(tmp_path)).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = files / self.path.rpartition("/")[2]
            requests.append((self.command, path.name))
            found = self.path.startswith("/some/model/resolve/") and path.is_file()
            body = path.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_hub(monkeypatch, server.server_port, tmp_path / "cache")
        yield SimpleNamespace(files=files, requests=requests)
        server.shutdown()


@pytest.fixture
def config():
    return compose("config", JobConfig, ["recipe=gptj", "recipe.model=some/model", "serve.port=0"])


def test_the_preflight_counts_the_download_and_fetches_no_weight(hub, config):
    wanted = [*hub.files.glob("*.bin"), hub.files / "tokenizer.json"]
    needs, findings = config.recipe.needs(config, CPU), config.recipe.check(config, CPU)
    assert list(needs.disk_bytes.values()) == [sum(path.stat().st_size for path in wanted)]
    assert {finding.status for finding in findings} == {"ok"}
    fetched = {name for method, name in hub.requests if method == "GET"}
    assert fetched == {"config.json", "pytorch_model.bin.index.json"}


def test_a_download_shows_progress_and_then_needs_no_network(hub, config):
    said = []
    prepared = config.recipe.prepare(config, said.append)
    assert "Downloading some/model (3 files" in said[0]
    assert "3 of 3: pytorch_model-00002-of-00002.bin" in said[-1]
    hub.requests.clear()
    assert config.recipe.needs(config, CPU).disk_bytes == {}
    assert config.recipe.prepare(config, pytest.fail) == prepared
    assert hub.requests == []


def test_a_tensor_missing_from_the_index_is_found_before_the_download(hub, config):
    index = hub.files / "pytorch_model.bin.index.json"
    index.write_text(index.read_text().replace("lm_head.bias", "other"))
    (failed,) = [found for found in config.recipe.check(config, CPU) if found.status == "fail"]
    assert failed.id == "recipe.files"
    assert "lm_head.bias" in failed.found


def test_a_model_without_a_tokenizer_is_refused(hub):
    (hub.files / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"some/model has no tokenizer\.json"):
        find_model("some/model").to_download()


def test_an_unknown_name_is_refused(hub):
    with pytest.raises(InputError, match=r"some/other is not a folder, .* \(HTTP 404\)"):
        find_model("some/other")


def test_a_path_is_never_sent_to_the_hub(hub):
    for path in ("./model", "/no/model", "~/no-such-model", "a/b/c"):
        with pytest.raises(InputError, match="There is no folder"):
            find_model(path)
    with pytest.raises(InputError, match="is a file"):
        find_model(str(hub.files / "config.json"))
    assert hub.requests == []


def test_a_hub_that_cannot_be_reached_is_reported(monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, closed.getsockname()[1], tmp_path)
        with pytest.raises(InputError, match=r"cannot be fetched from the hub: .*refused"):
            find_model("some/model")
