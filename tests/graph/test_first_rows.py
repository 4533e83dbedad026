"""A masked model's density is that of the same model on data that were cut."""

import numpy as np
import pymc as pm
import pytest

from pymc_z.graph.compiler.lowering import interpret
from pymc_z.graph.first_rows import ROWS_SEEN, rows_of_data, with_first_rows
from pymc_z.graph.priors.audit import Audit
from pymc_z.graph.space import Space

X, COUNTS = np.linspace(-1, 2, 7), np.array([0, 2, 1, 0, 2, 1, 1])
SHARES = np.random.default_rng(0).dirichlet(np.ones(3), 7)


def logits(mean):
    return pm.math.stack([mean, -mean, 0 * mean], axis=1)


LIKELIHOODS = {
    "categorical": lambda m, n: pm.Categorical("y", logit_p=logits(m), observed=COUNTS[:n]),
    "ordered": lambda m, n: pm.OrderedLogistic("y", m, [-1, 1], observed=COUNTS[:n], compute_p=False),
    "zero-inflated": lambda m, n: pm.ZeroInflatedPoisson("y", 0.7, pm.math.exp(m), observed=COUNTS[:n]),
    "mixture": lambda m, n: pm.NormalMixture("y", [0.2, 0.3, 0.5], logits(m), 1, observed=X[:n]),
    "censored": lambda m, n: pm.Censored("y", pm.Normal.dist(m), None, 2, observed=X[:n]),
    "truncated": lambda m, n: pm.Truncated("y", pm.Logistic.dist(m), -2, None, observed=X[:n]),
    "dirichlet": lambda m, n: pm.Dirichlet("y", pm.math.exp(logits(m)), observed=SHARES[:n]),
    "multivariate": lambda m, n: pm.MvNormal("y", logits(m), np.eye(3) + 1, observed=SHARES[:n]),
    "custom": lambda m, n: pm.CustomDist("y", m, logp=lambda y, m: -abs(y - m) - np.log(2), observed=X[:n]),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_the_density_is_that_of_the_first_rows(name):
    def built(rows):
        with pm.Model() as model:
            LIKELIHOODS[name](pm.Normal("b") * X[:rows], rows)
        return model

    def log_p(model):
        return interpret([model.logp()], {model.value_vars[0]: np.array(0.4)})[0]

    whole = built(7)
    masked = with_first_rows(whole, rows_of_data(Space(whole, integrable=True), Audit(), None))
    masked[ROWS_SEEN].set_value(np.array(4.0))
    assert log_p(masked) == pytest.approx(log_p(built(4)))
