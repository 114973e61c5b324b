"""Per-frame label maps in a temporary database on disk, so that memory does not grow with a shot's length."""

import pickle
import sqlite3
import threading
import zlib
from collections.abc import Sequence
from typing import Any

from vidshadow.errors import VidshadowError


class FrameStore[Value]:
    """Values by group and time. Thread-safe. SQLite deletes the file when the process ends, however it ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False, autocommit=True)
        self._execute_query(
            "CREATE TABLE frames (group_id INTEGER, time REAL, value BLOB, PRIMARY KEY (group_id, time))"
        )

    def write_value(self, group_id: int, time: float, value: Value) -> None:
        data = zlib.compress(pickle.dumps(value), 1)
        self._execute_query("INSERT OR REPLACE INTO frames VALUES (?, ?, ?)", (group_id, time, data))

    def read_values(self, group_id: int, start: float, stop: float) -> list[Value]:
        """Return the values with times from `start` to `stop` inclusive, in time order."""
        query = "SELECT value FROM frames WHERE group_id = ? AND time BETWEEN ? AND ? ORDER BY time"
        return [pickle.loads(zlib.decompress(data)) for (data,) in self._execute_query(query, (group_id, start, stop))]

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _execute_query(self, query: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(query, parameters).fetchall()
        except sqlite3.OperationalError as error:
            raise VidshadowError(f"cannot write tracking data to the temporary directory: {error}") from error
