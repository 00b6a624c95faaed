"""Whatever an actor can reach comes back with its sharing, or is refused by its path."""

import collections
import random
import threading

import numpy
import pytest
import torch

import raykeep
from raykeep.state import adapters, fingerprint, trees
from raykeep.state.capture import Unsaveable


class Normaliser:
    def __init__(self):
        self.count, self.lock = 0, threading.Lock()

    def __call__(self):
        self.count += 1
        return self.count


class Shared:
    transient = ("holder",)

    def __init__(self):
        self.things = [
            *(torch.Generator(), random.Random(), numpy.random.default_rng()),
            *(numpy.random.RandomState(), [], {}, set(), collections.defaultdict(list)),
            *(collections.deque(maxlen=2), collections.Counter(), Normaliser()),
        ]
        self.holder = tuple(self.things)

    def use(self):
        generator, *others, a, b, c, d, e, f, normaliser = self.holder
        drawn = [torch.rand((), generator=generator).item(), *(each.random() for each in others)]
        n = normaliser()
        a.append(n), b.update({n: n}), c.add(n), d[n].append(n), e.append(n), f.update([n % 2])
        return drawn, self.things[4:10]


def test_what_a_transient_object_shares_is_restored_in_place(revive):
    old, new = revive(Shared, lambda actor: [actor.use() for _ in range(3)], compare=True)
    assert all(one is other for one, other in zip(new.things, new.holder, strict=True))
    assert new.use() == old.use()


def test_a_shared_iterator_that_has_moved_is_refused(revive):
    class Counting:
        transient = ("draw",)

        def __init__(self):
            self.numbers = iter([1, 2])
            self.draw = self.numbers.__next__

    _, new = revive(Counting, lambda actor: None)
    assert (new.draw(), next(new.numbers)) == (1, 2)
    with pytest.raises(
        Unsaveable, match=r"Counting\.numbers cannot be saved: something that is not"
    ):
        revive(Counting, lambda actor: actor.draw())


def test_a_class_attribute_that_a_call_has_changed_is_kept(revive):
    def with_rate(value):
        class Actor:
            seen, rate = [], value

        return Actor

    _, new = revive(with_rate(1), lambda actor: actor.seen.append(7), into=with_rate(2))
    assert (new.seen, new.rate) == ([7], 2)


def test_what_was_shared_and_then_replaced_is_no_longer_shared(revive):
    _, new = revive(Shared, lambda actor: actor.things.__setitem__(4, ["own"]))
    assert (new.things[4], new.holder[4]) == (["own"], [])


class Hooked:
    def __init__(self):
        self.model = torch.nn.Linear(2, 2)
        self.model.normaliser = Normaliser()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        calls = 0

        def count(module, inputs, output):
            nonlocal calls
            calls += 1
            return output + calls

        self.model.register_forward_hook(count)
        self.built = self.model.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)

    def step(self):
        self.optimizer.zero_grad()
        (self.model(torch.ones(2)).square().sum() * self.model.normaliser()).mul(0.001).backward()
        self.optimizer.step()
        return self.model.weight.tolist(), getattr(self.optimizer, "_steps", None)


def count_steps(optimizer, *_):
    optimizer._steps = getattr(optimizer, "_steps", 0) + 1


LATER = {
    "nothing": lambda actor: None,
    "a module's hook": lambda a: a.model.register_forward_hook(lambda _, __, out: 2 * out),
    "a tensor's hook": lambda actor: actor.model.weight.register_hook(lambda grad: -grad),
    "an optimizer's hook": lambda actor: actor.optimizer.register_step_post_hook(count_steps),
    "a parametrization": lambda actor: torch.nn.utils.parametrizations.weight_norm(actor.model),
    "a removal": lambda actor: actor.built.remove(),
    "a schedule": lambda a: setattr(a, "lr", torch.optim.lr_scheduler.StepLR(a.optimizer, 1)),
}


