"""The model that `accel.load` returns, and the functions that take one."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from accel.errors import AccelError, warn
from accel.hf import assisted, prefix, saving
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.cache_identity import Checksum
from accel.hf.convert import convert, mix_in
from accel.hf.endings import sparing_finished_rows
from accel.hf.forward import PagedForward, check_outputs, mark_prompt
from accel.hf.observed import ObservedTransformer
from accel.hf.runtime import Runtime
from accel.hf.speculation import Speculation, unsupported_feature
from accel.hf.stats import Stats, StatsCollector, collector_of, running
from accel.io import bundle
from accel.io.model_spec import ModelSpec
from accel.resolve import Parts
from accel.runtime import kv_specs, scanning
from drafters.control.controller import Controller
from kvcache.calibration.fit import fit_hadamard
from kvcache.quantization.codecs import exact_format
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


def runtime_of(model: Any) -> Runtime:
    if not isinstance(runtime := getattr(model, "_accel", None), Runtime):
        raise AccelError(f"this {type(model).__name__} did not come from accel.load")
    return runtime


def tables_of(model: Any) -> tuple[Weight, Weight]:
    """The embedding and the output head."""
    return model.get_input_embeddings().matrix, model.lm_head.matrix


def adopt(model: Any, model_spec: ModelSpec) -> Any:
    """Moves a stock model, in place, to our kernels and to exact pages."""
    weight_dtype, base = model.dtype, model.base_model
    convert(model.requires_grad_(False))
    specs = kv_specs.exact_specs(model_spec, exact_format(model.dtype))
    runtime = Runtime(model_spec, specs, model.device, model.dtype, weight_dtype, Checksum(base))
    mix_in(base, PagedForward)
    mix_in(model, AccelModel)
    model._accel = base._accel = runtime
    model.register_forward_pre_hook(mark_prompt, with_kwargs=True)
    # Trainers turn the cache off for gradient checkpointing, and save the config like that.
    model.config.use_cache = model.generation_config.use_cache = True
    model.generation_config.cache_implementation = None
    return model.eval()


def use_parts(model: Any, parts: Parts, tokenizer: Any = None) -> None:
    """Gives a model the cache that these parts describe. A probe's text needs the `tokenizer`."""
    runtime, observed, kv = runtime_of(model), ObservedTransformer(model), parts.kv
    spec, device = runtime.model_spec, runtime.device
    if not kv.settings.is_exact:
        if not (transforms := kv.transforms):
            ids = kv.probe or observed.probe_ids(tokenizer)
            transforms, kv = fit_hadamard(observed, ids), replace(kv, probe=ids)
        runtime.specs = kv_specs.packed_specs(spec, kv.settings, [t.to(device) for t in transforms])
    if eviction := parts.eviction:
        eviction = replace(eviction, policy=eviction.policy.to(device))
    # Exact rows move to host memory when the scan starts, and quantized ones stay in their pages.
    scan, is_offloaded = parts.scan, kv.settings.is_exact
    scan = scan if scan and scanning.can_start(scan.settings, spec, is_offloaded) else None
    if scan:
        runtime.scan = scanning.build(scan.settings, spec, observed, scan.bases, is_offloaded)
    runtime.parts = Parts(kv, eviction, scan, parts.draft)


_Stock: Any = object
_HUB_KEYWORDS = ("repo_id", "token", "private", "commit_message", "create_pr", "revision")


class AccelModel(_Stock):
    """Mixed into the stock model's class."""

    _accel: Runtime

    def generate(self, inputs: torch.Tensor | None = None, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("cache_implementation") == "paged":
            self.generate_batch()
        collector = StatsCollector()
        token = running.set((self._accel, collector))
        try:
            result = super().generate(inputs, *arguments, **keywords)
        finally:
            running.reset(token)
        prompt = keywords.get("input_ids") if inputs is None else inputs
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
            self, len(input_ids), logits_processor, generation_config, inputs
        )
        if reason:
            warn(f"drafting is off, since it does not go with {reason}")
        if reason or not may_draft:
            with sparing_finished_rows(inputs.get(CACHE_KEYWORD), stopping_criteria) as criteria:
                rules = (logits_processor, criteria, generation_config)
                return super()._sample(input_ids, *rules, synced_gpus, streamer, **inputs)
        controller = Controller(runtime.sources, runtime.estimates)
        result = Speculation(self, controller, input_ids, *rules, streamer, inputs).run()
        if collector := collector_of(runtime):
            collector.drafts = controller.stats
        return result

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
        check_outputs(model_kwargs, self.config)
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
        table = self.get_input_embeddings()
        if table.matrix is self.lm_head.matrix:
            start = keywords.get("prefix", "")
            name = next(name for name, module in self.named_modules() if module is table)
            state[f"{start}lm_head.weight"] = state[f"{start}{name}.weight"]
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Copies new weights in, whatever `assign` says, and probes the KV means again."""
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
        others = int(super().num_parameters(only_trainable, exclude_embeddings))
        return others if only_trainable else others + tiled

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        moved = function(torch.empty(1, dtype=self.dtype, device=self.device))
        if (moved.dtype, moved.device) != (self.dtype, self.device):
            raise AccelError(
                "a loaded model cannot be cast or moved; give accel.load a dtype or device"
            )
        return self
