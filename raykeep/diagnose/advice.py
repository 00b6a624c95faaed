"""Fits the advice to the evidence, where a cause's usual advice would mislead or say too little."""

import re
from collections.abc import Sequence

STAGED_SAVE = (
    "a save that gathers the weights needs host memory for a second copy of them; "
    "raykeep.checkpoint.save writes them in stages, within a budget"
)

# By cause: a pattern of the evidence, in lower case, and the advice. The first that matches holds.
_FITTED = {
    "gpu_oom": {
        "max seq len": "lower max_model_len, raise gpu_memory_utilization, or use more GPUs",
        "cache blocks": "raise gpu_memory_utilization, or spread the engine over more GPUs",
        "increase --mem-fraction-static": (
            "raise mem_fraction_static, or spread the engine over more GPUs"
        ),
        "less than desired|capacity is unbalanced": (
            "end what else holds the GPU (see nvidia-smi), or lower the engine's share of it"
        ),
        "memory_saver|cumem_allocator": (
            "the engine could not take its memory back as it woke: offload the trainer and empty "
            "its cache first, or lower the engine's share of the GPU"
        ),
        "(?:prefill|decode) out of memory": (
            "the KV cache is full: lower max_running_requests, or give the cache more of the GPU"
        ),
    },
    "gpu_fault": {
        r"\becc\b|nvlink|fallen off|device handle|\): (?:48|64|74|79|9[245]|119|120)\b": (
            "that is the hardware: take the GPU out of service, or have it reset"
        ),
    },
    "exception": {
        r"probability tensor contains|\b(?:found|result|is|are) nan\b|\bnan (?:in|loss)\b": (
            "its numbers have turned NaN: go back to a checkpoint from before that, and lower the "
            "learning rate or use bfloat16"
        ),
        r"device-side assert|thread: \[.*assertion": (
            "that is the program's fault, and often an index or a token id out of range; "
            "CUDA_LAUNCH_BLOCKING=1 shows the line"
        ),
    },
    "hang": {
        "node types|cannot be scheduled|infeasible|creating a placement group": (
            "it waits for resources that the cluster lacks or has given out: compare what it asks "
            "for with `ray status`"
        ),
        "watchdog_timeout|broadcast block|rpc call to": (
            "a worker of the inference engine is stuck, or only compiling: look at its stacks with "
            "`py-spy dump`"
        ),
        "waiting for clients|rendezvoustimeout": (
            "a rank never joined: see that every node started, with the same address and size"
        ),
        "dataloader timed out": "look at the data loader's workers, and at their storage",
    },
    "network": {
        "ibv_(?:reg_mr|create_[cq][qp])": "InfiniBand could not pin memory: raise ulimit -l",
        "connect|no route|unreachable|socket interface": (
            "the nodes cannot reach each other there: look at the address, the firewall, "
            "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
        ),
    },
    "shm_full": {
        "nccl": "enlarge /dev/shm (--shm-size, or a memory emptyDir), or set NCCL_SHM_DISABLE=1",
        "objectstorefull": "hold fewer of Ray's objects at once, or raise object_store_memory",
    },
    "process_limit": {
        "too many open files|ancdata": "raise ulimit -n, or look for a leak of files"
    },
    "host_oom": {
        "memory.oom.group": (
            "raise the container's memory limit, or lower RAY_memory_usage_threshold so that Ray "
            "kills one worker first; `kubectl describe pod` confirms it as OOMKilled"
        ),
    },
    "node_lost": {
        "ray agent failed|fate.shares": "read the agents' logs in that node's Ray session folder",
        "connect to gcs": "Ray's head is gone or out of reach: read its gcs_server.out",
    },
    "unknown": {
        "register worker": (
            "the raylet ended or was too slow: read raylet.out and the agents' logs in Ray's "
            "session folder. A limit on threads is a common cause, so give ray.init fewer num_cpus"
        ),
    },
}


def fitted(cause: str, evidence: Sequence[str]) -> str | None:
    text, rules = "\n".join(evidence).lower(), _FITTED.get(cause, {})
    return next((advice for pattern, advice in rules.items() if re.search(pattern, text)), None)
