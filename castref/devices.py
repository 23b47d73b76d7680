"""Chooses the device, once."""

from castref_engine.checkpoint.base import Checkpoint
from castref_engine.errors import check_choice
from castref_engine.interface import Decoder

DEVICES = ("auto", "cpu")


def choose_device(device: str) -> str:
    check_choice("device", device, DEVICES)
    return "cpu"


def open_decoder(checkpoint: Checkpoint, device: str, threads: int | None, context: int | None) -> Decoder:
    choose_device(device)
    from castref_engine.decoder import CpuDecoder

    return CpuDecoder(checkpoint, threads, context)
