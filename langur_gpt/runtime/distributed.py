"""Collectives for torchrun. With a single rank, they are no-ops."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gptconfig import GPTConfig
from langur_gpt.errors import UserError
from langur_gpt.hardware import get_hardware

TIMEOUT = timedelta(hours=1)
RETAINED_GROUPS: list[object] = []
LOST_PEER_MESSAGES = ("Connection reset", "Connection closed", "Broken pipe", "Timed out", "NCCL")


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def uses_fsdp(config: GPTConfig) -> bool:
    return config.parallel == "fsdp" and get_world_size() > 1


def get_rank_indices(count: int) -> Iterator[tuple[int, bool]]:
    """This rank's indices below `count`, and False for the repeats that keep FSDP ranks in sync."""
    for index in range(get_rank(), count + -count % get_world_size(), get_world_size()):
        yield min(index, count - 1), index < count


def find_network_interface(address: str) -> str | None:
    """The network interface through which Linux routes to an IPv4 `address`. Nothing is sent."""
    import fcntl

    get_address = 0x8915  # SIOCGIFADDR
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket, suppress(OSError):
        udp_socket.connect((address, 9))
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                ifreq = fcntl.ioctl(udp_socket, get_address, name.encode().ljust(40, b"\0"))
                if ifreq[20:24] == socket.inet_aton(udp_socket.getsockname()[0]):
                    return name
    return None


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes that torchrun started, if it did."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    # gloo carries the small CPU messages even beside NCCL, so they never wait for the GPU.
    has_nccl = get_hardware(device).is_cuda and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    if int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) < world_size and sys.platform == "linux":
        # gloo would listen on the host name's address, which is often 127.0.1.1. The master may
        # resolve its own name to that too, so the last rank publishes the master's real address.
        store_key = f"master address/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        if rank == world_size - 1:
            store.set(store_key, str(socket.getaddrinfo(os.environ["MASTER_ADDR"], None)[0][4][0]))
        if interface := find_network_interface(store.get(store_key).decode()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store = dist.PrefixStore("group", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=TIMEOUT)
    # DDP must not be the group's last owner. It would wait for gloo's threads while it holds the
    # GIL, which they need to free their last tensors: a deadlock at exit.
    RETAINED_GROUPS.append(dist.group.WORLD)
    try:
        yield
    except RuntimeError as error:
        if any(message in str(error) for message in LOST_PEER_MESSAGES):
            raise UserError(
                f"Rank {get_rank()} lost contact with another rank, which has probably died. "
                "Run the same command again to resume from the last checkpoint."
            ) from error
        raise
    dist.destroy_process_group()


def all_reduce_sum(tensor: Tensor) -> Tensor:
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_max(*values: float) -> list[float]:
    """Each value's maximum over the ranks."""
    tensor = torch.tensor(values, dtype=torch.float64)
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def broadcast_object[T](value: T) -> T:
    """Return rank 0's value on every rank."""
    objects: list[Any] = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(objects, device=torch.device("cpu"))
    return objects[0]


def all_gather_object[T](value: T) -> list[T]:
    """Return all ranks' values on every rank."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    all_reduce_max(0)
