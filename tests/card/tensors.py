"""Tensors that say they are on a GPU, and the dispatch mode that computes with them."""

import weakref

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU, META, CUDA = map(torch.device, ("cpu", "meta", "cuda:0"))
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
INDEXING += (aten._index_put_impl_.default,)
READING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
STAND_INS = {}


class Forbidden(RuntimeError):
    pass


def stand_in(operator):
    """Registers a function of plain tensors for an operator that a CPU lacks."""
    return lambda function: STAND_INS.setdefault(operator, function)


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, x):
        layout = {"strides": x.stride(), "storage_offset": x.storage_offset(), "dtype": x.dtype}
        made = torch.Tensor._make_wrapper_subclass(cls, x.shape, device=CUDA, **layout)
        made.local = x
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        """Only threads get here, since they do not inherit the mode."""
        return Dispatch.current.__torch_dispatch__(func, types, args, kwargs)

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.local = other.local

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.local.data_ptr() or id(self.local.untyped_storage())

    def untyped_storage(self):
        return self.local.untyped_storage()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({name: x for name, x in vars(self).items() if name != "local"})
        return copy

    def __repr__(self, **unused):
        return f"OnCard({tuple(self.shape)}, {self.dtype})"


def local(tree):
    return tree_map_only(OnCard, lambda x: x.local, tree)


class Dispatch(TorchDispatchMode):
    """Tells the card of each sync, upload and operator."""

    current = None

    def __init__(self, card):
        super().__init__()
        self.card, self.pinned = card, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is aten.is_pinned.default:
            return args[0].untyped_storage() in self.pinned
        device, pins = kwargs.get("device"), kwargs.pop("pin_memory", False)
        pins |= func is aten._pin_memory.default
        is_ours = OnCard in types or (device is not None and device.type == "cuda")
        if (is_ours or func is aten.pin_memory.default) and (key := _inner_key(func)):
            with self:
                return func._op_dk(key, *args, **kwargs)
        if is_ours:
            return self._run(func, args, kwargs)
        result = args[0].clone() if func is aten._pin_memory.default else func(*args, **kwargs)
        if pins:
            self.pinned.add(result.untyped_storage())
        return result

    def _run(self, func, args, kwargs):
        self._audit(func, args, kwargs)
        card, device = self.card, kwargs.get("device")
        stays = device is None or device.type == "cuda"
        if device is not None and stays:
            kwargs["device"] = CPU
        inner, named = local((args, kwargs))
        run = STAND_INS.get(func, func)
        with torch.inference_mode(False), torch.no_grad():
            is_real = card.has_values or not stays
            result = _read(run, inner, named) if is_real else _on_meta(func, run, inner, named)
        if torch.Tag.inplace_view in func.tags:
            shape = (result.storage_offset(), result.shape, result.stride())
            with torch._C._DisableTorchDispatch():
                aten.set_.source_Storage_storage_offset.redispatch(
                    torch._C.DispatchKeySet(DispatchKey.Meta),
                    *(args[0], torch.Tensor.untyped_storage(args[0]), *shape),
                )
            return args[0]
        if not func.is_view and card.capture:
            card.capture.add(run, args, kwargs, result)
        if func._schema.is_mutable and (returned := _written(func, args, kwargs)):
            return returned[0] if len(returned) == 1 else tuple(returned)
        if not stays:
            return result
        # A view of a normal tensor is a normal tensor in inference mode too.
        is_inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(is_inference):
            return tree_map_only(torch.Tensor, OnCard, result)

    def _audit(self, func, args, kwargs):
        note, name = self.card.note, func.overloadpacket.__name__
        if func in (aten.copy_.default, aten._to_copy.default):
            is_copy = func is aten.copy_.default
            source = args[is_copy]
            target = args[0].device if is_copy else kwargs.get("device") or source.device
            is_async = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if source.is_cuda != (target.type == "cuda"):
                host = args[0] if source.is_cuda else source
                is_pinned = host.is_cuda or host.untyped_storage() in self.pinned
                note("downloads" if source.is_cuda else "uploads", name)
                if not (is_async and is_pinned):
                    note("syncs", f"a blocking copy {'to' if source.is_cuda else 'from'} the host")
                return
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if func in INDEXING:
            indices = [x for x in args[1] if x is not None]
            if not args[0].is_cuda:
                raise Forbidden(f"{name} got a GPU's indices or values for a tensor on the host")
            if any(x.is_cpu for x in indices):
                note("uploads", f"{name} by indices on the host")
                note("syncs", f"{name} by indices on the host")
            is_fill = len(args) > 2 and args[2].is_cpu and len(indices) == 1
            if any(x.dtype is torch.bool for x in indices) and not is_fill:
                note("syncs", f"{name} by a mask")
            tensors = [x for x in tensors if not any(x is index for index in indices)]
        elif any(tag in func.tags for tag in READING) and not kwargs.get("output_size"):
            note("syncs", name)
        if any(not x.is_cuda and x.ndim for x in tensors) and not kwargs.get("device"):
            raise Forbidden(f"{name} got tensors on two devices")
        if not func.is_view and "empty" not in name and name != "_unsafe_view":
            note("operators", name)


def _read(run, args, kwargs):
    """What has no values reads as zeros."""

    def filled(x):
        return torch.zeros_like(x, device=CPU) if x.is_meta else x

    args, kwargs = tree_map_only(torch.Tensor, filled, (args, kwargs))
    return run(*args, **kwargs)


def _on_meta(func, run, args, kwargs):
    """Only ids, lengths and masks keep their values, since the host decides by them."""

    def is_number(x):
        return x.dtype in (torch.bool, torch.int32, torch.int64) and x.numel() < 1 << 22

    is_read = torch.Tag.data_dependent_output in func.tags
    is_read |= func is aten.copy_.default and not args[0].is_meta
    if is_read or func.is_view or torch.Tag.inplace_view in func.tags:
        return _read(run, args, kwargs) if is_read else run(*args, **kwargs)
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_known = not any(x.is_meta for x in tensors)
    if is_known and tensors and "device" not in kwargs and "new_" not in func.name():
        result = run(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x if is_number(x) else x.to(META), result)
    shapes = tree_map_only(torch.Tensor, lambda x: x.to(META), (args, kwargs))
    has_device = any(x.name == "device" for x in func._schema.arguments)
    result = run(*shapes[0], **shapes[1] | ({"device": META} if has_device else {}))
    if is_known and is_number(result):
        return run(*args, **kwargs)
    return tree_map_only(
        torch.Tensor, lambda x: torch.zeros_like(x, device=CPU) if is_number(x) else x, result
    )


def _inner_key(func):
    """Composite operators arrive whole in inference mode, and custom ones always do."""
    if func in STAND_INS:
        return None
    keys = [DispatchKey.CompositeImplicitAutograd]
    if func.namespace not in ("aten", "prims", "prim"):
        keys += [DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd]
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return next((key for key in keys if func.namespace != "prim" and has(func.name(), key)), None)


def _written(func, args, kwargs):
    """The arguments that an in-place operator returns."""
    schema = func._schema
    given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
    aliases = {str(x.alias_info.before_set): x.name for x in schema.arguments if x.alias_info}
    return [given[aliases[str(x.alias_info.before_set)]] for x in schema.returns if x.alias_info]