@pytest.mark.parametrize("change", LATER.values(), ids=LATER)
def test_hooks_and_a_modules_own_attributes_come_back(revive, change):
    old, new = revive(Hooked, lambda actor: (change(actor), actor.step()), compare=True)
    assert [new.step(), new.step()] == [old.step(), old.step()]


def test_a_restore_removes_the_hooks_that_were_added_since(revive):
    old, new = revive(Hooked, Hooked.step, before_restore=LATER["a module's hook"])
    assert new.step() == old.step()


@pytest.mark.slow
def test_what_transformers_installs_in_a_later_call_still_works(revive):
    import transformers

    class Llama:
        def __init__(self):
            sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
            config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=2, **sizes)
            self.model = transformers.LlamaForCausalLM(config)

        def step(self):
            tokens = torch.arange(8)[None]
            output = self.model(tokens, labels=tokens, output_hidden_states=True)
            output.loss.backward()
            return len(output.hidden_states), self.model.lm_head.weight.grad.tolist()

    old, new = revive(Llama, lambda a: (a.model.gradient_checkpointing_enable(), a.step()))
    assert new.model.is_gradient_checkpointing
    assert new.step() == old.step()


class IsAModule(torch.nn.Module):
    transient = ("frozen",)

    def __init__(self):
        super().__init__()
        self.layer, self.frozen = torch.nn.Linear(2, 1), torch.nn.Linear(1, 1)
        self.optimizer, self.steps = torch.optim.Adam(self.layer.parameters()), 0

    def forward(self, x):
        return self.layer(x)

    def step(self):
        self(torch.ones(2)).square().backward()
        self.optimizer.step()
        self.steps += 1
        return self.steps, self.layer.weight.tolist()


def test_an_actor_that_is_a_module_keeps_everything_else_too(revive):
    def change(actor):
        actor.register_forward_hook(lambda _, __, out: 3 * out)
        actor.step()

    built = []
    old, new = revive(
        IsAModule, change, before_restore=lambda new: built.append(new.frozen), compare=True
    )
    assert new.step() == old.step()
    assert new.frozen is built[0]
    assert new.frozen.weight.item() != old.frozen.weight.item()


class Base:
    at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Derived(Base):
    def __init__(self):
        self.extra, self.lock = 0, threading.Lock()

    def step(self):
        self.at, self.extra = self.at + 1, self.extra + 2


def test_what_an_inherited_state_dict_cannot_know_of_is_kept(revive):
    class Holder:
        def __init__(self):
            self.part = Derived()

    for new in (revive(Derived, Derived.step)[1], revive(Holder, lambda a: a.part.step())[1].part):
        assert (new.at, new.extra) == (1, 2)


class Nothing:
    pass


def test_views_between_arrays_and_tensors_share_their_memory_again(revive):
    def change(actor):
        actor.small, actor.large, actor.tensor = (
            numpy.zeros(6),
            numpy.zeros(1 << 14),
            torch.zeros(6),
        )
        actor.views = [torch.from_numpy(each[2:]) for each in (actor.small, actor.large)]
        actor.views.append(torch.from_numpy(actor.tensor.numpy()[2:]))
        actor.views.append(actor.views[0].numpy()[1:])

    _, new = revive(Nothing, change, compare=True)
    for view in new.views:
        view[:2] += 1
    assert [each[:6].tolist() for each in (new.small, new.large, new.tensor)] == [
        [0, 0, 1, 2, 1, 0],
        *[[0, 0, 1, 1, 0, 0]] * 2,
    ]


def test_a_memory_map_and_its_views_get_their_file_back(revive, tmp_path):
    numpy.arange(4).tofile(tmp_path / "data")

    def change(actor):
        actor.data = numpy.memmap(tmp_path / "data", int, "r")
        actor.mapped = numpy.memmap(tmp_path / "map", int, "w+", 16, (4,))
        actor.views = actor.mapped[1:], torch.from_numpy(actor.mapped[2:])
        actor.mapped[0] = 7

    _, new = revive(Nothing, change, compare=True)
    new.views[0][0], new.views[1][0] = 1, 2
    new.views[0].flush()
    assert numpy.fromfile(tmp_path / "map", int, offset=16).tolist() == [7, 1, 2, 0]
    assert (new.data.tolist(), new.data.mode) == ([0, 1, 2, 3], "r")


