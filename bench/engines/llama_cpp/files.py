"""A model's GGUF files: converted, checked, quantized by llama.cpp, and kept in a disk cache."""

import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.data import prompts
from accel.data.samples import Sample
from accel.errors import AccelError, explained, warn
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core.disk_cache import DiskCache, Tensors
from bench.core.log_probs import Passage, mean_kl, plain_log_probs
from bench.core.reference import streamed_float32
from bench.core.results import Row
from bench.engines.llama_cpp import binding, conversion, importance, quantizer
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.settings import Setting

F16 = "F16"
# The quantizer reads no importance matrix for these.
UNWEIGHTED = (F16, "BF16", "Q8_0")
# The block of the K and IQ types.
SUPER_BLOCK = 256
PROBE_TOKENS, MOST_F16_KL = 32, 2e-3
TRIAL_LAYERS = 2


@dataclass(frozen=True)
class GgufFile:
    """`kind` is llama.cpp's name for its mix of types, and `layer_types` lists those it has."""

    path: Path
    kind: str
    weight_bytes: int
    layer_bits: float
    layer_types: str

    @classmethod
    def read(cls, path: Path, kind: str) -> "GgufFile":
        import gguf

        with explained(f"{path} is damaged; delete it", ValueError, IndexError):
            tensors = gguf.GGUFReader(path).tensors
        layers = [x for x in tensors if x.name.startswith("blk.") and len(x.shape) == 2]
        counts = Counter[str]()
        for matrix in layers:
            counts[matrix.tensor_type.name] += int(matrix.n_elements)
        blocks = {key.name: block for key, (block, _) in gguf.GGML_QUANT_SIZES.items()}
        block = blocks.get(kind, SUPER_BLOCK)
        if ragged := [x.tensor_type.name for x in layers if int(x.shape[0]) % block]:
            warn(
                f"{len(ragged)} of the {len(layers)} matrices of llama.cpp's {kind} fall back to "
                f"{' or '.join(sorted(set(ragged)))}: their rows are no multiple of {block}"
            )
        bits = 8 * sum(int(x.n_bytes) for x in layers) / counts.total()
        shares = ", ".join(f"{key} {n / counts.total():.0%}" for key, n in counts.most_common())
        return cls(path, kind, sum(int(x.n_bytes) for x in tensors), bits, shares)

    def sizes(self) -> Row:
        return {"weight_bytes": self.weight_bytes, "layer_bits": self.layer_bits}


class GgufFiles:
    """The importance matrix comes from `samples`, and the model writes what they lack.

    With None there is no such matrix.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        cache: DiskCache,
        samples: list[Sample] | None,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._cache, self._progress = checkpoint, cache, progress
        self._samples = samples

    def of(self, kind: str) -> GgufFile:
        if kind == F16:
            return GgufFile.read(self._f16(), kind)
        samples = None if kind in UNWEIGHTED else self._samples
        write = functools.partial(self._quantize, kind, samples)
        path = self._cache.file(f"{kind}.gguf", (binding.api().__version__, samples), write)
        return GgufFile.read(path, kind)

    def first_layers(self, file: GgufFile) -> Path:
        """A model that is quick to try settings on."""
        if not (dropped := range(TRIAL_LAYERS, self._checkpoint.config.num_hidden_layers)):
            return file.path
        write = functools.partial(quantizer.drop_layers, file.path, layers=dropped)
        with explained(f"llama.cpp cannot copy {file.path}", quantizer.QuantizerError):
            return self._cache.file(f"{file.kind}-trial.gguf", file.path.name, write)

    @functools.cached_property
    def _source(self) -> DenseCheckpoint:
        return DenseCheckpoint(self._checkpoint, packs_layers=True)

    def _f16(self) -> Path:
        return self._cache.file(f"{F16}.gguf", None, self._convert)

    def _convert(self, path: Path) -> None:
        """A wrong conversion would count against llama.cpp, so it must prove right."""
        checkpoint, spec = self._checkpoint, self._checkpoint.model_spec
        conversion.write(self._source, path, functools.partial(self._progress, "Writing GGUF"))
        ids = prompts.probe_ids(checkpoint.tokenizer, checkpoint.config.vocab_size, spec.context)
        probe = Passage(torch.tensor(ids[:PROBE_TOKENS]), 0)
        with Library() as library:
            actual = library.engine(path, Setting(), (), PROBE_TOKENS).log_probs(probe)
        kl = mean_kl(plain_log_probs(streamed_float32(self._source), probe), actual)
        if kl > MOST_F16_KL or not actual.isfinite().all():
            raise AccelError(
                f"llama.cpp does not run {checkpoint.name} as transformers does, even in F16: "
                + (f"its KL is {kl:.2g}" if kl else "its logits are not finite")
            )

    def _quantize(self, kind: str, samples: list[Sample] | None, path: Path) -> None:
        source, matrix = self._f16(), None
        if samples is not None:
            make = functools.partial(self._importance, samples)
            matrix = self._cache.tensor_file("importance", samples, make)
        progress = functools.partial(self._progress, f"Quantizing to {kind}")
        file_type, threads = binding.file_types()[kind], torch.get_num_threads()
        with explained(f"llama.cpp cannot write {kind}", quantizer.QuantizerError):
            quantizer.quantize(source, path, file_type, matrix, threads, progress)

    def _importance(self, samples: list[Sample]) -> Tensors:
        rows = importance.chunks(self._checkpoint, samples, self._progress)
        found = importance.mean_squares(self._source, rows, self._progress)
        return conversion.with_gguf_names(self._checkpoint.config, found)
