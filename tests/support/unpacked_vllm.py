"""vLLM's CPU worker with its weights left as they are on a GPU, and not packed and dropped."""

import torch
from vllm.model_executor.layers import utils

from raykeep.recipes.engines import vllm_worker


def without_packing(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


class Extension(vllm_worker.Extension):
    pass


utils.dispatch_cpu_unquantized_gemm = without_packing
