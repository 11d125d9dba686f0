"""The model that `accel.load` returns, and the functions that take one."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel import formats, options, scanning
from accel.errors import AccelError, warn
from accel.eviction.choice import Eviction
from accel.geometry import Geometry
from accel.hf import calibrate, speculation
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.chunks import read_in_chunks
from accel.hf.convert import convert, mix_in
from accel.hf.endings import sparing_finished_rows
from accel.hf.runtime import Runtime
from accel.hf.tally import Stats, Tally, running, tally_of
from accel.options import KVSettings, ScanSettings
from drafters.controller import Controller
from kvcache.basis import Transform
from kvcache.codecs import exact_format
from kvcache.scan.basis import KeyBasis
from quant.kernels import forms
from quant.weights import Weight

__all__ = [
    "Stats",
    "adopt",
    "new_cache",
    "stats",
    "use_eviction",
    "use_probe",
    "use_scan",
    "use_transforms",
]


def new_cache(model: Any) -> PagedCache:
    """An empty transformers `Cache` with `.nbytes`, for `forward` or for the turns of a chat."""
    return runtime_of(model).empty_cache()


def stats(model: Any) -> Stats:
    """What the model's last `generate` did."""
    if (last := runtime_of(model).stats) is None:
        raise AccelError("there are no stats before the model's first generate()")
    return last


def runtime_of(model: Any) -> Runtime:
    if not isinstance(runtime := getattr(model, "_accel", None), Runtime):
        raise AccelError(f"this {type(model).__name__} did not come from accel.load")
    return runtime


def tables_of(model: Any) -> tuple[Weight, Weight]:
    """The embedding and the output head."""
    return model.get_input_embeddings().matrix, model.lm_head.matrix


def adopt(model: Any, geometry: Geometry) -> Any:
    """Moves a stock model, in place, to our kernels and to exact pages."""
    weight_dtype, base = model.dtype, model.base_model
    convert(model.requires_grad_(False))
    form = exact_format(model.dtype)
    runtime = Runtime(geometry, formats.exact_specs(geometry, form), model.device, weight_dtype)
    base.register_forward_pre_hook(runtime.open_pass, with_kwargs=True)
    base.register_forward_hook(runtime.close_pass, with_kwargs=True)
    mix_in(model, AccelModel)
    model._accel = runtime
    model.generation_config.cache_implementation = None
    return model.eval()


def use_transforms(model: Any, settings: KVSettings, transforms: Sequence[Transform]) -> None:
    runtime = runtime_of(model)
    placed = [transform.to(runtime.device) for transform in transforms]
    runtime.specs = formats.packed_specs(runtime.geometry, settings, placed)
    runtime.settings = settings


def use_probe(model: Any, settings: KVSettings, ids: list[int]) -> None:
    """Packs without calibration, taking each layer's means from one pass over `ids`."""
    runtime_of(model).probe = ids
    use_transforms(model, settings, calibrate.fit(model, options.HADAMARD, [ids]))


def use_eviction(model: Any, eviction: Eviction) -> None:
    runtime = runtime_of(model)
    if runtime.eviction is None:
        read_in_chunks(model.base_model)
    runtime.eviction = replace(eviction, policy=eviction.policy.to(runtime.device))


def use_scan(model: Any, settings: ScanSettings, bases: Sequence[KeyBasis] = ()) -> None:
    """Call this once the cache's format is set."""
    runtime = runtime_of(model)
    geometry, is_hosted = runtime.geometry, runtime.settings.kv == options.EXACT
    if not scanning.can_start(settings, geometry, is_hosted):
        return
    frequencies = [calibrate.frequencies_of(model, layer) for layer in range(geometry.layers)]
    runtime.scan = scanning.build(settings, geometry, frequencies, bases, runtime.device, is_hosted)


_Stock: Any = object


