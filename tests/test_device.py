"""Training on a simulated GPU. The arithmetic runs on the CPU, under CUDA's rules on which tensors may meet."""

import pytest
import torch
from conftest import run
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

GPU = torch.device("cuda")
CROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type"}


def is_gpu(value):
    return isinstance(value, torch.device) and value == GPU


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.there = WeakIdKeyDictionary()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, inputs = function.__name__, tree_leaves((args, kwargs))
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        on_gpu = any(x in self.there for x in tensors)
        if name == "_parse_to":
            return function(*args, **kwargs or {})
        if on_gpu and name == "__get__" and function.__self__.__name__ == "device":
            return GPU
        if on_gpu and name == "__set__":  # how a module moves its parameters
            self.there[args[0]] = True
        elif on_gpu and name not in CROSS_DEVICES:
            indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") and args[0] in self.there else []
            strays = [x for x in tensors if x not in self.there and x.dim() and not any(x is i for i in indices)]
            assert not strays and name not in ("numpy", "__array__"), f"{name} mixes the CPU and the GPU"
        args, kwargs = tree_map(lambda x: torch.device("cpu") if is_gpu(x) else x, (args, kwargs or {}))
        result, uploads = function(*args, **kwargs), any(map(is_gpu, inputs))
        if name == "cpu" or (uploads and not on_gpu and any(result is x for x in tensors)):
            result = result.clone()  # a move leaves the original where it was
        if (on_gpu or uploads) and name not in ("cpu", "copy_"):
            self.there.update({x: True for x in tree_leaves(result) if isinstance(x, Tensor)})
        return result


def test_the_simulation_refuses_what_cuda_refuses():
    with SimulatedGpu():
        here, there = torch.zeros(2, dtype=torch.long), torch.zeros(2, dtype=torch.long, device=GPU)
        assert (there[here] + here[0]).device == GPU and (there.cpu() + here).device != GPU
        for mistake in (lambda: here + there, lambda: here[there], there.numpy):
            with pytest.raises(AssertionError, match="mixes"):
                mistake()


@pytest.mark.parametrize("env_id", ["clusters", "LargeCue-v0"])
def test_no_tensors_are_mixed_in_training_and_evaluation(script, env_id, tmp_path, monkeypatch, request):
    monkeypatch.setattr(script, "device_of", lambda args: GPU)
    monkeypatch.setattr(script, "Adam", lambda weights, **_: torch.optim.SGD(weights))  # fused, it asks the real device
    bonus = "--embedding-updates 1 --embedding-batch-size 2 --replay-size 50".split() * hasattr(script, "Bonus")
    if bonus:
        request.addfinalizer(script.fixed_noise.cache_clear)
    with SimulatedGpu():
        assert run(script, tmp_path, "--env-id", env_id, "--total-timesteps", 32, *bonus)["device"] == "cuda"
