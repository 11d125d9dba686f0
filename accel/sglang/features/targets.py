"""SGLang's classes and modules that several features hook."""

ADDER = "managers.scheduler_components.prefill_admission:PrefillAdder"
CONFIGURATOR = "mem_cache.kv_cache_configurator:KVCacheConfigurator"
# Requests arrive there, in the launcher or in workers that inherit the plan.
MANAGER = "managers.tokenizer_manager:TokenizerManager"
RUNNER = "model_executor.model_runner:ModelRunner"
RUNNER_PARTS = "model_executor.model_runner_components"
UNQUANTIZED = "layers.quantization.unquant:Unquantized"
UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
CPU_PADDING = "configs.update_config:adjust_config_with_unaligned_cpu_tp"
