"""A hub on loopback, which serves folders."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest

COMMITS = {"main": "a" * 40, "old": "b" * 40}
TOKEN = "hf_secret"


class Hub(BaseHTTPRequestHandler):
    """Serves `root/OWNER/NAME/BRANCH`, to those who have the token."""

    def do_GET(self):
        parts = unquote(urlparse(self.path).path).strip("/").removeprefix("api/models/").split("/")
        (owner, name, kind, revision), rest = parts[:4], parts[4:]
        branch = next((b for b, commit in COMMITS.items() if revision in (b, commit)), "")
        folder = self.server.root / owner / name / branch
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        files = {
            str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()
        }
        oids = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if kind == "revision":
            info = {
                "id": f"{owner}/{name}",
                "sha": COMMITS[branch],
                "siblings": [{"rfilename": x} for x in files],
            }
            return self.answer(200, json.dumps(info).encode())
        if kind == "tree":
            tree = [
                {"type": "file", "path": x, "size": len(files[x]), "oid": oids[x]} for x in files
            ]
            return self.answer(200, json.dumps(tree).encode())
        headers = {"X-Repo-Commit": COMMITS[branch]}
        if (path := "/".join(rest)) not in files:
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(path)
        return self.answer(200, files[path], headers | {"ETag": oids[path]})

    do_HEAD = do_GET

    def answer(self, code, body, headers=()):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.fetched = tmp_path / "hub", set()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
        huggingface_hub.close_session()