class Nested:
    transient = ("model.cache", "model.1", "parts.engine", "helper.pool")

    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
        self.model.cache = (n for n in range(2))
        self.parts = {"engine": threading.Lock(), "count": 0}
        self.helper = Normaliser()
        self.helper.pool = (n for n in range(2))


def test_a_dotted_transient_is_left_as_the_new_process_built_it(revive):
    def transients(actor):
        return actor.model.cache, actor.model[1], actor.parts["engine"], actor.helper.pool

    def change(actor):
        actor.parts = actor.parts | {"count": actor.helper()}

    built = []
    old, new = revive(
        Nested, change, before_restore=lambda a: built.extend(transients(a)), compare=True
    )
    assert transients(new) == tuple(built)
    assert (new.parts["count"], new.helper.count) == (1, 1)
    assert [new.model[n].weight.item() == old.model[n].weight.item() for n in (0, 1)] == [
        True,
        False,
    ]


def overlapping(actor):
    whole = numpy.zeros(6)
    actor.pair = torch.from_numpy(whole[:4]), torch.from_numpy(whole[2:])


def unsaveable_hook(actor):
    lock = threading.Lock()
    actor.model.register_forward_hook(lambda *_: lock.locked() or None)


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda a: setattr(a.model, "_stream", iter(n for n in [])), r"Hooked\.model\._stream"),
        (lambda a: setattr(a.model.normaliser, "more", (n for n in [])), r"normaliser\.more"),
        (overlapping, r"Hooked\.pair cannot be saved: two views"),
        (unsaveable_hook, r"Hooked\.model\._forward_hooks"),
    ],
)
def test_what_cannot_come_back_is_refused_by_its_path(revive, change, path):
    with pytest.raises(Unsaveable, match=path):
        revive(Hooked, change)


class Engine:
    def __init__(self, weights=None):
        self.weights, self.socket = weights, (n for n in [])


def test_a_registered_type_is_saved_in_its_own_way(revive, monkeypatch):
    class Owner:
        def __init__(self):
            self.built = Engine(torch.zeros(2))

    def change(actor):
        actor.built.weights += 1
        actor.later = [Engine(torch.ones(1))]

    monkeypatch.setattr(adapters, "registered", {})
    ways = {
        "save": lambda engine: engine.weights,
        "load_into": lambda e, state: e.weights.copy_(state),
    }
    raykeep.register_type(Engine, **ways)
    with pytest.raises(Unsaveable, match=r"Owner\.later\.0: no setup call built"):
        revive(Owner, change)
    raykeep.register_type(Engine, load=Engine, **ways)
    built = []
    _, new = revive(Owner, change, before_restore=lambda a: built.append(a.built), compare=True)
    assert new.built is built[0]
    assert (new.built.weights.tolist(), new.later[0].weights.tolist()) == ([1, 1], [1])
    with pytest.raises(raykeep.RaykeepError, match="Engine needs the function save, and load or"):
        raykeep.register_type(Engine, save=vars)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_fingerprint_can_be_taken_of_any_tensor():
    freed = torch.ones(8, 8)
    turned = freed.T
    freed.untyped_storage().resize_(0)
    odd = [
        *(freed, turned, torch.eye(2).to_sparse(), torch.empty(2, device="meta"), torch.empty(0)),
        *(torch.ones(99, dtype=torch.cfloat).conj(), torch.ones(99).to(torch.float8_e4m3fn)),
        *(torch.ones(99, dtype=torch.bool), torch.nested.nested_tensor([torch.ones(1)])),
        *(numpy.array(["a"] * 99), numpy.zeros(99, "datetime64[s]"), numpy.full(99, numpy.inf)),
    ]
    before = fingerprint.of_value("odd", [*odd, plain := torch.zeros(3)])
    plain += 1
    after = fingerprint.of_value("odd", [*odd, plain])
    assert list(trees.changes(after, before)) == [(None, "odd", len(odd))]
