"""The training device, and the process group that `torchrun` or `accelerate launch` starts."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from lobule.core.errors import InputError

T = TypeVar("T")
PROCESS_GROUP_TIMEOUT = timedelta(days=1)  # Other processes wait while the main one prepares the data.


def get_process_count() -> int:
    """Return the number of processes that the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Return whether this process has rank 0, and therefore writes the files."""
    return int(os.environ.get("RANK", 0)) == 0


def require_single_process(operation: str) -> None:
    """Raise InputError, naming `operation`, if a launcher started several processes."""
    if get_process_count() > 1:
        raise InputError(
            f"{operation} runs in 1 process, found {get_process_count()}; "
            "start it without torchrun or accelerate launch"
        )


@dataclass(frozen=True)
class DistributedContext:
    """Where and in which precision networks run.

    Every process samples the same global batch, runs the network on its shard, and computes the loss of the
    whole batch. A loss that pools over the batch, such as Dice, is then independent of the process count.
    """

    device: torch.device
    use_bfloat16: bool = False
    process_count: int = 1

    @classmethod
    def from_device(cls, device: str) -> Self:
        """Select `device` ("auto", "cpu" or "cuda"), and join the process group if there is one.

        Raises:
            InputError: The device is unknown or unavailable.
        """
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"expected device 'auto', 'cpu' or 'cuda', found '{device}'")
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                "device is 'cuda', but PyTorch sees no CUDA GPU; check the driver and PyTorch's build, "
                "or use the device 'cpu'"
            )
        selected = torch.device("cpu")
        if device != "cpu" and torch.cuda.is_available():
            selected = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(selected)
            torch.backends.cudnn.benchmark = True
        if get_process_count() > 1 and not distributed.is_initialized():
            backend = "nccl" if selected.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
        return cls(selected, process_count=get_process_count())

    def has_bfloat16(self) -> bool:
        """Return whether the hardware supports bfloat16; emulation is slower than float32."""
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        # Older PyTorch releases have no public way to ask, and train in float32.
        capabilities: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return bool(capabilities.get("avx512_bf16"))

    def run_network(self, network: nn.Module, *inputs: Tensor) -> Any:
        """Return the network's output, a tensor or a tuple of tensors, for the whole batch.

        Raises:
            InputError: The batch has fewer samples than there are processes.
        """
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            if self.process_count == 1 or not network.training:
                return network(*(tensor.to(self.device) for tensor in inputs))
            batch_size, rank = len(inputs[0]), distributed.get_rank()
            if batch_size < self.process_count:
                raise InputError(
                    f"batch size {batch_size} is smaller than the process count {self.process_count}"
                )
            shard = slice(
                rank * batch_size // self.process_count, (rank + 1) * batch_size // self.process_count
            )
            outputs = network(*(tensor[shard].to(self.device) for tensor in inputs))
        if isinstance(outputs, tuple):
            return tuple(self._gather_shards(output, shard, batch_size) for output in outputs)
        return self._gather_shards(outputs, shard, batch_size)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Wrap `module` in DistributedDataParallel if there are several processes."""
        if self.process_count == 1:
            return module
        # A recipe may leave a head or an encoder level out of its loss.
        return DistributedDataParallel(module, find_unused_parameters=True)

    def broadcast_value(self, value: T) -> T:
        """Return the main process's `value` in every process. All processes must call this."""
        values = [value]
        if self.process_count > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def wait_for_processes(self) -> None:
        """Block until every process has reached this call."""
        if self.process_count > 1:
            distributed.barrier()

    def _gather_shards(self, output: Tensor, shard: slice, batch_size: int) -> Tensor:
        """Return the whole batch's output. Gradients flow only into this process's shard."""
        gathered = output.new_zeros(batch_size, *output.shape[1:])
        gathered[shard] = output.detach()
        distributed.all_reduce(gathered)
        output = output.clone()
        if output.requires_grad:
            # DistributedDataParallel averages gradients, but the shards' gradients must be summed.
            output.register_hook(lambda gradient: gradient * self.process_count)
        return torch.cat([gathered[: shard.start], output, gathered[shard.stop :]])
