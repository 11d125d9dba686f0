"""Tiny packed models whose shapes Marlin takes, and what their exports hold."""

import json
import warnings

import torch
from safetensors.torch import load_file, save_file

import accel
from tests import tiny, zoo

ALIGNED = {"hidden_size": 128, "intermediate_size": 128}
PLAIN = {"weights": "int4", "calibration_tokens": 0, "device": "cpu"}
EXPERTS = ALIGNED | {"moe_intermediate_size": 64}


def pack(model, folder, **options):
    """`folder`'s bundle, plainly rounded unless the options say otherwise."""
    options = PLAIN | options
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* ruins this model")
        return accel.compress(tiny.save(model, folder / "source"), folder / "bundle", **options)


def export(bundle, output, **options):
    """Gives the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", accel.AccelWarning)
        accel.export(bundle, output, **options)
    messages = (str(x.message) for x in caught if x.category is accel.AccelWarning)
    return [message for message in messages if "ruins this model" not in message]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def mixed(model, folder, *wide):
    """An int4 bundle, in which the matrices that end in `wide` have 6 bits."""
    bundle, other = pack(model, folder), pack(model, folder / "wide", weights="int6")
    config, tensors = config_of(bundle), {k: x.clone() for k, x in tensors_of(bundle).items()}
    for name, entry in config_of(other)["quantization_config"]["modules"].items():
        if name.endswith(wide):
            config["quantization_config"]["modules"][name] = entry
            tensors |= {k: x for k, x in tensors_of(other).items() if k.startswith(f"{name}.w")}
    (bundle / "config.json").write_text(json.dumps(config))
    save_file(tensors, bundle / "model.safetensors", {"format": "pt"})
    return bundle


def llama(**changes):
    return tiny.model(**ALIGNED | changes).float()


def with_uneven_siblings():
    """Its q_proj gets another unit than its k_proj."""
    model = tiny.model(**ALIGNED)
    with torch.no_grad():
        model.model.layers[0].self_attn.q_proj.weight /= 4
    return model


def moe(kind, **changes):
    sizes = EXPERTS if hasattr(zoo.config(kind), "moe_intermediate_size") else ALIGNED
    return zoo.model(kind, **sizes | changes).float()
