"""Builds TensorRT engines with Torch-TensorRT, for full TensorRT or TensorRT for RTX, and caches them per user."""

import hashlib
import io
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

from vidshadow.backends import BackendUnavailableError
from vidshadow.backends.cuda_graph import Network
from vidshadow.backends.driver import describe_tensorrt
from vidshadow.errors import format_missing_extra
from vidshadow.files import get_cache_directory, get_cached_file, is_cached, temporary_directory

log = logging.getLogger(__name__)


def build_engine(module: nn.Module, examples: Sequence[Tensor], timing_cache_path: Path) -> nn.Module:
    """Compile all of `module` into one engine for the shapes of `examples`. Operators keep the graph's dtypes."""
    import torch_tensorrt

    compiled = torch_tensorrt.dynamo.compile(
        torch.export.export(module, tuple(examples)),
        arg_inputs=list(examples),
        require_full_compilation=True,
        min_block_size=1,
        disable_tf32=True,
        timing_cache_path=str(timing_cache_path),
    )
    # A graph without any supported operator is returned as it is, despite require_full_compilation.
    partition_names = [name for name, _ in compiled.named_children() if name.startswith("_run_on_")]
    if partition_names != ["_run_on_acc_0"]:
        raise BackendUnavailableError(f"expected one TensorRT engine, got the partitions {partition_names}")
    return compiled


class EngineCache:
    """The engines of one set of weights and code, which `content_key` identifies, for the current GPU."""

    def __init__(self, content_key: str) -> None:
        if (installation := describe_tensorrt()) is None:
            raise BackendUnavailableError(format_missing_extra("TensorRT", "tensorrt"))
        try:
            # The import prints its errors to stdout, which may be the output video.
            with redirect_stdout(io.StringIO()):
                import torch_tensorrt  # noqa: F401
        except Exception as error:  # It raises a plain Exception when TensorRT's libraries do not load.
            raise BackendUnavailableError(f"{installation} does not load: {get_first_line(error)}") from error
        gpu = torch.cuda.get_device_name(), torch.cuda.get_device_capability()
        self._platform_key, self._content_key = _hash_key(installation, torch.__version__, gpu), content_key

    def load_engine(
        self,
        name: str,
        create_module: Callable[[], nn.Module],
        examples: Sequence[Tensor],
        verify: Callable[[Network], Network],
    ) -> Network:
        """Return `verify(engine)` for the engine of the module that `name` and the shapes of `examples` identify.

        A cached engine that is corrupt, does not load or makes `verify` raise is rebuilt. Loading one unpickles it, so
        only a file whose checksum matches is loaded.
        """
        import torch_tensorrt

        key = _hash_key(self._platform_key, self._content_key, [tuple(example.shape) for example in examples])
        file_name = f"{name}-{key}.pt2"
        path = get_cache_directory() / file_name

        def load_and_verify() -> Network:
            get_cached_file(file_name, lambda temporary: self._save_engine(name, create_module(), examples, temporary))
            try:
                return verify(torch_tensorrt.load(str(path)).module())
            except Exception as error:
                if not isinstance(error, torch.OutOfMemoryError):
                    with suppress(OSError):
                        path.unlink()
                raise

        if is_cached(file_name):
            with suppress(Exception):
                return load_and_verify()
        return load_and_verify()

    def _save_engine(self, name: str, module: nn.Module, examples: Sequence[Tensor], output_path: Path) -> None:
        import torch_tensorrt

        log.info("Building the TensorRT engine %s for %dx%d (once)", name, examples[0].shape[3], examples[0].shape[2])
        timing_cache_path = get_cache_directory() / f"tensorrt-timings-{self._platform_key}.bin"
        with FileLock(f"{timing_cache_path}.lock"), temporary_directory(output_path) as directory:
            # Torch-TensorRT rewrites the timing cache in place, so it gets a copy that an interruption may truncate.
            timing_cache_copy = directory / timing_cache_path.name
            with suppress(FileNotFoundError):
                shutil.copyfile(timing_cache_path, timing_cache_copy)
            engine = build_engine(module, examples, timing_cache_copy)
            with suppress(FileNotFoundError):  # TensorRT for RTX has no timing cache.
                timing_cache_copy.replace(timing_cache_path)
            # torch requires the suffix .pt2, which the temporary `output_path` lacks.
            torch_tensorrt.save(engine, str(directory / "engine.pt2"), arg_inputs=list(examples))
            (directory / "engine.pt2").replace(output_path)


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _hash_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
