"""Published formats load, and what does not fit is refused by name."""

import importlib.util
import shutil

import pytest
import torch
from torch.testing import assert_close

import accel
from accel.hf.model import runtime_of
from accel.hf.runtime import tables_of
from accel.io.drafter_files import DrafterFiles
from drafters.base import Request
from tests import tiny
from tests.drafting.networks import CONFIGS, DECODER, HIDDEN, SPECULATORS, Z_LAB, network, saved


def nested(**changes):
    return Z_LAB | {"dflash_config": Z_LAB["dflash_config"] | changes}


def drafted(model, features, context=(5, 6, 7, 8)):
    drafter = runtime_of(model).sources["drafter"]()
    drafter.observe(0, 0, features)
    return drafter.propose({0: Request(context, 31, None)})[0]


def test_speculators_counts_layers_from_their_inputs(tmp_path):
    tensors = network(Z_LAB).state_dict()
    prefixed = {f"model.{name}": tensor for name, tensor in tensors.items()}
    shapes = [
        DrafterFiles.find(saved(tmp_path / name, config, own)).shape
        for name, config, own in (("z", Z_LAB, prefixed), ("s", SPECULATORS, tensors))
    ]
    assert shapes[0] == shapes[1]
    assert shapes[0].layer_ids == (0, 1)


def test_speculators_reduced_head_gives_target_ids_by_offsets(llama, tmp_path):
    wanted, tensors = torch.tensor([3, 40, 41, 299]), network(Z_LAB).state_dict()
    embedding, head = (w.dense() for w in tables_of(accel.load(llama, device="cpu")))
    own = {
        "embed_tokens.weight": embedding,
        "lm_head.weight": head[wanted],
        "d2t": wanted - torch.arange(4),
        "t2d": torch.isin(torch.arange(tiny.VOCABULARY), wanted),
    }
    cut = saved(tmp_path / "cut", SPECULATORS | {"draft_vocab_size": 4}, tensors, **own)
    plain = saved(tmp_path / "plain", Z_LAB, tensors)
    (plain / "draft_vocabulary.json").write_text('{"ids": [3, 40, 41, 299]}')
    features = torch.randn(3, 2, HIDDEN)
    drafts = [drafted(accel.load(llama, draft=d), features, [3, 40, 41, 3]) for d in (cut, plain)]
    assert drafts[0].tokens == drafts[1].tokens
    assert set(drafts[0].tokens) <= set(wanted.tolist())


@pytest.mark.parametrize(
    ("config", "drafts"),
    [
        (Z_LAB, 3),
        (CONFIGS["specforge"], 4),
        (nested(block_size=6), 5),
        (nested(shift_label=True), 4),
        (SPECULATORS | {"sample_from_anchor": True}, 4),
        (CONFIGS["shifted"], 4),
        (CONFIGS["table head"] | {"sample_from_anchor": False}, 3),
    ],
)
def test_the_config_gives_the_layout(tmp_path, config, drafts):
    assert DrafterFiles.find(saved(tmp_path, config)).shape.drafts == drafts


def test_missing_layer_ids_are_z_labs_default(tmp_path):
    config = Z_LAB | {"num_hidden_layers": 5, "num_target_layers": 36}
    files = DrafterFiles.find(saved(tmp_path, config | {"dflash_config": {"mask_token_id": 1}}))
    assert files.shape.layer_ids == (1, 9, 17, 25, 33)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (nested(target_layer_ids=[0, 7]), r"target_layer_ids are \[0, 7\], and the model has 2"),
        (Z_LAB | {"vocab_size": 512}, "vocab_size is 512, and the model's is 300"),
        (Z_LAB | {"hidden_size": 64}, "hidden_size is 64, and the model's is 72"),
        (Z_LAB | {"num_target_layers": 36}, "num_target_layers is 36, and the model's is 2"),
        (nested(mask_token_id=300), "mask_token_id is 300, and there are 300 tokens"),
    ],
)
def test_d13_a_drafter_for_another_model_is_refused(llama, tmp_path, config, reason):
    with pytest.raises(accel.AccelError, match=reason):
        accel.load(llama, draft=saved(tmp_path, config))


@pytest.mark.parametrize(
    ("config", "changes", "reason"),
    [
        (Z_LAB, {"fc.weight": None}, r"fc.weight is missing, and config.json needs \[72, 144\]"),
        (Z_LAB, {"xpress_head.w1.weight": torch.ones(2)}, "has the tensor xpress_head.w1.weight"),
        (nested(target_layer_ids=[0]), {}, r"fc.weight is \[72, 144\], .* needs \[72, 72\]"),
        (Z_LAB, {"lm_head.weight": torch.ones(4, HIDDEN)}, "d2t is missing"),
        (nested(selector_rank=256), {}, "does not run drafters with selector_rank"),
        (Z_LAB | {"architectures": ["LlamaForCausalLM"]}, {}, "'LlamaForCausalLM'"),
        (DECODER, {}, "num_target_layers is missing"),
        (Z_LAB | {"block_size": "4"}, {}, "block_size is '4'"),
        (SPECULATORS | {"aux_hidden_state_layer_ids": [0, 1]}, {}, r"ids is \[0, 1\]"),
        (Z_LAB | {"accel": {"format_version": 2}}, {}, "upgrade accel"),
    ],
)
def test_d13_files_that_disagree_are_refused(tmp_path, config, changes, reason):
    with pytest.raises(accel.AccelError, match=reason):
        DrafterFiles.find(saved(tmp_path, config, network(Z_LAB).state_dict(), **changes))


def test_a_cut_file_and_a_missing_folder_are_named(tmp_path):
    path = saved(tmp_path, Z_LAB) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(accel.AccelError, match=r"cannot read model\.safetensors"):
        DrafterFiles.find(tmp_path)
    with pytest.raises(accel.AccelError, match="no folder"):
        DrafterFiles.find(tmp_path / "absent")


def test_auto_has_no_drafter_for_other_models(llama):
    assert list(runtime_of(accel.load(llama, draft="auto")).sources) == ["lookup", "ngram"]


def test_d11_another_chat_template_is_warned_of(llama, trained, tmp_path):
    other = shutil.copytree(llama, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }} <think>")
    with pytest.warns(accel.AccelWarning, match="another chat template"):
        accel.load(other, draft=trained("llama"))


@pytest.mark.skipif(
    importlib.util.find_spec("dflash") is None,
    reason="z-lab's package is not installed: pip install --no-deps dflash",
)
@pytest.mark.parametrize("window", [0, 16])
def test_z_labs_package_gives_our_logits(llama, trained, window):
    from dflash.model import DFlashDraftModel

    folder = trained("llama", markov=False, window=window, vocabulary=0)
    theirs = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32)
    plain, ids = tiny.plain(llama), tiny.ids(1, 41)
    states = plain(ids[:, :-1], output_hidden_states=True).hidden_states
    features = torch.stack([states[i + 1][0] for i in theirs.target_layer_ids], 1)
    block = [int(ids[0, -1])] + [theirs.mask_token_id] * (theirs.block_size - 1)
    expected = theirs(
        position_ids=torch.arange(40 + len(block))[None],
        noise_embedding=plain.get_input_embeddings()(torch.tensor([block])),
        target_hidden=features.flatten(1)[None],
    )

    drafter = runtime_of(accel.load(llama, draft=folder, device="cpu")).sources["drafter"]()
    drafter.observe(0, 0, features)
    ours = drafter.blocks([0], block[:1]).final_states()
    assert_close(plain.lm_head(ours), plain.lm_head(expected[:, 1:]), atol=1e-4, rtol=0)
