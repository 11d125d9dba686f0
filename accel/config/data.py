"""The user's own text."""

from typing import Annotated

from accel.config.schema import FILE, Location, Options


class FieldOptions(Options, total=False):
    """Data."""

    data_field: str | None
    """The column or field to read, if it has none of the usual names."""


class DataOptions(FieldOptions, total=False):
    """Data."""

    data: Annotated[Location | None, FILE]
    """Text, JSON Lines, JSON, CSV or Parquet, gzipped or not, or a folder of them."""
