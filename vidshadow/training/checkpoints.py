"""Training checkpoints: a versioned dict of state dicts, saved by torch and read without executing a pickle.

Format 2 has the keys "format", "step", "history", "generator", "ema" and "optimizer", and with an adversarial loss
also "critic" and "critic_optimizer". "optimizer" is keyed by parameter name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vidshadow.errors import VidshadowError
from vidshadow.files import atomic_write, translate_write_errors
from vidshadow.models.migration import migrate_key, migrate_state_dict
from vidshadow.training.optimizer import partition_parameter_names

FORMAT_VERSION = 2
BATCH_NORM_BUFFERS = (".running_mean", ".running_var", ".num_batches_tracked")


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_write(path) as temporary_path, translate_write_errors(path), temporary_path.open("wb") as file:
        torch.save(state | {"format": FORMAT_VERSION}, file)


@contextmanager
def open_checkpoint(path: Path, architecture: str) -> Iterator[dict[str, Any]]:
    """Yield the checkpoint at `path` in the current format. A failure to read or apply it raises VidshadowError."""
    try:
        state = torch.load(path, "cpu", weights_only=True)
        if (version := state["format"]) > FORMAT_VERSION:
            raise VidshadowError(f"{path} is in checkpoint format {version}: upgrade vidshadow to read it")
        yield _migrate_format_1(state, architecture) if version == 1 else state
    except VidshadowError:
        raise
    except Exception as error:  # A corrupt pickle can raise nearly any exception type.
        raise VidshadowError(f"{path} is corrupt or belongs to another recipe: choose another directory") from error


def _migrate_format_1(state: dict[str, Any], architecture: str) -> dict[str, Any]:
    def migrate_generator(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        arrays = migrate_state_dict(architecture, {name: tensor.numpy() for name, tensor in state_dict.items()})
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    ema = {name.removeprefix("module."): tensor for name, tensor in state.pop("average").items()}
    state["ema"] = {"n_averaged": ema.pop("n_averaged")}
    state["ema"] |= {f"module.{name}": tensor for name, tensor in migrate_generator(ema).items()}

    # Format 1 stored Adam's state and then Muon's, each keyed by an index into its own parameters in model order.
    parts = state.pop("optimiser")["parts"]
    parameters = [item for item in state["generator"].items() if not item[0].endswith(BATCH_NORM_BUFFERS)]
    name_lists = partition_parameter_names(parameters, uses_muon=len(parts) == 2)
    state["optimizer"] = {
        migrate_key(names[index]): moments
        for part, names in zip(parts, name_lists, strict=False)
        for index, moments in part["state"].items()
    }
    state["generator"] = migrate_generator(state["generator"])
    if "critic_optimiser" in state:
        state["critic_optimizer"] = state.pop("critic_optimiser")
    return state
