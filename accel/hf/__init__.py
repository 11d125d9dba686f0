"""The transformers host."""

# It prepares the import of transformers' models.
import accel.probe  # noqa: F401
