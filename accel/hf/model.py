"""The model that `accel.load` returns, and the functions that take one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationMixin

from accel.config.schema import Location
from accel.errors import AccelError, warn
from accel.hf import assisted, attention, cache_files, document_adapters, prefix, saving
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.forward import check_keywords
from accel.hf.modules import HoldsMatrix, HoldsWeights
from accel.hf.observed import ObservedTransformer
from accel.hf.own_layers import layers_of
from accel.hf.runtime import Runtime, runtime_of
from accel.hf.sampling_loop import sample
from accel.hf.speculation import Speculation, unsupported_feature
from accel.hf.stats import Stats, StatsCollector, collector_of, running
from accel.io import bundle
from accel.probe.configs import text_config
from accel.resolve import Parts
from accel.runtime import kv_specs, scanning
from drafters.control.controller import Controller
from kvcache.calibration.fit import fit_hadamard
from quant.kernels import backends
from quant.weights import Weight


def new_cache(model: Any) -> PagedCache:
    """An empty transformers `Cache` with `.nbytes`, for `forward` or for the turns of a chat."""
    return runtime_of(model).empty_cache()


def stats(model: Any) -> Stats:
    """Statistics of the model's last `generate`."""
    if (last := runtime_of(model).stats) is None:
        raise AccelError("there are no stats before the model's first generate()")
    return last


def use_parts(model: Any, parts: Parts, tokenizer: Any = None) -> None:
    """Gives a model the cache that these parts describe. A probe's text needs the `tokenizer`."""
    runtime, observed, kv = runtime_of(model), ObservedTransformer(model), parts.kv
    spec = runtime.model_spec
    if not kv.settings.is_exact:
        if not (transforms := kv.transforms):
            ids = kv.probe or observed.probe_ids(tokenizer)
            transforms, kv = fit_hadamard(observed, ids), replace(kv, probe=ids)
        placed = [t.to(on) for t, on in zip(transforms, runtime.devices, strict=True)]
        runtime.specs = kv_specs.packed_specs(spec, kv.settings, placed, parts.moves_tokens)
    if eviction := parts.eviction:
        attention.watch_inputs(runtime)
        eviction = replace(eviction, policy=eviction.policy.to(runtime.devices[0]))
    # Exact rows move to host memory when the scan starts, and quantized ones stay in their pages.
    scan, is_offloaded = parts.scan, kv.settings.is_exact
    if scan and not scanning.can_start(scan.settings, spec, is_offloaded, runtime.device):
        scan = None
    if scan:
        if len(set(runtime.devices)) > 1:
            raise AccelError("scan does not go with a device_map over several devices")
        runtime.scan = scanning.build(scan.settings, spec, observed, scan.bases, is_offloaded)
    if parts.exits and parts.exits.is_on and not runtime.exits:
        layers_of(model, "early_exit='tide'")
        runtime.exits = parts.exits.exits(runtime.depth, runtime.like)
    if parts.documents and parts.documents is not runtime.parts.documents:
        document_adapters.install(model, parts.documents)
    runtime.parts = replace(parts, kv=kv, eviction=eviction, scan=scan)


def _refuse_media_tokens(prompt: Any, config: Any) -> None:
    """A chat template leaves these where an image belongs. Alone, they would be read as text."""
    for name in ("image_token_id", "video_token_id", "audio_token_id"):
        token = getattr(config, name, None) if text_config(config) is not config else None
        if isinstance(token, int) and isinstance(prompt, torch.Tensor) and (prompt == token).any():
            raise AccelError(
                f"accel runs text alone, and the prompt has a place for {name.split('_')[0]}"
            )


_Stock: Any = object
_HUB_KEYWORDS = ("repo_id", "token", "private", "commit_message", "create_pr", "revision")


