"""Trains a labeller alone, or under torchrun with each process on its share of the rows."""

import gc
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from pyro_ising import IsingModule, Topology


class Labeller(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.network, self.ising = nn.Linear(3, 5), IsingModule(Topology.complete(5), hidden=hidden)

    def forward(self, inputs):
        return self.ising(self.network(inputs))


def train(method, rank=0, processes=1):
    torch.manual_seed(0)
    inputs = torch.randn(200, 3, dtype=torch.float64)
    labels = (inputs @ torch.randn(3, 5, dtype=torch.float64) + torch.randn(200, 5) + torch.randn(200, 1)).sign()
    if method != "pseudo":
        labels[torch.rand(200, 5) < 0.1] = torch.nan
    torch.manual_seed(rank)
    labeller = Labeller(hidden=int(method != "pseudo")).double()
    wrapped = nn.parallel.DistributedDataParallel(labeller) if processes > 1 else labeller
    optimiser = torch.optim.SGD(wrapped.parameters(), lr=0.1, momentum=0.5)
    for step in range(30):
        optimiser.zero_grad()
        model = wrapped(inputs[rank::processes])
        labeller.ising.loss(model, labels[rank::processes], method).backward()
        if step == 15:
            # The first process's choice must prevail.
            labeller.ising.prune(model, 0.3 + 0.2 * rank)
        optimiser.step()
    return labeller.state_dict()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    states = {name: train(name, rank, distributed.get_world_size()) for name in ("pseudo", "exact", "contrastive")}
    torch.save(states, Path(sys.argv[1]) / f"{rank}.pt")
    # If the wrappers outlive the group, or gloo's threads are still busy, the interpreter can abort on exit.
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()
