"""Usage: python -m tests.host.second_device FOLDER. Splits models over two devices.

One is simulated: it computes on the CPU, and refuses operands from two devices as a GPU does.
It has a process of its own, since torch cannot forget a device.
"""

import sys
import warnings
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import accel
from tests import tiny, zoo

aten = torch.ops.aten
# A GPU takes indices, and the source of a copy, from the CPU too.
MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten.index_put_.default)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, x):
        layout = {"strides": x.stride(), "storage_offset": x.storage_offset(), "dtype": x.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, x.shape, device="card:0", **layout)
        made.local = x
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_remote = any(isinstance(x, Remote) for x in tensors)
        if is_remote and func not in MAY_MIX and any(x.is_cpu and x.ndim for x in tensors):
            raise RuntimeError(f"{func} got tensors on two devices")
        if kwargs.get("device") is not None:
            is_remote, kwargs["device"] = kwargs["device"].type == "card", torch.device("cpu")
        local = tree_map_only(Remote, lambda x: x.local, (args, kwargs))
        result = func(*local[0], **local[1])
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, Remote, result) if is_remote else result

    def tolist(self):
        return self.local.tolist()

    def data_ptr(self):
        return self.local.data_ptr()

    def untyped_storage(self):
        return self.local.untyped_storage()


class Card(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_local = (
            Remote not in types and getattr((kwargs or {}).get("device"), "type", "") != "card"
        )
        return (
            func(*args, **kwargs or {})
            if is_local
            else Remote.__torch_dispatch__(func, types, args, kwargs)
        )


def main(folder):
    _setup_privateuseone_for_python_backend("card")
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch._C._set_only_lift_cpu_tensors(True)
    warnings.simplefilter("ignore", accel.AccelWarning)
    split = {"": "cpu", "model.layers.2": "card", "model.layers.3": "card", "model.norm": "card"}
    cases = [
        ("llama", {"kv": "int8", "recent": 8, "draft": "lookup"}),
        ("llama", {"evict": "snapkv", "kv_budget": 64, "recent": 32}),
        ("gemma4_text", {}),
        ("qwen3_5_text", {"draft": "lookup"}),
        ("deepseek_v3", {"weight_bits": 8}),
    ]
    for kind, options in cases:
        torch.manual_seed(0)
        source, ids = tiny.save(zoo.model(kind).float(), folder / kind), torch.randint(9, (2, 126))
        if "weight_bits" in options:
            source = accel.compress(
                source, folder / "packed", weights="rrq", calibration_tokens=0, device="cpu"
            )
        given = {
            "max_new_tokens": 5,
            "eos_token_id": None,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        expected = accel.load(source, device="cpu", **options).generate(ids, **given)
        with Card():
            model = accel.load(source, device_map=split, **options)
            actual = model.generate(ids, **given)
        devices = {layer.keys.data.device.type for layer in actual[tiny.CACHE_KEYWORD].store.layers}
        assert devices == {"gemma4_text": {"cpu"}, "qwen3_5_text": {"card"}}.get(
            kind, {"cpu", "card"}
        )
        assert tiny.error(torch.stack(actual.logits), torch.stack(expected.logits)) < 2e-3, kind


if __name__ == "__main__":
    main(Path(sys.argv[1]))
