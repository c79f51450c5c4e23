"""The caller sees what forward writes into arguments that were cast."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import float16, float32, nn

from halfstep.amp.forward import inputs as _inputs
from tests.amp.calls import Calls, State, prepare, third
from tests.optimizers.reference import assert_identical


class Subclass(dict):
    pass


class Store(collections.abc.MutableMapping):
    def __init__(self, items):
        self.inner = dict(items)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def batch_encoding(items):
    from transformers import BatchEncoding

    return BatchEncoding(items)


def default_dict(items):
    return collections.defaultdict(list, items)


MAPPINGS = [dict, Subclass, collections.OrderedDict, default_dict, collections.UserDict, Store]


@pytest.mark.parametrize("kind", [*MAPPINGS, batch_encoding])
def test_writes_into_a_mapping(call, kind):
    def write(cache):
        cache["added"] = cache["replaced"] = cache["kept"] * 2
        cache["moved"] = cache["old"]
        del cache["old"]

    kept, old = third(), third()
    cache = kind({"kept": kept, "replaced": third(), "old": old})
    call(write, cache)
    assert list(cache) == ["kept", "replaced", "added", "moved"]
    assert cache["kept"] is kept and cache["moved"] is old
    assert_identical([cache["added"], cache["replaced"], kept], [*[kept.half() * 2] * 2, third()])


@pytest.mark.parametrize("kind", [Subclass, batch_encoding])
@pytest.mark.parametrize("traces_attributes", [True, False])
def test_token_ids_pass_as_they_are(call, kind, traces_attributes, monkeypatch):
    monkeypatch.setattr(
        _inputs, "_TRACES_ATTRIBUTES", traces_attributes and _inputs._TRACES_ATTRIBUTES
    )
    assert call(lambda batch: batch["ids"] + 1, kind({"ids": torch.tensor(1)})) == 2


@pytest.mark.parametrize("kind", [list, collections.deque, collections.UserList])
def test_writes_into_a_sequence(call, kind):
    def write(cache):
        cache.append(cache[0] * 2)
        del cache[0]

    kept = third()
    cache = kind([third(), kept])
    call(write, cache)
    assert len(cache) == 2 and cache[0] is kept
    assert_identical(cache[1], kept.half() * 2)


@dataclasses.dataclass(slots=True)
class Slotted:
    kept: torch.Tensor
    replaced: torch.Tensor


class OnDevice:
    def __init__(self, kept, replaced):
        self.kept, self.replaced = kept, replaced

    def to(self, device):
        return OnDevice(self.kept.to(device=device), self.replaced.to(device=device))


@pytest.mark.parametrize("kind", [State, Slotted, OnDevice, types.SimpleNamespace])
def test_writes_into_a_nested_object(call, kind):
    def write(batch):
        batch["states"][0].replaced = batch["states"][0].kept * 2

    kept = third()
    state = kind(kept=kept, replaced=third())
    batch = {"states": (state,)}
    call(write, batch)
    assert batch["states"][0] is state and state.kept is kept
    assert_identical(state.replaced, kept.half() * 2)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


def model_output(**items):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(**items)


@pytest.mark.parametrize("kind", [Dotted, model_output])
def test_items_that_are_attributes_too(model, kind):
    def write(batch):
        batch.attentions = batch.last_hidden_state + batch["last_hidden_state"]

    kept = third()
    batch = kind(last_hidden_state=kept, attentions=third())
    model(write, batch)
    assert batch.last_hidden_state is batch["last_hidden_state"] is kept
    assert batch.attentions is batch["attentions"] and batch.attentions.dtype == float16


def test_attributes_order_and_limits_of_containers(model):
    def write(cache, recent, state):
        cache.move_to_end("a")
        cache.hits += 1
        recent.append(1)
        state.added = 2
        del state.kept

    cache, recent = collections.OrderedDict(a=third(), b=1), collections.deque([third()], maxlen=1)
    cache.hits, state = 0, State(third(), None)
    model(write, cache, recent, state)
    assert (list(cache), cache.hits, list(recent)) == (["b", "a"], 1, [1])
    assert vars(state) == {"replaced": None, "added": 2} and cache["a"].dtype == float32


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_writes_before_an_error_are_seen(model, error):
    def write(cache):
        cache.clear()
        raise error

    cache = [third()]
    with pytest.raises(error):
        model(write, cache)
    assert cache == []


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_edits_in_place_reach_only_the_elements_that_changed(call, mode):
    def write(cache, state, unchanged):
        cache["keys"][0] = 2.0
        state[1:].add_(1)
        return unchanged * 2

    unchanged = third()
    with mode():
        cache, state = {"keys": torch.tensor([1, 1 / 3, 1e6, -1e9])}, third()
        call(write, cache, state, unchanged)
    assert_identical(cache["keys"], torch.tensor([2, 1 / 3, 1e6, -1e9]))
    assert_identical(state, torch.tensor([1 / 3, (third().half() + 1)[0]]))
    assert unchanged._version == 0


def test_an_activation_or_an_expanded_input_is_not_written_to(call):
    leaf = torch.tensor([-1.0, 1.0], requires_grad=True)
    call(lambda input: input.relu_(), leaf.tanh()).sum().backward()
    assert leaf.grad[0] == 0 < leaf.grad[1]
    assert call(lambda input: input.relu_(), -torch.ones(1).expand(2)).tolist() == [0, 0]


def test_an_edit_in_place_passes_gradients(call):
    bias, state = torch.zeros(2, dtype=float16, requires_grad=True), third()
    call(lambda state, bias: state.add_(bias).sum(), state, bias)
    state.sum().backward()
    assert bias.grad.tolist() == [1, 1]
    assert_identical(state.detach(), third())


@pytest.mark.extended
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_writes_on_both_sides_of_a_graph_break(model, compiler, mode):
    def write(cache):
        cache["before"].add_(1)
        torch._dynamo.graph_break()
        cache["after"].add_(1)
        cache["added"] = cache["after"].masked_fill(cache["after"] > 0, -1e9)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=compiler)
    for stance in ("default", "default", "fail_on_recompile"):
        cache = {"before": torch.ones(2), "after": torch.ones(2)}
        with torch.compiler.set_stance(stance), mode():
            compiled(write, cache)
        assert [value.tolist() for value in cache.values()] == [[2, 2], [2, 2], [-65504] * 2]


def test_a_new_batch_needs_no_new_graph(call):
    def write(cache):
        cache["sum"] = cache["a"] + cache["states"][0].kept

    for stance in ("default", "fail_on_recompile"):
        cache = {"a": torch.ones(2), "states": [State(torch.ones(2), None)]}
        with torch.compiler.set_stance(stance):
            call(write, cache)
        assert cache["sum"].tolist() == [2, 2]


def test_counters_and_several_tuples_and_deques(call):
    def write(cache):
        cache["count"] += 1
        cache["time"] += 0.5
        cache["pairs"][0] = cache["pairs"][1]
        cache["recent"][1].append(cache["recent"][0][0])

    first, second, recent = (third(), 1), (third(), 1), collections.deque([third()])
    cache = {"count": 0, "time": 0.0, "recent": [recent, collections.deque(maxlen=1)]}
    for _ in range(4):
        cache["pairs"] = [first, second]
        call(write, cache)
        assert cache["pairs"][0][0] is second[0]
    assert (cache["count"], cache["time"], len(cache["recent"][1])) == (4, 2, 1)


def test_an_object_that_is_passed_twice_stays_one(call):
    def write(first, second, tensor):
        first["count"] += 1
        second["count"] += 1
        return first is second and tensor is first["tensor"]

    cache = {"tensor": third(), "count": 0}
    assert call(write, cache, cache, cache["tensor"])
    assert cache["count"] == 2


def test_a_container_that_holds_itself(model):
    def write(outer):
        outer[0][0].append(outer[1].dtype)
        return outer[0][0] is outer[0] is outer[0][1][0]

    inner = []
    outer = (inner, third())
    inner += [inner, outer]
    assert model(write, outer)
    assert inner[0] is inner and inner[1] is outer and inner[2:] == [float16]


def test_a_module_that_keeps_fp32_writes_into_its_caller_s_cache():
    model = nn.ModuleDict({"kept": Calls()})
    prepare(model, keep_fp32="kept")
    cache = [third().half()]
    model.kept(lambda cache: cache.append(cache[0].dtype), cache)
    assert (cache[0].dtype, cache[1]) == (float16, float32)


def test_transformers_cache_is_passed_as_it_is():
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)).eval()
    prepare(model)
    cache, embeddings = DynamicCache(), torch.randn(1, 3, 8)
    assert model(inputs_embeds=embeddings, past_key_values=cache).past_key_values is cache
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "past_key_values": cache}
    model.generate(torch.ones(1, 4, dtype=torch.long), **options)
    assert cache.get_seq_length() == 5
