"""A plan gives exactly what its loader would, or `capture` refuses and names the tensor."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwell
from shardwell import InvalidArgumentError, UnsupportedViewError, capture
from tensors import same_bits

SIDE = 6
SOURCES = ["u", "v", "w"]
SPECS = {name: shardwell.TensorSpec("float32", (SIDE, SIDE)) for name in SOURCES}
NAMES = ["plain", "tied", "first", "second", "turned", "buffer"]


@pytest.fixture(scope="module")
def store():
    with shardwell.open("16MiB") as store:
        yield store


class Engine(torch.nn.Module):
    """Its tensors share memory in the ways that engines' do. NaN marks what was never written."""

    def __init__(self):
        super().__init__()

        def blank(*shape, dtype=torch.float32):
            return torch.full((*shape, SIDE, SIDE), torch.nan, dtype=dtype)

        self.plain = self.tied = torch.nn.Parameter(blank())
        self.first, self.second = map(torch.nn.Parameter, blank(2))
        self.turned = torch.nn.Parameter(blank(dtype=torch.bfloat16).t())
        self.register_buffer("buffer", blank())
        self.order = torch.tensor([2, 0, 1])


def contents(engine):
    return [getattr(engine, name).detach().clone() for name in NAMES]


def same_contents(one, other):
    return all(map(same_bits, one, other))


def publish(store, step=0):
    weights = {name: torch.randn(SIDE, SIDE) for name in SOURCES}
    store.remove_versions("m")
    store.publish("m", step, weights)
    return weights


def plan_of(engine, load, twin=None):
    return capture(engine, SPECS, load=lambda weights: load(twin or engine, dict(weights)), twin=twin)


def random_step(rng):
    """One statement of a loader."""
    name, other, source = rng.choice(NAMES), rng.choice(NAMES), rng.choice(SOURCES)
    spans = [sorted(rng.sample(range(SIDE + 1), 2)) if rng.random() < 0.6 else (0, SIDE) for _ in "rc"]
    box, number = tuple(slice(*span) for span in spans), rng.choice([0, 1.5, -0.0, 7])

    def part(engine, name=name):
        return getattr(engine, name).data[box]

    def rebind(engine, weights):
        getattr(engine, name).data = torch.ones_like(getattr(engine, name))

    exact = [
        lambda e, w: part(e).copy_(w[source][box]),
        lambda e, w: part(e).t().copy_(w[source][box].t()),
        lambda e, w: getattr(e, name).__setitem__(box, w[source].t()[box]),
        lambda e, w: part(e).copy_(w[SOURCES[e.order[0].item()]][box]),
        lambda e, w: part(e).zero_(),
        lambda e, w: part(e)[:, ::2].fill_(number),
        lambda e, w: getattr(e, name).__setitem__(box, number),
        lambda e, w: part(e).copy_(torch.ones_like(part(e)).mul_(number)),
        lambda e, w: part(e).copy_(torch.arange(part(e).shape[1]) + 0.5),
    ]
    inexact = [
        lambda e, w: part(e).nan_to_num_().add_(1),
        lambda e, w: part(e).copy_(part(e, other).clone()),
        lambda e, w: part(e).fill_(float(part(e, other).nan_to_num().sum())),
        lambda e, w: torch.ones(part(e).shape, out=part(e)),
        lambda e, w: part(e).copy_(w[source][box] * 2),
        rebind,
    ]
    return rng.choice(exact if rng.random() < 0.93 else inexact)


def test_random_loaders_are_followed_exactly_or_refused_by_name(store):
    followed = 0
    for seed in range(400):
        rng = random.Random(seed)
        steps = [random_step(rng) for _ in range(rng.randint(1, 7))]

        def load(engine, weights, steps=steps):
            with torch.no_grad():
                for step in steps:
                    step(engine, weights)

        engine, expected, plan = Engine(), Engine(), None
        try:
            plan = plan_of(engine, load)
        except UnsupportedViewError as error:
            assert any(repr(name) in str(error) for name in NAMES + SOURCES), (seed, error)
        except InvalidArgumentError as error:
            assert "copied none" in str(error), seed
        assert same_contents(contents(engine), contents(expected)), f"seed {seed} changed the live model"
        for step in range(2 if plan else 0):
            load(expected, publish(store, step))
            store.pull("m", plan)
            # NaNs differ in their payload, which depends on how they were converted.
            got, wanted = ([t.nan_to_num(-9) for t in contents(e)] for e in (engine, expected))
            assert same_contents(got, wanted), seed
            unwritten = {n for n, t in engine.state_dict().items() if t.isnan().any() and n != "tied"}
            assert unwritten <= set(plan.untouched), seed
        followed += plan is not None
    assert followed > 180


