"""With `fallback`, a pull gives what the loader would, whatever that does."""

import random

import pytest
import torch

import shardwell
from shardwell import capture
from tensors import same_values

SIDE, NAMES = 6, [f"w{number}" for number in range(6)]


class Engine(torch.nn.Module):
    def __init__(self, rules, before=None, after=None, eager=False):
        super().__init__()
        self.rules, self.before, self.after, self.eager = rules, before, after, eager
        self.p = torch.nn.ParameterList(torch.full((2, SIDE, SIDE), 3.0) for _ in NAMES)

    def load_weights(self, weights):
        weights, self.seen, held = list(weights) if self.eager else weights, [], {}
        if self.before:
            self.before(self)
        for name, weight in weights:
            self.seen.append(name)
            rule, parameter, half = self.rules[name]
            rule(self.p[parameter].data, half, weight, held)
        if self.after:
            self.after(self)


def copy(fused, half, weight, held):
    fused[half].copy_(weight)


def skip(fused, half, weight, held):
    pass


def regroup(fused, half, weight, held):
    fused[half].copy_(weight.view(2, 3, SIDE).transpose(0, 1).reshape(SIDE, SIDE))


def compute(fused, half, weight, held):
    fused[half].copy_(weight)
    fused[half].exp_().neg_()


def rescale_both(fused, half, weight, held):
    fused[half].copy_(weight)
    fused.mul_(0.5)


def pair(fused, half, weight, held):
    if "first" in held:
        fused.copy_(torch.stack([held.pop("first"), weight]))
    else:
        held["first"] = weight


def pad(fused, half, weight, held):
    fused.zero_()
    fused[half, :3].copy_(weight[:3])


def wipe(engine):
    engine.p[0].data.zero_()


def derive(engine):
    engine.derived = engine.p[1].data.sum(0)


def finish_if_complete(engine):
    if len(engine.seen) == len(NAMES):
        engine.p[2].data.neg_()


@pytest.fixture(scope="module")
def store():
    with shardwell.open("16MiB") as store:
        yield store


def refit(store, *description):
    engine, expected, plan = Engine(*description), Engine(*description), None
    store.remove_versions("m")
    for step in range(2):
        weights = {name: torch.randn(SIDE, SIDE) for name in NAMES}
        store.publish("m", step, weights)
        with store.version("m") as version:
            plan = plan or capture(engine, version.tensors, fallback=True)
            assert all(map(same_values, engine.p, expected.p)), "capture changed the model"
            version.pull(plan)
        expected.load_weights(weights.items())
        assert all(map(same_values, engine.p, expected.p))
        assert same_values(
            getattr(engine, "derived", engine.p[0]), getattr(expected, "derived", expected.p[0])
        )
    return plan


def test_random_loaders_give_what_running_them_does(store):
    partly = 0
    for seed in range(150):
        rng = random.Random(seed)
        kinds = [copy] * 8 + [skip, regroup, compute, rescale_both, pair, pair, pad]
        rules = {name: (rng.choice(kinds), rng.randrange(len(NAMES)), rng.randrange(2)) for name in NAMES}
        before, after = rng.choice([None] * 5 + [wipe]), rng.choice([None] * 6 + [derive, finish_if_complete])
        try:
            partly += 0 < len(refit(store, rules, before, after, rng.random() < 0.5).fallback) < len(NAMES)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert partly > 40


@pytest.mark.parametrize(
    ("kinds", "fallback"),
    [
        ([copy, copy, copy, copy, skip, copy], []),
        ([copy, copy, regroup, skip, copy, copy], ["w2"]),
        ([copy, compute, copy, copy, copy, copy], ["w0", "w1"]),
        ([copy, copy, copy, copy, pair, pair], ["w4", "w5"]),
    ],
)
def test_only_what_needs_the_loader_is_given_to_it(store, kinds, fallback):
    rules = {
        name: (kind, *divmod(number, 2)) for number, (name, kind) in enumerate(zip(NAMES, kinds, strict=True))
    }
    plan = refit(store, rules)
    assert plan.fallback == fallback and "p.0" not in plan.untouched and "p.5" in plan.untouched
