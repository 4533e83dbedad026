"""Models of the reference data sets, with their log Z. The files are not part of the repository."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

FOLDER = Path(__file__).parents[2] / "shared" / "cases"


def table(name):
    return pd.read_csv(FOLDER / f"{name}.csv")


def radiata(column):
    data = table("radiata")
    x, tau = data[column].to_numpy(), pm.Gamma("tau", 3, 180000)
    alpha, beta = pm.Normal("alpha", 3000, tau=0.06 * tau), pm.Normal("beta", 185, tau=6 * tau)
    pm.Normal("y", alpha + beta * (x - x.mean()), tau=tau, observed=data["strength"])


def pima(*extra):
    data = table("pima")
    x = data[["npreg", "glu", "bmi", "ped", *extra]]
    x = np.column_stack([np.ones(len(x)), (x - x.mean()) / x.std()])
    pm.Bernoulli("y", logit_p=x @ pm.Normal("b", 0, 10, shape=x.shape[1]), observed=data["diabetes"])


def schools(form):
    data, theta = table("eight_schools"), pm.Normal("mu", 0, 5)
    if form == "centred":
        theta = pm.Normal("theta", theta, pm.HalfCauchy("tau", 5), shape=8)
    elif form == "non-centred":
        theta = theta + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", theta, data["sigma"].to_numpy(), observed=data["y"])


def radon(by_county):
    data, alpha = table("radon_mn"), pm.Normal("mu", 0, 10)
    if by_county:
        county, names = pd.factorize(data["county"])
        alpha = pm.Normal("alpha", alpha, pm.HalfNormal("sigma_alpha", 1), shape=len(names))[county]
    mean = alpha + pm.Normal("beta", 0, 10) * data["floor"].to_numpy()
    pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=data["log_radon"])


def galaxies():
    weights, means = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", 20, 10, shape=3)
    sigma = pt.sqrt(pm.InverseGamma("variance", 3, 20))
    pm.NormalMixture("y", weights, means, sigma, observed=table("galaxies")["velocity"] / 1000)


def coal():
    counts = table("coal")["disasters"].to_numpy()
    last, rates = pm.DiscreteUniform("s", 0, len(counts) - 1), pm.Exponential("rate", 1, shape=2)
    pm.Poisson("y", pt.switch(np.arange(len(counts)) <= last, rates[0], rates[1]), observed=counts)


def sleep(effect):
    data, sigma = table("sleep"), pt.exp(pm.Flat("log_variance") / 2)
    delta = pm.Cauchy("delta", 0, 2**-0.5) if effect else 0
    pm.Normal("y", delta * sigma, sigma, observed=data["drug2"] - data["drug1"])


CASES = {
    "radiata": (lambda: radiata("density"), -310.128286),
    "radiata, adjusted": (lambda: radiata("adjusted_density"), -301.704602),
    "pima": (pima, -257.2326),
    "pima, with age": (lambda: pima("age"), -259.8576),
    "schools, centred": (lambda: schools("centred"), -31.311347),
    "schools, non-centred": (lambda: schools("non-centred"), -31.311347),
    "schools, pooled": (lambda: schools("pooled"), -30.844238),
    "radon": (lambda: radon(True), -1061.310430),
    "radon, pooled": (lambda: radon(False), -1101.020661),
    "galaxies": (galaxies, -226.813),
    "coal": (coal, -177.516555),
    "sleep, no effect": (lambda: sleep(False), -20.809266),
    "sleep": (lambda: sleep(True), -17.960939),
}
