"""A three-state Potts model on a lattice, as a general energy: draw from it, take its Z, and fit it back.

Writes potts.png.
"""

import networkx as nx
import numpy as np
import pymc as pm
from matplotlib import pyplot as plt

import pymc_z as pz

SIDE, COLOURS, COUPLING = 8, 3, 0.8
FIRST, SECOND = np.transpose(nx.convert_node_labels_to_integers(nx.grid_2d_graph(SIDE, SIDE)).edges)


def potts(x, coupling):
    """Each pair of neighbours of one colour lowers the energy."""
    return -coupling * pm.math.eq(x.ravel()[FIRST], x.ravel()[SECOND]).sum()


def main():
    with pm.Model():
        pz.Energy("colour", COUPLING, energy=potts, support=range(COLOURS), shape=(SIDE, SIDE))
        print(pz.estimate_z(random_seed=1))
        lattices = pz.sample_chains(1, kernel="gibbs", chains=50, random_seed=1).posterior["colour"][:, 0]

    with pm.Model():
        pz.Energy("colour", pm.Flat("coupling"), energy=potts, support=range(COLOURS), observed=lattices)
        print(f"The true coupling is {COUPLING}.")
        for method in ("pseudolikelihood", pz.Pseudolikelihood(blocks=4), "ratio_matching"):
            print(fit := pz.fit(method, random_seed=1))

    whole = lattices[0].to_numpy()
    holed = np.where(np.random.default_rng(1).random(whole.shape) < 0.2, np.nan, whole)
    filled = fit.impute([holed], random_seed=1)[0]
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
    for ax, (title, image) in zip(
        axes, {"a draw": whole, "with gaps": holed, "imputed": filled}.items(), strict=True
    ):
        ax.imshow(image, cmap="Set2", vmin=0, vmax=7)
        ax.set(title=title, xticks=[], yticks=[])
    figure.savefig("potts.png", dpi=120)
    print("Wrote potts.png")


if __name__ == "__main__":
    main()
