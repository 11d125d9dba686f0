"""The model cards and licence files of packed bundles and exports."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import accel
from accel.io import staging
from accel.io.bundle import Bundle
from tests import tiny
from tests.exporting import models
from tests.exporting.models import PLAIN, config_of, llama, pack
from tests.hub import COMMITS, TOKEN
from tests.hub import hub as hub

pytestmark = pytest.mark.filterwarnings("ignore:.*ruins this model")
FIELDS = {"license": "other", "license_name": "my-terms", "license_link": "LICENSE.md"}
FILES = {"LICENSE.md": "Terms", "Notice": "Credits", "USE_POLICY.md": "Rules"}
FILES |= {"MODEL_LICENSE": "More terms", "Licence.MIT": "Those of the code"}


def licensed(folder, fields=FIELDS, files=FILES):
    (folder / "README.md").write_text(f"---\n{json.dumps(fields)}\n---\nThe base model's card")
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def assert_licensed(folder):
    assert FIELDS.items() <= card_of(folder).data.to_dict().items()
    assert {name: (folder / name).read_text() for name in FILES} == FILES


def test_a_hub_models_card_and_licence_reach_its_bundle_and_its_export(hub, tmp_path):
    tiny.save(llama(), hub.root / "me/my_model/main/small")
    others = ("license_check.py", "terms_glossary.txt", "notices-to-customers.md")
    licensed(hub.root / "me/my_model/main", files=FILES | dict.fromkeys(others, "No licence"))
    bundle, out = hub.root / "me/packed/main", tmp_path / "out"
    accel.compress("me/my_model", bundle, subfolder="small", token=TOKEN, **PLAIN)
    accel.export("me/packed", out, token=TOKEN)
    kl = config_of(bundle)["quantization_config"]["kl"]["all"]
    for folder, usage in ((bundle, "accel.load(MODEL)"), (out, "vllm serve MODEL")):
        assert_licensed(folder)
        card = card_of(folder)
        assert (card.data.base_model, card.data.base_model_relation) == ("me/my_model", "quantized")
        assert {"accel", "int4"} <= set(card.data.tags)
        for fact in (COMMITS["main"][:12], "`weights=int4`", f"{kl:.4f}", "built-in probe", usage):
            assert fact in card.text
        size = float(re.search(r"Size \| ([\d.]+) kB", card.text)[1])
        assert size == pytest.approx((folder / "model.safetensors").stat().st_size / 1e3, rel=0.03)
        assert TOKEN not in str(card)
        assert not any((folder / name).exists() for name in others)

    # A bundle from before the cards has no licence of its own.
    for name in ("README.md", *FILES):
        (bundle / name).unlink()
    assert_licensed(accel.export(bundle, tmp_path / "older", token=TOKEN))
    shutil.rmtree(tmp_path / "cache")
    [note] = models.export(bundle, tmp_path / "refused", token="hf_wrong")
    assert "licence could not be fetched" in note
    assert "could not all be read" in card_of(tmp_path / "refused").text


def test_the_cards_python_loads_the_model(int4):
    [code] = re.findall(r"```python\n(.*?)```", card_of(int4).text, re.DOTALL)
    exec(code, names := {"MODEL": str(int4)})
    inputs = names["tokenizer"]("Hello", return_tensors="pt")
    assert names["model"].generate(**inputs, max_new_tokens=1).shape == (1, 6)
    assert "No licence file came with it" in card_of(int4).text


@pytest.mark.slow
def test_private_data_is_not_named_and_stays_private(tmp_path):
    (data := tmp_path / "secret-notes.txt").write_text(Path(staging.__file__).read_text())
    source = tiny.save(llama(), tmp_path / "secret-project/source")
    for path in (source / "config.json", source / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"_name_or_path": str(source)}))
    options = PLAIN | {"calibration_tokens": 512, "data": data, "kv": "int4"}
    bundle = accel.compress(source, tmp_path / "bundle", **options)
    assert Bundle.open(bundle).find_base().folder == source
    models.export(bundle, out := tmp_path / "out")
    assert not [path for path in (out, *out.iterdir()) if path.stat().st_mode & 0o077]
    for path in (*bundle.iterdir(), *out.iterdir()):
        assert b"secret" not in path.read_bytes(), path
    assert "text that its publisher chose" in card_of(out).text
    assert card_of(out).data.base_model is None


@pytest.mark.slow
def test_a_low_rank_bundle_has_a_card_and_no_export(tmp_path):
    bundle = pack(llama(), tmp_path, weights=None, low_rank=0.9, calibration_tokens=512)
    entries = config_of(bundle)["quantization_config"]["modules"].values()
    ranks = [entry["inputs"] for entry in entries if "right" in entry]
    factors = f"{len(ranks)} matrices are two factors each, at ranks {min(ranks)} to {max(ranks)}"
    for fact in ("`low_rank=0.9`", factors, "held out of calibration"):
        assert fact in card_of(bundle).text
    with pytest.raises(accel.AccelError, match="without low_rank"):
        accel.export(bundle, tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("---\nlicense: mit\n---\nCafé".encode("cp1252"), "it is not UTF-8"),
        (b"---\nlicense: [mit\n---\n", "while parsing"),
    ],
)
def test_a_card_that_cannot_be_read_is_announced(bundle, tmp_path, content, reason):
    (licensed(bundle) / "README.md").write_bytes(content)
    [note] = models.export(bundle, out := tmp_path / "out")
    assert re.search(f"README.md could not be read.*{reason}", note)
    assert "could not all be read" in card_of(out).text
    assert (out / "LICENSE.md").read_text() == FILES["LICENSE.md"]


def test_a_card_as_an_editor_saves_it_keeps_its_licence(bundle, tmp_path):
    (bundle / "README.md").write_bytes(b"\xef\xbb\xbf--- \r\nlicense: mit \r\n--- \r\nText")
    assert card_of(accel.export(bundle, tmp_path / "out")).data.license == "mit"


def test_a_link_with_a_login_is_left_out(bundle, tmp_path):
    for link, is_kept in (
        ("https://example.com/a?b=c", True),
        ("https://me:pw@example.com", False),
    ):
        licensed(bundle, FIELDS | {"license_link": link})
        card = card_of(accel.export(bundle, tmp_path / "out", overwrite=True))
        assert (link in str(card)) == is_kept


def test_foreign_text_stays_text(bundle, tmp_path):
    markup = "<img src=x> [link](https://example.com) | **bold**\n# Heading"
    manifest = json.loads((bundle / "accel.json").read_text())
    manifest["base"] |= {"id": "me/_model_", "revision": "a" * 40, "subfolder": markup}
    manifest["parts"]["packed"]["settings"] |= {markup: 1, "head": markup, "data": "/home/me/x"}
    (bundle / "accel.json").write_text(json.dumps(manifest))
    licensed(bundle, {"license": "_mit_", "license_name": markup, "license_link": "/home/me/L"}, {})
    card = card_of(accel.export(bundle, tmp_path / "out"))
    html = MarkdownIt().enable("table").render(card.text)
    assert not re.search(r"<(img|a|strong|em)\b|<h1>Heading", html)
    assert "&lt;img src=x&gt; [link](https://example.com) | **bold** # Heading</td>" in html
    assert "/home" not in str(card)


@pytest.mark.parametrize("command", ["compress", "export"])
def test_overwriting_keeps_what_the_user_has_edited(tmp_path, command):
    source, out = licensed(tiny.save(llama(), tmp_path / "source")), tmp_path / "out"
    if command == "export":
        source = accel.compress(source, tmp_path / "bundle", **PLAIN)

    def write(progress=lambda *_: None):
        options = PLAIN if command == "compress" else {}
        getattr(accel, command)(source, out, overwrite=True, progress=progress, **options)

    write()
    (source / "USE_POLICY.md").unlink()
    write()
    assert not (out / "USE_POLICY.md").exists()
    ours = (out / "README.md").read_text()
    (out / "Notice").write_text("Credits, and mine")
    for _ in range(2):
        with pytest.warns(accel.AccelWarning) as caught:
            write(lambda *_: (out / "README.md").write_text("Mine"))
        assert sum("is yours, so it stays" in str(warning.message) for warning in caught) == 2
        assert (out / "README.md").read_text() == "Mine"
        assert (out / "Notice").read_text() == "Credits, and mine"
        assert (out / "README.accel.md").read_text() == ours


def test_a_bundle_without_a_card_is_overwritten(int4, bundle):
    manifest = json.loads((bundle / "accel.json").read_text())
    manifest["files"].remove(*manifest.pop("documents"))
    (bundle / "accel.json").write_text(json.dumps(manifest))
    (bundle / "README.md").unlink()
    accel.compress(int4.with_name("source"), bundle, overwrite=True, **PLAIN)
    assert card_of(bundle).text == card_of(int4).text
