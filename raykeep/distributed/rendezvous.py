"""Sets up `torch.distributed` in a rank, anew after each death in its group."""

import ctypes
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import ray

from raykeep.distributed.coordinator import StoreCoordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.errors import RaykeepError
from raykeep.store.actor_records import Membership

_FOREVER = timedelta(days=20)  # torch counts this in milliseconds, in 32 bits


class Rendezvous:
    def __init__(self, identity: ActorIdentity) -> None:
        self._identity = identity
        self._host = ray.util.get_node_ip_address()
        self._listener = None
        self._coordinator: StoreCoordinator | None = None
        self.master: tuple[str, int] | None = None
        if identity.rank == 0:
            # Ours from now on, so no other process can take the port. Torch would also listen on
            # every interface.
            family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
            self._listener = socket.create_server((self._host, 0), family=family, backlog=4096)
            self.master = self._host, self._listener.getsockname()[1]

    def join(self, membership: Membership, timeout: float | None) -> StoreCoordinator:
        """Set torchrun's variables and initialise the default process group.

        Its collectives fail after `timeout` seconds, or by default after torch's 30 minutes.
        """
        rank, size, nodes = self._identity.rank, self._identity.size, membership.nodes
        on_gpu = bool(ray.get_gpu_ids())
        # Code uses LOCAL_RANK as a device's index.
        device = device_index(ray.get_gpu_ids()[0]) if on_gpu else 0
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": device if on_gpu else nodes[:rank].count(nodes[rank]),
            "LOCAL_WORLD_SIZE": nodes.count(nodes[rank]),
            "MASTER_ADDR": membership.host,
            "MASTER_PORT": membership.port,
        }
        os.environ.update({name: str(value) for name, value in variables.items()})
        self._choose_interface()

        import torch
        import torch.distributed as dist

        from raykeep.distributed.cpu_fsdp import allow_fsdp_on_cpus
        from raykeep.distributed.own_init import allow_own_init

        def connect(listener: int | None = None) -> Any:
            with _without_dns():
                return dist.TCPStore(  # type: ignore[attr-defined]
                    membership.host,
                    membership.port,
                    is_master=listener is not None,
                    timeout=_FOREVER,
                    wait_for_workers=False,
                    master_listen_fd=listener,
                    use_libuv=torch.__version__ >= "2.8",  # an older one takes no open socket
                )

        store = connect(self._listener.detach() if self._listener else None)
        coordinator = StoreCoordinator(connect, rank, size)
        own = membership.nodes[rank], list(map(str, ray.get_gpu_ids()))
        if problem := coordinator.agree(lambda: own, partial(shared_gpu, self._identity.name)):
            self._store = store  # for the other ranks to hear it too
            raise RaykeepError(problem)
        if on_gpu and not torch.cuda.is_available():
            print(
                f"raykeep: {self._identity.label} has a GPU that torch cannot use", file=sys.stderr
            )
            on_gpu = False
        if on_gpu:
            torch.cuda.set_device(device)
        else:
            allow_fsdp_on_cpus()
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        limit = None if timeout is None else timedelta(seconds=min(timeout, _FOREVER.days * 86400))
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        allow_own_init(store, rank, size)
        self._store = store  # the first rank's is the server
        self._coordinator = coordinator
        return coordinator

    def collectives(self) -> int:
        """Count the collectives and agreements that this rank has begun. Any thread may ask."""
        if self._coordinator is None:
            return 0
        return _collectives_begun() + self._coordinator.exchanges

    def _choose_interface(self) -> None:
        """Bind gloo to Ray's address. It would go by the host name, which may lead elsewhere."""
        if self._host.startswith("127.") or self._host == "::1":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._host for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def device_index(gpu: int | str) -> int:
    """Return torch's index for a GPU id of Ray's, whether or not Ray has hidden the other GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return visible.index(str(gpu)) if str(gpu) in visible else int(gpu)


def shared_gpu(group: str, places: list[tuple[str, list[str]]]) -> str | None:
    """Say which ranks Ray has put on one GPU, given each one's node and GPUs. NCCL refuses that."""
    holders: dict[tuple[str, str], int] = {}
    for rank, (node, gpus) in enumerate(places):
        for gpu in gpus:
            if (first := holders.setdefault((node, gpu), rank)) != rank:
                return (
                    f"Ray has put ranks {first} and {rank} of {group} on GPU {gpu} of one node, "
                    "which NCCL refuses. Give the group a placement group with one whole GPU in "
                    "each rank's bundle; other roles can share those bundles"
                )
    return None


@contextmanager
def _without_dns() -> Iterator[None]:
    """Allow this thread's resolver no tries, as torch looks up any address for its log."""
    libc = ctypes.CDLL(None)
    libc["__res_init"]()
    state = libc["__res_state"]
    state.restype = ctypes.POINTER(ctypes.c_int)
    fields, retry = state(), 1
    before, fields[retry] = fields[retry], 0
    try:
        yield
    finally:
        fields[retry] = before


def _collectives_begun() -> int:
    """Count the collectives that this process has begun, in all its process groups."""
    from torch.distributed import distributed_c10d

    groups = list(distributed_c10d._world.pg_map)
    backends = {g._get_backend(device) for g in groups for device in g._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)  # type: ignore[attr-defined]
