"""The messages between a server and its trainer: safetensors one way, and JSON back."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load, save

from drafters.online.recording import Transcript
from drafters.train.examples import Example
from quant.weights import Weight

STARTING = "is starting"


class Report(NamedTuple):
    """The trainer's status.

    Attributes:
        threads: how many CPU threads it is about to use.
        progress: what it has done and what it waits for, to follow "the trainer" in the log.
        has_saved: whether it has just saved a better drafter to the folder.
    """

    threads: int
    buffer_bytes: int
    steps: int
    progress: str = STARTING
    has_saved: bool = False
    info: str | None = None
    warning: str | None = None

    def packed(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def unpacked(cls, message: bytes) -> "Report":
        return cls(*json.loads(message))


def pack_transcript(transcript: Transcript) -> bytes:
    marks = {"failed": transcript.failed, "is_held_out": torch.tensor([transcript.is_held_out])}
    return save(transcript.example._asdict() | marks)


def unpack_transcript(message: bytes) -> Transcript:
    tensors = load(message)
    example = Example(*(tensors[name] for name in Example._fields))
    return Transcript(example, tensors["failed"], bool(tensors["is_held_out"]))


def pack_tables(embedding: Weight, head: Weight) -> bytes:
    """The server sends its embedding and head, so that the trainer need not load the model."""
    tables = {"embedding": embedding} | ({} if head is embedding else {"head": head})
    return save({name: table.dense().cpu().contiguous() for name, table in tables.items()})


def unpack_tables(message: bytes, vocabulary: int, device: torch.device) -> tuple[Weight, Weight]:
    # A server pads its tables beyond the vocabulary.
    tables = {name: Weight(x[:vocabulary].to(device)) for name, x in load(message).items()}
    return tables["embedding"], tables.get("head", tables["embedding"])
