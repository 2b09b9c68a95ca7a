"""graph-tool's reconstruction, for a Python of its own. From the table in a .npy file it writes a .npz beside it."""

import sys
import time
from pathlib import Path

import graph_tool.all as gt
import numpy as np

MOST_SECONDS = 240  # after which no further round of sweeps starts

if __name__ == "__main__":
    path = Path(sys.argv[1])
    table = np.load(path).astype(np.int32)
    gt.seed_rng(0)
    started = time.process_time()
    state = gt.PseudoIsingBlockState(table.T)
    while time.process_time() - started < MOST_SECONDS:
        change, *_ = state.mcmc_sweep(beta=np.inf, niter=10)
        print(f"{time.process_time() - started:.0f} s: the description length moved by {change:.1f}", flush=True)
        if abs(change) < 1e-4 * abs(state.entropy()):
            break
    np.savez(path.with_suffix(".npz"), edges=state.get_graph().get_edges(), seconds=time.process_time() - started)
