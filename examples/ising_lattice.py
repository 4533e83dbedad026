"""The Ising lattice's log Z across its critical point, by annealing and by Kaufman's exact formula.

Writes ising_lattice.png.
"""

import networkx as nx
import numpy as np
import pymc as pm
from matplotlib import pyplot as plt
from scipy.special import logsumexp

import pymc_z as pz

SIDE = 16
CRITICAL = np.log(1 + np.sqrt(2)) / 2


def kaufman(coupling):
    """log Z on a torus with no field: Kaufman (1949), Physical Review 76, 1232."""
    angles = np.pi * np.arange(2 * SIDE) / SIDE
    gamma = np.arccosh(np.maximum(np.cosh(2 * coupling) / np.tanh(2 * coupling) - np.cos(angles), 1))
    gamma[0] = 2 * coupling + np.log(np.tanh(coupling))
    factors = [2 * f(SIDE * gamma[parity::2] / 2) for parity in (0, 1) for f in (np.cosh, np.sinh)]
    total = logsumexp(np.log(np.abs(factors)).sum(axis=1), b=np.sign(factors).prod(axis=1))
    return total + SIDE**2 / 2 * np.log(2 * np.sinh(2 * coupling)) - np.log(2)


def main():
    couplings, results = np.linspace(0.14, 0.74, 11), []
    with pm.Model():
        lattice = nx.grid_2d_graph(SIDE, SIDE, periodic=True)
        pz.Ising("s", 0, pm.Data("J", 0.0), edges=lattice, shape=(SIDE, SIDE))
        for seed, coupling in enumerate(couplings):
            pm.set_data({"J": coupling})
            results.append(found := pz.ais(random_seed=seed))
            exact = kaufman(coupling)
            print(f"J = {coupling:.2f}: log Z = {found.log_z:.3f} ± {found.se:.3f}; Kaufman {exact:.3f}")

    figure, axes = plt.subplot_mosaic("AAABBB;CCDDEE", figsize=(10, 7), layout="constrained")
    log_z, se = np.transpose([(result.log_z, result.se) for result in results])
    line = np.linspace(0.1, 0.78, 200)
    axes["A"].plot(line, [kaufman(J) / SIDE**2 for J in line], color="0.4", label="Kaufman")
    axes["A"].plot(couplings, log_z / SIDE**2, "o", label="pz.ais")
    axes["A"].set(xlabel="coupling J", ylabel="log Z for each spin")
    axes["B"].errorbar(couplings, log_z - [kaufman(J) for J in couplings], 1.96 * se, fmt="o", capsize=3)
    axes["B"].axhline(0, color="0.4")
    axes["B"].set(xlabel="coupling J", ylabel="error in the whole log Z, with 95% interval")
    for key in "AB":
        axes[key].axvline(CRITICAL, color="0.7", linestyle=":", label="critical point")
    axes["A"].legend(frameon=False)
    for key, place in zip("CDE", (1, 5, 8), strict=True):
        axes[key].imshow(results[place].idata.posterior["s"][0, 0], cmap="coolwarm", vmin=-1.5, vmax=1.5)
        axes[key].set(title=f"a draw at J = {couplings[place]:.2f}", xticks=[], yticks=[])
    figure.savefig("ising_lattice.png", dpi=120)
    print("Wrote ising_lattice.png")


if __name__ == "__main__":
    main()
