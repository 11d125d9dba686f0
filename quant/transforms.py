"""Changes of basis that prepare vectors for quantization. Vectors are rows, and results float64."""

import math

import torch

# Eigenvalues below this share of the largest are raised to it, so that inverses stay bounded.
EIGENVALUE_FLOOR = 1e-6


def is_power_of_two(size: int) -> bool:
    return size & (size - 1) == 0


def hadamard(size: int, device: torch.device | str | None = None) -> torch.Tensor:
    """An orthogonal `[size, size]` matrix that spreads each channel over all the others.

    It is Sylvester's for a power of two. Any other size gets the Hartley matrix, whose entries
    are at most √2 times as large and whose first row is constant too.
    """
    if is_power_of_two(size):
        matrix = torch.ones(1, 1, dtype=torch.float64, device=device)
        while len(matrix) < size:
            matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    else:
        index = torch.arange(size, dtype=torch.float64, device=device)
        angles = torch.outer(index, index) * (2 * math.pi / size)
        matrix = angles.cos() + angles.sin()
    return matrix / math.sqrt(size)


def signed_hadamard(size: int, device: torch.device | str | None = None) -> torch.Tensor:
    """`hadamard` after fixed pseudo-random signs, so that a constant row stays spread out."""
    # The top bit of a multiplicative hash: unlike a library's generator, it never changes.
    signs = [1 - 2 * ((index + 1) ** 3 * 2654435761 >> 31 & 1) for index in range(size)]
    return torch.tensor(signs, device=device)[:, None] * hadamard(size, device)


def matrix_power(
    matrix: torch.Tensor, power: float, floor: float = EIGENVALUE_FLOOR
) -> torch.Tensor:
    """A real power of symmetric, positive semi-definite matrices `[..., d, d]`."""
    values, vectors = torch.linalg.eigh((matrix + matrix.mT) / 2)
    values = torch.maximum(values, floor * values[..., -1:]).clamp(min=1e-100)
    return (vectors * values.pow(power).unsqueeze(-2)) @ vectors.mT


def balance(signal: torch.Tensor, reader: torch.Tensor) -> torch.Tensor:
    """The matrix T for which rounding `x @ T` least disturbs products with the reading vectors.

    The noise in a product grows with tr(A X A) · tr(A⁻¹ W A⁻¹), which is smallest where A² is the
    geometric mean of X⁻¹ and W. A rotation then gives every stored channel the same variance.

    Args:
        signal: X, `[..., d, d]`, the covariance of the stored vectors.
        reader: W, `[..., d, d]`, the second moment of the vectors that they are multiplied with.
    """
    signal, reader = (matrix_power(_unit_trace(moment), 1) for moment in (signal, reader))
    root, inverse_root = matrix_power(signal, 0.5), matrix_power(signal, -0.5)
    # Products of two floored matrices can legitimately span the square of the floor.
    middle = matrix_power(root @ reader @ root, 0.5, EIGENVALUE_FLOOR**2)
    stretch = matrix_power(inverse_root @ middle @ inverse_root, 0.5, EIGENVALUE_FLOOR**2)
    axes = torch.linalg.eigh(stretch @ signal @ stretch).eigenvectors.flip(-1)
    return stretch @ axes @ hadamard(signal.shape[-1], signal.device)


def _unit_trace(moment: torch.Tensor) -> torch.Tensor:
    """Scales to a trace of 1. A matrix of zeros prefers no direction, and becomes the identity."""
    trace = moment.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
    size = moment.shape[-1]
    eye = torch.eye(size, dtype=moment.dtype, device=moment.device)
    return torch.where(trace > 0, moment / trace, eye / size)
