"""Did the families of Renaissance Florence marry their in-laws' in-laws? Two random graph models compared.

The marriages are from Padgett and Ansell (1993), by way of NetworkX. Writes florentine.png.
"""

import networkx as nx
import pymc as pm
from matplotlib import pyplot as plt

import pymc_z as pz

TERMS = {"edges": ["edges"], "edges and triangles": ["edges", "triangles"]}


def model_of(graph, terms, sd=None):
    with pm.Model() as model:
        size = len(terms)
        theta = pm.Normal("theta", 0, sd, shape=size) if sd else pm.Flat("theta", shape=size)
        pz.ERGM("married", theta, terms, observed=graph)
    return model


def main():
    marriages = nx.florentine_families_graph()
    marriages.add_node("Pucci")  # NetworkX leaves out the family with no tie
    for name, terms in TERMS.items():
        fit = pz.fit(model=model_of(marriages, terms), random_seed=1)
        print(f"{name}: AIC {fit.aic:.1f}", fit.summary().round(2), sep="\n")

    models = {name: model_of(marriages, terms, sd=10**0.5) for name, terms in TERMS.items()}
    table = pz.compare({name: pz.estimate_z(model, random_seed=1) for name, model in models.items()})
    print(table.round(3).to_string())
    idata = pz.sample_posterior(model=models["edges and triangles"], random_seed=1)

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(14, 4.2), layout="constrained")
    places = nx.kamada_kawai_layout(marriages.subgraph(set(marriages) - {"Pucci"})) | {"Pucci": (0.8, 0.8)}
    nx.draw_networkx(marriages, places, ax=left, node_color="0.85", edge_color="0.5", font_size=8)
    left.margins(x=0.1)
    left.set_axis_off()
    middle.plot(*idata.posterior["theta"].to_numpy().reshape(-1, 2).T, ".", markersize=2, alpha=0.4)
    middle.plot(*fit.params["theta"], "k+", markersize=12, label="maximum likelihood")
    middle.set(xlabel="edges", ylabel="triangles", title="Above the cliff, all families marry")
    middle.legend(frameon=False, loc="lower left")
    pz.plot_compare(table, ax=right)
    figure.savefig("florentine.png", dpi=120)
    print("Wrote florentine.png")


if __name__ == "__main__":
    main()
