"""torchrun, which imports torch once and forks its ranks. They then cost a third as much."""

import gc
import sys

gc.disable()
import torch._dynamo  # noqa: E402, F401  Optimizers import it.
from torch.distributed.run import main  # noqa: E402

gc.freeze()
gc.enable()
main(["--start-method=fork", "--run-path", *sys.argv[1:]])
