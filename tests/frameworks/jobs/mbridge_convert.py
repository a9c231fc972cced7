"""A converter with no process group. mbridge saves from a mapped file that has shrunk."""

import os
import resource

import faults
import torch
from mbridge.core.bridge import Bridge
from mbridge.core.safetensor_io import SafeTensorIO
from safetensors.torch import save_file


class Converter:
    def export_weights(self, models):
        weight = torch.from_file("mapped", shared=True, size=1 << 16)
        faults.strike()
        os.truncate("mapped", 0)
        yield "weight", weight

    def _get_hf_shared_weight_keys(self):
        return []


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
save_file({"weight": torch.ones(1)}, "model.safetensors")
converter = Converter()
converter.safetensor_io = SafeTensorIO(".")
Bridge.save_weights(converter, [], "out")
