"""The peers that fit a network node by node, each timed in a process of its own.

adelie needs NumPy 1, so this file imports nothing of the package. Its arguments are the peer, the number of threads and
a file that holds the table, which it overwrites with the coupling matrix. It prints the seconds that the fit took.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def node_by_node(regress, table, threads):
    """A peer's coupling matrix. Both peers are fastest on one BLAS thread, with the nodes spread over threads."""
    from threadpoolctl import threadpool_limits

    def row(node):
        return (
            np.insert(regress(table.compress(np.arange(table.shape[1]) != node, 1), (table[:, node] + 1) / 2), node, 0)
            / 2
        )

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        matrix = np.stack(list(pool.map(row, range(table.shape[1]))))
    return (matrix + matrix.T) / 2 * (matrix * matrix.T != 0)


def scikit_learn(predictors, target):
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=np.inf, max_iter=1000).fit(predictors, target).coef_[0]


def adelie_path(predictors, target):
    import adelie

    predictors = np.asfortranarray(predictors)
    state = adelie.grpnet(predictors, adelie.glm.binomial(target), lmda_path_size=20, progress_bar=False, n_threads=1)
    slopes = state.betas.toarray()
    logits = predictors @ slopes.T + state.intercepts
    deviance = 2 * (np.logaddexp(0, logits) - target[:, None] * logits).sum(0)
    price = np.log(len(target)) + 0.5 * np.log(predictors.shape[1])
    return slopes[np.argmin(deviance + price * np.count_nonzero(slopes, 1))]


if __name__ == "__main__":
    peer, threads, path = sys.argv[1:]
    regress, table = {"scikit-learn": scikit_learn, "adelie": adelie_path}[peer], np.load(path)
    regress(table[:, 1:], (table[:, 0] + 1) / 2)  # which loads its libraries, so that their threads can be limited
    node_by_node(regress, table[:, :8], int(threads))
    started = time.perf_counter()
    matrix = node_by_node(regress, table, int(threads))
    print(time.perf_counter() - started)
    np.save(path, matrix)