class AccelModel(_Stock):
    """Mixed into the stock model's class."""

    _accel: Runtime

    @property
    def device(self) -> torch.device:
        return self._accel.device

    @property
    def dtype(self) -> torch.dtype:
        return self._accel.dtype

    # A vision wrapper's own would make positions on three axes, which only an image needs.
    _prepare_position_ids_for_generation = GenerationMixin._prepare_position_ids_for_generation

    def generate(self, inputs: torch.Tensor | None = None, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("cache_implementation") == "paged":
            self.generate_batch()
        prompt = keywords.get("input_ids") if inputs is None else inputs
        check_keywords(keywords, self.config)
        _refuse_media_tokens(prompt, self._accel.anatomy.config)
        collector = StatsCollector()
        token = running.set((self._accel, collector))
        try:
            result = super().generate(inputs, *arguments, **keywords)
        finally:
            running.reset(token)
        sequences = getattr(result, "sequences", result)
        new_tokens = sequences.shape[-1] - (0 if prompt is None else prompt.shape[-1])
        self._accel.stats = collector.stats(new_tokens, backends.backend_on(self._accel.device))
        return result

    def generate_batch(self, *arguments: Any, **keywords: Any) -> Any:
        raise AccelError(
            "transformers' continuous batching (generate_batch, cache_implementation='paged') "
            "cannot use accel's cache; pad a batch, or use accel serve"
        )

    init_continuous_batching = generate_batch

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
        # An assistant writes too few tokens at a time for drafts to pay.
        may_draft = bool(runtime.sources) and not generation_config.is_assistant
        reason = may_draft and unsupported_feature(
            self, input_ids, logits_processor, generation_config, inputs
        )
        if reason:
            warn(f"drafting is off, since it does not go with {reason}")
        if reason or not may_draft:
            stock = super()._sample

            def loop(criteria: Any) -> Any:
                given = (logits_processor, criteria, generation_config, synced_gpus, streamer)
                return stock(input_ids, *given, **inputs)

            return sample(loop, runtime, inputs.get(CACHE_KEYWORD), input_ids.device, *rules[:2])
        controller = Controller(runtime.sources, runtime.estimates)
        result = Speculation(self, controller, input_ids, *rules, streamer, inputs).run()
        if collector := collector_of(runtime):
            collector.drafts = controller.stats
        return result

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], *unused: Any) -> bool:
        """Transformers checks for the end a step late only if it believes a graph is replayed."""
        return bool(getattr(model_kwargs.get(CACHE_KEYWORD), "may_run_ahead", False))

    def get_compiled_call(self, *unused: Any) -> Any:
        return self.__call__

    def _beam_search(self, *arguments: Any, **keywords: Any) -> Any:
        if self._accel.sources:
            warn("drafting is off, since it does not go with beam search")
        if self._accel.scan:
            warn("beams are slow once the scan has started, since each step copies their store")
        return super()._beam_search(*arguments, **keywords)

    def _assisted_decoding(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        inputs_tensor: torch.Tensor | None = None,
        assistant_model: Any = None,
        assistant_tokenizer: Any = None,
        tokenizer: Any = None,
        **inputs: Any,
    ) -> Any:
        """Transformers reads this signature, to see which arguments it takes."""
        if (cache := inputs.get(CACHE_KEYWORD)) is None:
            raise AccelError("assisted decoding does not go with use_cache=False")
        assisted.check_supported(generation_config, cache)
        if len(input_ids) > 1:
            raise AccelError("assisted decoding takes one row; for a batch, load with draft=")
        if prefix.continues(input_ids, generation_config, inputs):
            raise AccelError("assisted decoding needs the ids of the whole text, not only new ones")
        if self._accel.sources:
            warn("drafting is off, since it does not go with transformers' assisted decoding")
        prefix.reuse_prefix(self, cache, input_ids, generation_config, inputs)
        prompt = input_ids if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        rules = (logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
        helpers = (inputs_tensor, assistant_model, assistant_tokenizer, tokenizer)
        with assisted.reading_only_new_tokens(self, cache, prompt.shape[1]):
            return super()._assisted_decoding(input_ids, *rules, *helpers, **inputs)

    def _get_candidate_generator(self, *, model_kwargs: dict[str, Any], **keywords: Any) -> Any:
        generator = super()._get_candidate_generator(model_kwargs=model_kwargs, **keywords)
        has_embeddings = model_kwargs.get("inputs_embeds") is not None
        return assisted.limit_candidates(generator, model_kwargs[CACHE_KEYWORD], has_embeddings)

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *arguments: Any, **keywords: Any
    ) -> None:
        if (kind := generation_config.cache_implementation) not in (None, "dynamic"):
            raise AccelError(
                f"cache_implementation={kind!r} cannot be used; accel has its own cache"
            )
        # Check these before a reused cache is truncated.
        check_keywords(model_kwargs, self.config)
        mask = model_kwargs.get("attention_mask")
        if mask is not None and mask.ndim == 2 and mask.numel() and not mask[:, -1].all():
            raise AccelError(
                "a prompt ends in padding, which the model would continue; "
                'pad on the left, with padding_side="left"'
            )
        if (cache := model_kwargs.get(CACHE_KEYWORD)) is not None:
            if generation_config.use_cache is False:
                raise AccelError("a cache was given, and use_cache=False says not to use one")
            self._accel.checked(cache)
            super()._prepare_cache_for_generation(
                generation_config, model_kwargs, *arguments, **keywords
            )
        elif generation_config.use_cache is not False:
            cache = model_kwargs[CACHE_KEYWORD] = new_cache(self)
            cache.is_disposable = bool(generation_config.is_assistant)

    def _prefill(
        self,
        input_ids: torch.Tensor,
        generation_config: Any,
        model_kwargs: dict[str, Any],
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        given = (input_ids, generation_config, model_kwargs)
        if (cache := model_kwargs.get(CACHE_KEYWORD)) is None:
            return super()._prefill(*given, *arguments, **keywords)
        prefix.reuse_prefix(self, cache, *given)
        with cache.prefilling():
            return super()._prefill(*given, *arguments, **keywords)

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """A copy in the standard layout: change weights with `load_state_dict`, not in place."""
        state = super().state_dict(*arguments, **keywords)
        shared: dict[int, torch.Tensor] = {}
        for name, module in self.named_modules(prefix=keywords.get("prefix", "").rstrip(".")):
            if isinstance(module, HoldsMatrix) and (key := f"{name}.weight") in state:
                state[key] = shared.setdefault(module.matrix.tensors()[0].data_ptr(), state[key])
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Copies new weights in, whatever `assign` says, and probes the KV means again."""
        own = (name for name, module in self.named_modules() if isinstance(module, HoldsWeights))
        # An adapter's tensors may be loaded beside packed weights.
        if any(f"{name}.weight" in state_dict for name in own):
            self._refuse_if_quantized("given new weights; compress those")
        result = super().load_state_dict(state_dict, strict)
        if self._accel.parts.kv.probe:
            use_parts(self, self._accel.parts)
        return result

    def save_pretrained(
        self,
        save_directory: str | Path,
        *arguments: Any,
        push_to_hub: bool = False,
        **keywords: Any,
    ) -> None:
        """Saves an ordinary checkpoint, and beside it the settings that `accel.load` applies."""
        self._refuse_if_quantized("saved; copy its folder")
        if vars(self).get("peft_config"):
            raise AccelError("a model with an adapter cannot be saved; load it with adapter= again")
        folder = Path(save_directory).resolve()
        if bundle.is_compressed(folder):
            raise AccelError(f"{folder} holds a bundle, which saving would replace")
        for_hub = {name: keywords.pop(name) for name in _HUB_KEYWORDS if name in keywords}
        super().save_pretrained(save_directory, *arguments, **keywords)
        # Transformers has just recorded the dtype of the activations.
        self.config.dtype = self._accel.weight_dtype
        if keywords.get("is_main_process", True):
            self.config.save_pretrained(save_directory)
            saving.save_settings(self._accel, folder, keywords.get("variant"))
        # Transformers would have uploaded before the settings were there.
        if push_to_hub:
            self.push_to_hub(**{"repo_id": folder.name} | for_hub)

    def _save_cache(self, cache: PagedCache, path: Location) -> None:
        cache_files.save_cache(self._accel, cache, path)

    def _refuse_if_quantized(self, what: str) -> None:
        if getattr(self, "is_quantized", False):
            raise AccelError(f"a packed or quantized model cannot be {what}")

    def tie_weights(self, *arguments: Any, **keywords: Any) -> None:
        """Tied weights already share one matrix, and `.weight` has no values to tie."""

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        held, left_out = dict[int, Weight](), set[int]()
        for module in self.modules():
            found = {m.tensors()[0].data_ptr(): m for m in getattr(module, "matrices", ())}
            held |= found
            left_out |= set(
                found if exclude_embeddings and isinstance(module, torch.nn.Embedding) else ()
            )
        tiled = sum(m.outputs * m.inputs for key, m in held.items() if key not in left_out)
        others = int(super().num_parameters(only_trainable, exclude_embeddings))
        return others if only_trainable else others + tiled

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        moved = function(torch.empty(1, dtype=self.dtype, device=self.device))
        if (moved.dtype, moved.device) != (self.dtype, self.device):
            raise AccelError(
                "a loaded model cannot be cast or moved; give accel.load a dtype or device"
            )
        return self
