"""The loops of `hamiltonian`, `annealing` and `chains` as pure functions, each to be jitted whole.

Particles are columns. Counts of steps are traced, and arrays over the steps are padded.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax, random

from pymc_z.montecarlo.annealing import COORDINATE_JUMP, LONGEST_STEP
from pymc_z.montecarlo.mcmc.chains import DIVERGENT_ENERGY_ERROR, EXPLOSIVE_FALL, Record
from pymc_z.montecarlo.mcmc.hamiltonian import State
from pymc_z.montecarlo.mcmc.step_size import adapted
from pymc_z.montecarlo.on_jax import mixtures

Refresh = Callable[[Any], State]
"""From particles to their state."""


def _log_density_change(beta: Any, current: State, proposal: State) -> Any:
    change = beta * (proposal.log_p - current.log_p)
    change += jnp.where(beta < 1, (1 - beta) * (proposal.log_q - current.log_q), 0.0)
    return jnp.where(proposal.log_p < jnp.inf, change, -jnp.inf)


def _trajectory(
    refresh: Refresh,
    beta: Any,
    scale: Any,
    stretch: Callable[[Any], Any],
    step: Any,
    leapfrogs: Any,
    current: State,
    key: Any,
) -> tuple[State, Any]:
    def kick(state: State) -> Any:
        pull = scale * (beta * state.grad_p + (1 - beta) * state.grad_q)
        return step / 2 * stretch(jnp.where(jnp.isfinite(pull), pull, 0.0))

    def leap(_: Any, so_far: tuple[State, Any, Any]) -> tuple[State, Any, Any]:
        state, momentum, half = so_far
        state = refresh(state.x + step * scale * stretch(momentum + half))
        return state, momentum + half + (after := kick(state)), after

    first = random.normal(key, current.x.shape)
    proposal, last, _ = lax.fori_loop(0, leapfrogs, leap, (current, first, kick(current)))
    return proposal, (first**2 - last**2).sum(axis=0) / 2 + _log_density_change(beta, current, proposal)


def _accept(log_ratio: Any, current: State, proposal: State, key: Any) -> tuple[State, Any]:
    chance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0.0)))
    taken = random.uniform(key, chance.shape) < chance
    return jax.tree.map(partial(jnp.where, taken), proposal, current), chance


def log_ratio_of(state: State) -> Any:
    return jnp.where(jnp.isfinite(state.log_p), state.log_p - state.log_q, -jnp.inf)


def anneal(
    refresh: Refresh,
    state: State,
    key: Any,
    metric: mixtures.Padded,
    discrete: Any,
    schedule: tuple[Any, Any, Any, Any],
    count: Any,
) -> tuple[State, Any, Any]:
    """``schedule`` holds each move's number, β, step and leapfrogs; ``discrete`` lists coordinates."""
    dim, n = state.x.shape
    moving = jnp.ones((dim, 1)).at[discrete].set(0.0)

    def move(row: Any, so_far: tuple[State, Any, Any]) -> tuple[State, Any, Any]:
        (state, log_ratios, acceptance), (t, beta, step, leapfrogs) = so_far, (a[row] for a in schedule)
        keys = random.split(random.fold_in(key, t), 5)
        labels, before = mixtures.drawn_labels(metric, state.x, keys[0])
        steps = step * LONGEST_STEP * jnp.sqrt(random.uniform(keys[1], (n,)))
        shape = metric.arrays.scale[labels].T * moving, partial(mixtures.stretched_by_label, metric, labels)
        proposal, log_ratio = _trajectory(refresh, beta, *shape, steps, leapfrogs, state, keys[2])
        log_ratio += mixtures.log_responsibility(metric, proposal.x, labels) - before
        state, chance = _accept(log_ratio, state, proposal, keys[3])

        def move_one(i: Any, state: State) -> State:
            j, (jump, verdict) = discrete[i], random.split(random.fold_in(keys[4], i))
            width = COORDINATE_JUMP * metric.arrays.scale[(t + j) % metric.size, j]
            proposal = refresh(jnp.asarray(state.x).at[j].add(width * random.normal(jump, (n,))))
            return _accept(_log_density_change(beta, state, proposal), state, proposal, verdict)[0]

        if discrete.size:
            state = lax.fori_loop(0, discrete.size, move_one, state)
        return state, log_ratios.at[row].set(log_ratio_of(state)), acceptance.at[row].set(chance)

    blank = jnp.zeros((schedule[0].size, n))
    return lax.fori_loop(0, count, move, (state, blank, blank))


class Chains(NamedTuple):
    """What either kind of chain starts from. Of its ``steps``, one in ``thin`` is kept."""

    state: State
    key: Any
    step_size: Any
    scale: Any
    steps: Any
    thin: Any


def _blank_record(state: State, rows: int) -> Record:
    dim, n = state.x.shape
    return Record(jnp.zeros((rows, dim, n)), *(jnp.zeros((rows, n)) for _ in range(3)))


def _kept(record: Any, state: State, row: Any) -> Record:
    """A row is written at each of its steps, so the last stands. One past the end is dropped."""
    return record._replace(x=record.x.at[row].set(state.x), log_p=record.log_p.at[row].set(state.log_p))


def unadjusted(refresh: Refresh, chains: Chains, best: Any, rows: int) -> tuple[State, Any, Any, Record]:
    """Stops when a chain blows up. Returns the state, ``best``, which chains are sound, and the draws."""
    state, key, step_size, scale, steps, thin = chains
    h = scale[:, None] * jnp.sqrt(step_size)

    def step(so_far: Any) -> Any:
        t, state, best, _, record = so_far
        noise = random.normal(random.fold_in(key, t), h.shape)
        state = refresh(state.x + jnp.where(h > 0, h * (h / 2 * state.grad_p + noise), 0.0))
        best = jnp.fmax(best, state.log_p)
        sound = best - state.log_p < EXPLOSIVE_FALL * (len(h) + 10)
        return t + 1, state, best, sound, _kept(record, state, t // thin)

    start = 0, state, best, jnp.ones(best.size, bool), _blank_record(state, rows)
    return lax.while_loop(lambda so_far: (so_far[0] < steps) & so_far[3].all(), step, start)[1:]


def adjusted(
    refresh: Refresh, chains: Chains, leapfrogs: Any, gains: Any, target_accept: Any, moments: Any, rows: int
) -> tuple[State, Any, Any, Record]:
    """Returns the state, the step sizes, the moments and the draws. With no moments, nothing adapts."""
    state, key, step_size, scale, steps, thin = chains

    def step(t: Any, so_far: Any) -> Any:
        (state, step_size, moments, record), keys = so_far, random.split(random.fold_in(key, t))
        proposal, log_ratio = _trajectory(
            refresh, 1.0, scale[:, None], lambda v: v, jnp.sqrt(step_size), leapfrogs[t], state, keys[0]
        )
        state, chance = _accept(log_ratio, state, proposal, keys[1])
        if moments.size:
            step_size = adapted(step_size, chance, target_accept, gains[t])
            offsets = jnp.stack([state.x, state.grad_p]) - moments[:, 0]
            moments = moments.at[:, 1].add(offsets).at[:, 2].add(offsets**2)
        record = record._replace(
            acceptance=record.acceptance.at[t // thin].add(chance / thin),
            diverged=record.diverged.at[t // thin].add(~(log_ratio > -DIVERGENT_ENERGY_ERROR)),
        )
        return state, step_size, moments, _kept(record, state, t // thin)

    return lax.fori_loop(0, steps, step, (state, step_size, moments, _blank_record(state, rows)))
