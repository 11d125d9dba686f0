"""Turns the user's settings into each layer's storage, for any host."""

from collections.abc import Sequence
from dataclasses import replace

from accel import options
from accel.errors import warn
from accel.geometry import Geometry
from accel.options import KVSettings
from kvcache.basis import Transform
from kvcache.calibration import oscar
from kvcache.codecs import BFLOAT16, Codec, Format
from kvcache.layer import LayerSpec

# The rms rounding error of a Gaussian row, as a share of the row, by bits.
ROUNDING_NOISE = {2: 0.37, 4: 0.11, 8: 0.006, 16: 0.0}
# Nats of logit noise past which attention is lost. SmolLM2 has at most 1.8, at 2 bits.
MAX_LOGIT_NOISE = 3.0


def format_for(settings: KVSettings) -> Format:
    if settings.kv == options.EXACT:
        return Format()
    key_bits, value_bits = options.widths(settings.kv)
    keys, values, ring = Codec(key_bits), Codec(value_bits), BFLOAT16
    if settings.kv == options.KV4_RL:
        keys, values, ring = Codec(4, affine=True), Codec(4, affine=True), Codec(8, affine=True)
    elif settings.kv_transform == options.OSCAR:
        keys = Codec(key_bits, True, oscar.KEY_CLIP if key_bits == 2 else 1.0)
        values = Codec(value_bits, True, oscar.VALUE_CLIP if value_bits == 2 else 1.0)
    return Format(keys, values, ring, settings.sinks, settings.recent)


def exact_specs(geometry: Geometry, form: Format | None = None) -> list[LayerSpec]:
    return [
        LayerSpec(geometry.kv_heads, geometry.head_dim, form or Format(), window=window)
        for window in geometry.windows
    ]


def packed_specs(
    geometry: Geometry, settings: KVSettings, transforms: Sequence[Transform]
) -> list[LayerSpec]:
    """Layers whose keys would not survive the chosen width get a wider one, with a warning."""
    form = format_for(settings)
    specs = [
        replace(spec, format=_wide_enough(form, transform), transform=transform)
        for spec, transform in zip(exact_specs(geometry), transforms, strict=True)
    ]
    if widened := [
        f"{index} ({spec.format.keys.bits} bits)"
        for index, spec in enumerate(specs)
        if spec.format != form
    ]:
        warn(
            f"{form.keys.bits}-bit keys would ruin attention in some layers, which keep wider "
            f"ones: {', '.join(widened)}"
        )
    return specs


def warn_if_poor(settings: KVSettings) -> None:
    if (
        settings.kv != options.EXACT
        and 2 in options.widths(settings.kv)
        and not settings.is_calibrated
    ):
        warn(
            f"{settings.kv} without calibration gives poor answers; "
            f"make a bundle with: accel compress MODEL -o DIR --kv {settings.kv}"
        )


def _wide_enough(form: Format, transform: Transform) -> Format:
    for bits, noise in ROUNDING_NOISE.items():
        if bits >= form.keys.bits and noise * transform.sensitivity <= MAX_LOGIT_NOISE:
            return form if bits == form.keys.bits else replace(form, keys=Codec(bits))
    raise ValueError(f"the keys' sensitivity is {transform.sensitivity}")