@pytest.mark.parametrize("on_meta", [False, True])
def test_padding_is_zeroed_by_each_pull_and_not_by_capture(store, on_meta):
    def load(engine, weights):
        engine.plain.data.zero_()
        engine.plain.data[:4, :5].copy_(weights["u"][:4, :5])
        engine.first[:3] = weights["v"][:3]
        engine.first[3:] = 2

    with torch.device("meta"):
        twin = Engine() if on_meta else None
    engine, weights = Engine(), publish(store)
    plan = plan_of(engine, load, twin)
    assert engine.plain.isnan().all() and plan.untouched == ["buffer", "second", "turned"]
    # As an engine does that sleeps between steps.
    engine.plain.data = torch.full_like(engine.plain, torch.nan)
    store.pull("m", plan)
    assert torch.equal(engine.plain, torch.nn.functional.pad(weights["u"][:4, :5], (0, 1, 0, 2)))
    assert (engine.first[3:] == 2).all()


def test_untouched_names_what_is_partly_filled_or_only_zeroed():
    def load(engine, weights):
        engine.plain[:5] = weights["u"][:5]
        engine.first.zero_()
        engine.second[:, :2], engine.second[:, 2:] = weights["u"][:, :2], weights["v"][:, 2:]
        engine.turned.copy_(weights["w"])

    assert plan_of(Engine(), load).untouched == ["buffer", "first", "plain"]


def swallow_a_refusal(engine, _):
    try:
        engine.first.exp_()
    except Exception:
        engine.first.zero_()


def copy_on_a_thread(engine, weights):
    def copy():
        with pytest.raises(UnsupportedViewError):
            engine.first.data.copy_(weights["v"])

    thread = threading.Thread(target=copy)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("after_a_copy", "cause"),
    [
        (lambda e, w: e.plain.data.exp_(), "`exp_` to 'plain'"),
        (lambda e, w: torch._foreach_zero_([e.first]), "zero_` to 'first'"),
        (lambda e, w: e.order.add_(1), "`add_` to 'order'"),
        (lambda e, w: e.order.zero_(), "'order', which is no parameter"),
        (lambda e, w: e.first.copy_(e.tied), "writes and reads 'plain'"),
        (lambda e, w: e.plain.tolist(), "writes and reads 'plain'"),
        (lambda e, w: e.first.detach().numpy().fill(0), "`numpy` on 'first'"),
        (lambda e, w: e.first.normal_(), "`normal_` to 'first'"),
        (lambda e, w: e.first.copy_(torch.randn(SIDE)), "random numbers for 'first'"),
        (lambda e, w: e.plain[:2].copy_(w["v"][:2]), "'v' over part of another copy into 'plain'"),
        (lambda e, w: setattr(e.first, "data", w["v"]), "binds 'first'"),
        (lambda e, w: e.first.set_(torch.ones(2)), "`set_` to 'first'"),
        (lambda e, w: e.buffer.unsqueeze_(0), "binds 'buffer'"),
        (lambda e, w: setattr(e, "first", torch.nn.Parameter(torch.ones(2))), "binds 'first'"),
        (lambda e, w: setattr(e, "scale", w["v"]), "binds 'scale'"),
        (lambda e, w: e.load_state_dict({"buffer": w["v"]}, strict=False, assign=True), "binds 'buffer'"),
        (swallow_a_refusal, "`exp_` to 'first'"),
        (copy_on_a_thread, "'v' on a thread of its own"),
    ],
)
def test_what_a_plan_cannot_repeat_is_refused_and_changes_nothing(after_a_copy, cause):
    engine = Engine()
    parameters = list(engine.parameters())
    with pytest.raises(UnsupportedViewError, match=cause):
        plan_of(engine, lambda e, w: (e.plain.copy_(w["u"]), after_a_copy(e, w)))
    assert same_contents(contents(engine), contents(Engine())) and engine.order.tolist() == [2, 0, 1]
    assert list(map(id, engine.parameters())) == list(map(id, parameters)) and not hasattr(engine, "scale")


def test_a_loader_may_use_a_thread_pool(store):
    def load(engine, weights):
        with ThreadPoolExecutor() as pool:
            pool.submit(engine.plain.data.zero_).result()
            pool.submit(engine.plain.data[:2].copy_, weights["u"][:2]).result()

    engine, weights = Engine(), publish(store)
    plan = plan_of(engine, load)
    assert engine.plain.isnan().all()
    store.pull("m", plan)
    assert torch.equal(engine.plain[:2], weights["u"][:2]) and not engine.plain[2:].any()


def test_a_plan_is_refused_once_what_its_loader_relied_on_has_changed(store):
    engine, outside = Engine(), torch.tensor(1)
    publish(store)
    plan = plan_of(engine, lambda e, w: e.plain[int(outside)].copy_(w["u"][e.order.tolist()[0]]))
    store.pull("m", plan)
    engine.tied = torch.nn.Parameter(engine.plain.clone())
    with pytest.raises(InvalidArgumentError, match="'plain' and 'tied' shared memory"):
        store.pull("m", plan)
    engine.tied, engine.order = engine.plain, torch.tensor([0, 1, 2])
    with pytest.raises(InvalidArgumentError, match="read 'order', which has changed"):
        store.pull("m", plan)
    engine.order = Engine().order
    outside += 1
    with pytest.raises(InvalidArgumentError, match="read a tensor, which has changed"):
        store.pull("m", plan)
