"""The mixture of independent units that annealing starts from."""

import numpy as np
import pytest

from pymc_z.montecarlo.discrete.independent import fit_phases


@pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:invalid value")
@pytest.mark.parametrize("snapshots", [1, 4])
def test_a_single_chain_is_one_phase(snapshots):
    state = np.array([0, 2, 1], np.int16)
    mixture = fit_phases(np.tile(state[:, None], (snapshots, 1, 1)), np.full(3, 3))
    assert mixture.shares.tolist() == [1]
    np.testing.assert_allclose(np.exp(mixture.tables).sum(axis=2), 1)
    np.testing.assert_array_equal(mixture.tables[0].argmax(axis=1), state)
