"""Models and bundles on a hub: revisions, subfolders and tokens."""

import json
import shutil

import pytest

import accel
from accel.hf.runtime import runtime_of
from tests import tiny, zoo
from tests.commands.running import in_process
from tests.hub import TOKEN
from tests.hub import hub as hub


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


def test_the_token_reaches_a_draft_model_and_a_drafter(hub, llama, trained):
    tiny.save(tiny.model(num_hidden_layers=1), hub.root / "me/small/main")
    shutil.copytree(trained("llama"), hub.root / "me/drafter/main")
    for draft in ("me/small", "me/drafter"):
        assert "drafter" in runtime_of(accel.load(llama, draft=draft, token=TOKEN)).sources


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
