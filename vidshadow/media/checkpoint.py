"""An append-only log of encoded video packets, from which an interrupted job rebuilds the start of its output.

The file is a series of records: a little-endian uint32 payload size, the payload's CRC-32, and the payload. The first
payload is a JSON header with the format version and the encoder configuration. Each further one is `RECORD_FIELDS`,
the packet's data, and any alpha side data. Reading stops at the first incomplete or corrupt record.
"""

import json
import math
import struct
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

FORMAT_VERSION = 1
RECORD_PREFIX = struct.Struct("<II")
RECORD_FIELDS = struct.Struct("<IQdqqq?I")
ALPHA_SIDE_DATA: Any = "matroska_block_additional"


class PacketRecord(NamedTuple):
    track_index: int
    frame_index: int
    """The position of the packet's frame in presentation order."""
    resume_time: float
    """The input time up to which no pixels are needed once this packet and those of all earlier frames are stored."""
    pts: int
    dts: int
    duration: int
    is_keyframe: bool
    data_size: int


class PacketCheckpoint:
    """Opens or creates the log at `path`. A log with another `configuration` is discarded.

    A restarted encoder begins with a keyframe, so the stored packets of a track are usable up to the last point at
    which they hold every frame up to some frame, and no later one. The rest are removed from the file.
    """

    def __init__(self, path: Path, configuration: dict[int, Any]) -> None:
        header = json.dumps({"version": FORMAT_VERSION, "av": av.__version__, "tracks": configuration}).encode()
        path.touch()
        self._file: BinaryIO = path.open("r+b")
        self._positions: dict[int, deque[int]] = {track_index: deque() for track_index in configuration}
        self.resume_time: float | None = None
        """The input time up to which every track is stored."""
        if self._read_payload() == header:
            self._scan_records()
        else:
            self._file.truncate(0)
            self._append_payload(header)

    def pop_packet(self, track_index: int) -> av.Packet | None:
        """Return the track's next stored packet in decoding order, or None when all have been returned."""
        if not self._positions[track_index]:
            return None
        self._file.seek(self._positions[track_index].popleft())
        payload = self._read_payload()
        assert payload
        record, data = PacketRecord(*RECORD_FIELDS.unpack_from(payload)), payload[RECORD_FIELDS.size :]
        packet: av.Packet = av.Packet(data[: record.data_size])
        packet.pts, packet.dts, packet.duration = record.pts, record.dts, record.duration
        packet.is_keyframe = record.is_keyframe
        if alpha := data[record.data_size :]:
            side_data = PacketSideData(packet_sidedata_type_from_literal(ALPHA_SIDE_DATA), len(alpha))  # type: ignore[call-arg]
            side_data.update(alpha)
            packet.set_sidedata(side_data)
        return packet

    def append_packet(self, track_index: int, frame_index: int, resume_time: float, packet: av.Packet) -> None:
        times = packet.pts, packet.dts, packet.duration or 0
        fields = RECORD_FIELDS.pack(track_index, frame_index, resume_time, *times, packet.is_keyframe, packet.size)
        alpha = bytes(packet.get_sidedata(ALPHA_SIDE_DATA)) if packet.has_sidedata(ALPHA_SIDE_DATA) else b""
        self._append_payload(fields + bytes(packet) + alpha)

    def close(self) -> None:
        self._file.close()

    def _scan_records(self) -> None:
        """Truncate the file at the last record after which no track has a frame missing."""
        packet_counts: Counter[int] = Counter()
        frame_counts: Counter[int] = Counter()
        times = dict.fromkeys(self._positions, -math.inf)
        pending, valid_size = [], self._file.tell()
        for position, record in self._iter_records():
            track_index = record.track_index
            pending.append((track_index, position))
            packet_counts[track_index] += 1
            frame_counts[track_index] = max(frame_counts[track_index], record.frame_index + 1)
            times[track_index] = max(times[track_index], record.resume_time)
            if packet_counts == frame_counts:
                for index, pending_position in pending:
                    self._positions[index].append(pending_position)
                pending, valid_size = [], self._file.tell()
                self.resume_time = min(times.values()) if -math.inf not in times.values() else None
        self._file.truncate(valid_size)

    def _iter_records(self) -> Iterator[tuple[int, PacketRecord]]:
        position = self._file.tell()
        while payload := self._read_payload():
            yield position, PacketRecord(*RECORD_FIELDS.unpack_from(payload))
            position = self._file.tell()

    def _read_payload(self) -> bytes | None:
        prefix = self._file.read(RECORD_PREFIX.size)
        if len(prefix) < RECORD_PREFIX.size:
            return None
        size, checksum = RECORD_PREFIX.unpack(prefix)
        payload = self._file.read(size)
        return payload if zlib.crc32(payload) == checksum else None

    def _append_payload(self, payload: bytes) -> None:
        self._file.seek(0, 2)
        self._file.write(RECORD_PREFIX.pack(len(payload), zlib.crc32(payload)) + payload)
        self._file.flush()
