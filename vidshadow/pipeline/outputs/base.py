"""What the frame loop produces, and the interface of its consumers."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from vidshadow.engine.estimate import Estimate
from vidshadow.media.frames import Frame, StreamPacket
from vidshadow.media.images import StillImage


@dataclass(frozen=True)
class FrameResult[Item: (Frame, StillImage)]:
    """One processed frame or photo. Its arrays are shared between outputs, which must not modify them."""

    index: int
    """The number of earlier frames in the job, over all tracks."""
    time: float
    """Seconds from the start of the input."""
    frame: Item
    """The relit frame."""
    original: Item | None
    """The unmodified frame, if requested."""
    matte: np.ndarray | None
    """(H, W) uint8 in storage orientation, if requested."""
    estimate: Estimate


class Output:
    """The frame loop calls `write` and `write_packet` in order, on its encoder thread."""

    needs_original = False
    needs_matte = False

    def needs_original_at(self, index: int) -> bool:
        return self.needs_original

    def write(self, result: FrameResult[Any]) -> None:
        raise NotImplementedError

    def write_packet(self, packet: StreamPacket | Frame) -> None:
        """Receive a packet of another stream, or a frame that an interrupted run has already encoded."""


class Writer(Protocol):
    """A `VideoWriter` or an `ImageWriter`."""

    @property
    def notes(self) -> list[str]: ...

    @property
    def encoder_name(self) -> str: ...

    @property
    def resume_time(self) -> float | None: ...

    def write(self, item: Any, /) -> None: ...


class WriterOutput(Output):
    """An output that encodes one frame per result."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    def write_packet(self, packet: StreamPacket | Frame) -> None:
        self.writer.write(packet)
