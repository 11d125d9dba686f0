"""Models and bundles on a hub: revisions, subfolders and tokens."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest

import accel
from tests import tiny, zoo
from tests.commands.running import in_process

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


def test_a_revision_a_subfolder_and_a_token_reach_the_model_and_its_bundle(hub, tmp_path):
    for seed, place in enumerate(("main/small", "old/small", "old")):
        tiny.save(tiny.model(seed=seed), hub.root / "me/model" / place)
    options, ids = {"revision": "old", "subfolder": "small", "token": TOKEN}, tiny.ids(1, 20)
    expected = tiny.plain(hub.root / "me/model/old/small")(ids).logits
    assert tiny.error(accel.load("me/model", device="cpu", **options)(ids).logits, expected) < 2e-5
    assert all(path.startswith("small/") for path in hub.fetched)
    with pytest.raises(accel.AccelError, match="hf auth login"):
        accel.load("me/other", token="hf_wrong")

    bundle = hub.root / "me/bundle/main"
    accel.compress("me/model", bundle, kv="int8", kv_transform="hadamard", **options)
    assert TOKEN not in (bundle / "accel.json").read_text()
    model = accel.load("me/bundle", token=TOKEN, device="cpu")
    assert accel.new_cache(model).identity.kv.kv == "int8"
    assert tiny.error(model(ids).logits, expected) < 0.02


def test_a_local_subfolder_is_read(tmp_path):
    tiny.save(tiny.model(), tmp_path / "small")
    assert accel.load(tmp_path, subfolder="small", device="cpu").name_or_path == str(
        tmp_path / "small"
    )


def test_doctor_and_a_refusal_fetch_no_weights(hub, capsys):
    tiny.save(zoo.model("gemma4_text"), hub.root / "me/gemma/main")
    tiny.save(zoo.model("doge"), hub.root / "me/doge/main")
    result = in_process(capsys, "accel", "doctor", "me/gemma", "--token", TOKEN, "--json")
    findings = {row["part"]: (row["state"], row["detail"]) for row in json.loads(result.out)}
    assert findings["layers 1"] == ("quantized", "full attention, 4 query heads, 2 KV heads of 512")
    assert findings["layers 2-3"][0] == "shared"
    assert findings["int4 cache"][1].startswith(f"{2 * 2 * (256 + 2):,} bytes per token")
    assert (findings["eviction"][0], findings["key scan"][0]) == ("ok", "unavailable")
    in_process(capsys, "accel", "doctor", "me/doge", "--token", TOKEN).assert_one_line(
        "mask of its own"
    )
    with pytest.raises(accel.AccelError, match="'doge' model is not supported"):
        accel.load("me/doge", token=TOKEN)
    assert hub.fetched == {"config.json"}
