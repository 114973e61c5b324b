"""Captures what native libraries log, so that it can become part of a one-line error."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import av

_lock = threading.RLock()


@contextmanager
def capture_native_logs() -> Iterator[list[str]]:
    """Yield a list that, on exit, holds FFmpeg's warnings and the lines written to file descriptor 2.

    x264, libtiff and libpng write there directly. The redirection affects every thread, so keep the block short.
    """
    messages: list[str] = []
    with _lock, tempfile.TemporaryFile() as file, av.logging.Capture() as records:
        level, skips_repeats = av.logging.get_level(), av.logging.get_skip_repeated()
        sys.stderr.flush()
        saved_descriptor = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            av.logging.set_level(av.logging.WARNING)
            av.logging.set_skip_repeated(False)
            yield messages
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skips_repeats)
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)
            file.seek(0)
            lines = [*file.read().decode(errors="replace").splitlines(), *(text for _, _, text in records)]
            messages += [re.sub(r"^\w+ ?\[\w+\]: ", "", " ".join(line.split())) for line in lines if line.strip()]
