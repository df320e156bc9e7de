"""Adds up a number from each worker of torch.distributed, and prints their count and the sum."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
if dist.get_rank() == 0:
    print("workers", dist.get_world_size(), int(total))
dist.destroy_process_group()
