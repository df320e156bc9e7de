"""Under torchrun, with a DataLoader's helpers. Worker 1 leaves out a sum that the others make."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


def step(batch):
    if dist.get_rank() == 1:
        dist.recv(batch, src=0)  # at:torch_receive
    dist.all_reduce(batch)  # at:torch_sum


dist.init_process_group("gloo")
for batch in DataLoader(torch.ones(8), num_workers=1):
    step(batch)