class AccelModel(_Stock):
    """Mixed into the stock model's class."""

    _accel: Runtime

    def generate(self, inputs: torch.Tensor | None = None, *arguments: Any, **keywords: Any) -> Any:
        tally = Tally()
        token = running.set((self._accel, tally))
        try:
            result = super().generate(inputs, *arguments, **keywords)
        finally:
            running.reset(token)
        prompt = keywords.get("input_ids") if inputs is None else inputs
        sequences = getattr(result, "sequences", result)
        self._accel.stats = tally.stats(
            sequences.shape[-1] - (0 if prompt is None else prompt.shape[-1]),
            forms.form_on(self._accel.device),
        )
        return result

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        runtime, rules = self._accel, (logits_processor, stopping_criteria, generation_config)
        reason = runtime.sources and speculation.obstacle(
            self, len(input_ids), logits_processor, generation_config, inputs
        )
        if reason:
            warn(f"drafting is off, since it does not go with {reason}")
        if reason or not runtime.sources:
            with sparing_finished_rows(inputs.get(CACHE_KEYWORD), stopping_criteria) as criteria:
                rules = (logits_processor, criteria, generation_config)
                return super()._sample(input_ids, *rules, synced_gpus, streamer, **inputs)
        controller = Controller(runtime.sources, runtime.experience)
        result = speculation.Speculation(
            self, controller, input_ids, *rules, streamer, inputs
        ).run()
        if tally := tally_of(runtime):
            tally.drafts = controller.record
        return result

    def _beam_search(self, *arguments: Any, **keywords: Any) -> Any:
        if self._accel.sources:
            warn("drafting is off, since it does not go with beam search")
        if self._accel.scan:
            warn("beams are slow once the scan has started, since each step copies their store")
        return super()._beam_search(*arguments, **keywords)

    def _assisted_decoding(self, *arguments: Any, **keywords: Any) -> Any:
        if self._accel.eviction or self._accel.scan:
            warn("with evict or scan, transformers' drafts can change the output; draft= does not")
        return super()._assisted_decoding(*arguments, **keywords)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> None:
        if (kind := generation_config.cache_implementation) not in (None, "dynamic"):
            raise AccelError(
                f"cache_implementation={kind!r} cannot be used; accel has its own cache"
            )
        if model_kwargs.get(CACHE_KEYWORD) is not None:
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, *arguments, **keywords
            )
        elif generation_config.use_cache is not False:
            model_kwargs[CACHE_KEYWORD] = new_cache(self)

    def _prefill(
        self,
        input_ids: torch.Tensor,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        cache = model_kwargs.get(CACHE_KEYWORD)
        with cache.prefilling() if isinstance(cache, PagedCache) else nullcontext():
            return super()._prefill(
                input_ids, generation_config, model_kwargs, *arguments, **keywords
            )

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """A copy in the standard layout: change weights with `load_state_dict`, not in place."""
        state = super().state_dict(*arguments, **keywords)
        table = self.get_input_embeddings()
        if table.matrix is self.lm_head.matrix:
            prefix = keywords.get("prefix", "")
            name = next(name for name, module in self.named_modules() if module is table)
            state[f"{prefix}lm_head.weight"] = state[f"{prefix}{name}.weight"]
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Copies new weights in, whatever `assign` says, and renews uncalibrated means."""
        self._refuse_if_quantized("given new weights; compress those")
        result = super().load_state_dict(state_dict, strict)
        if self._accel.probe is not None:
            use_probe(self, self._accel.settings, self._accel.probe)
        return result

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **keywords: Any) -> None:
        """Saves an ordinary checkpoint of the base model."""
        self._refuse_if_quantized("saved; copy its folder")
        super().save_pretrained(save_directory, *arguments, **keywords)
        # Transformers has just recorded the dtype of the activations.
        self.config.dtype = self._accel.weight_dtype
        if keywords.get("is_main_process", True):
            self.config.save_pretrained(save_directory)

    def _refuse_if_quantized(self, what: str) -> None:
        if getattr(self, "is_quantized", False):
            raise AccelError(f"a packed or quantized model cannot be {what}")

    def tie_weights(self, *arguments: Any, **keywords: Any) -> None:
        """Tied weights already share one matrix, and there is no `.weight` to tie."""

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        held = {id(m): m for module in self.modules() for m in getattr(module, "matrices", ())}
        if exclude_embeddings:
            del held[id(self.get_input_embeddings().matrix)]
        tiled = sum(m.outputs * (m.inputs + (m.bias is not None)) for m in held.values())
        return int(
            super().num_parameters(only_trainable, exclude_embeddings)
            + (0 if only_trainable else tiled)
        )

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        moved = function(torch.empty(1, dtype=self.dtype, device=self.device))
        if (moved.dtype, moved.device) != (self.dtype, self.device):
            raise AccelError(
                "a loaded model cannot be cast or moved; give accel.load a dtype or device"
            )
        return self
