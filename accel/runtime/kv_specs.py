"""Each layer's storage format, from the cache settings."""

from collections.abc import Sequence
from dataclasses import replace

from accel.config.kv import KV4_RL, OSCAR, KVSettings, widths
from accel.errors import warn
from accel.probe.model_spec import ModelSpec
from kvcache.calibration import oscar
from kvcache.layer import LayerSpec
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import BFLOAT16, Codec, Format

# The rms rounding error of a Gaussian row, as a share of the row, by bits.
ROUNDING_NOISE = {2: 0.37, 4: 0.11, 8: 0.006, 16: 0.0}
# The logit noise, in nats, that ruins attention. SmolLM2 has at most 1.8, at 2 bits.
MAX_LOGIT_NOISE = 3.0


def format_for(settings: KVSettings) -> Format:
    if settings.is_exact:
        return Format()
    key_bits, value_bits = widths(settings.kv)
    keys, values, residual = Codec(key_bits), Codec(value_bits), BFLOAT16
    if settings.kv == KV4_RL:
        keys, values, residual = Codec(4, affine=True), Codec(4, affine=True), Codec(8, affine=True)
    elif settings.kv_transform == OSCAR:
        keys = Codec(key_bits, True, oscar.KEY_CLIP if key_bits == 2 else 1.0)
        values = Codec(value_bits, True, oscar.VALUE_CLIP if value_bits == 2 else 1.0)
    return Format(keys, values, residual, settings.sinks, settings.recent)


def exact_specs(model_spec: ModelSpec, fmt: Format | None = None) -> list[LayerSpec]:
    return [layer.stored_as(fmt or Format()) for layer in model_spec.layers]


def packed_specs(
    model_spec: ModelSpec,
    settings: KVSettings,
    transforms: Sequence[Transform],
    moves_tokens: bool = False,
) -> list[LayerSpec]:
    """Layers whose keys would not survive the chosen width get a wider one, with a warning.

    Args:
        moves_tokens: whether tokens leave their slots, so that no drift can follow them.
    """
    fmt = format_for(settings)
    transforms = [replace(t, drift=None) if moves_tokens else t for t in transforms]
    specs = [
        replace(spec, format=_wide_enough(fmt, transform), transform=transform)
        for spec, transform in zip(exact_specs(model_spec), transforms, strict=True)
    ]
    if widened := [
        f"{index} ({spec.format.keys.bits} bits)"
        for index, spec in enumerate(specs)
        if spec.format.keys != fmt.keys
    ]:
        warn(
            f"{fmt.keys.bits}-bit keys would ruin attention in some layers, which keep wider "
            f"ones: {', '.join(widened)}"
        )
    return specs


def warn_if_poor(settings: KVSettings) -> None:
    if not settings.is_exact and 2 in widths(settings.kv) and not settings.is_calibrated:
        warn(
            f"{settings.kv} without calibration gives poor answers; "
            f"make a bundle with: accel compress MODEL -o DIR --kv {settings.kv}"
        )


def _wide_enough(fmt: Format, transform: Transform) -> Format:
    sensitivity = (transform.drift or transform).sensitivity
    for bits, noise in ROUNDING_NOISE.items():
        if bits >= fmt.keys.bits and noise * sensitivity <= MAX_LOGIT_NOISE:
            return fmt if bits == fmt.keys.bits else replace(fmt, keys=Codec(bits))
    raise ValueError(f"the keys' sensitivity is {sensitivity}")
