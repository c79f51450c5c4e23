"""Which of a forward's arguments are cast, and how."""

import collections

import pytest
import torch
from torch import float16, float32, nn
from torch.nn.utils.rnn import pack_sequence

from halfstep.amp.forward.wrap import describe_overflowing_input
from tests.amp.calls import prepare, third
from tests.optimizers.reference import assert_identical


class Plain:
    def __init__(self, values):
        self.values = values


class InPlace:
    """Its ``to`` spares the times, but not the labels or the ids."""

    def __init__(self):
        self.parts, self.plain, self.times = [third()], Plain(third()), third()
        self.labels, self.ids, self.dtype = third(), torch.tensor([2049]), float32

    def to(self, device=None, dtype=None):
        self.parts[0] = self.parts[0].to(device, dtype)
        self.plain.values = self.plain.values.to(device, dtype)
        self.labels, self.ids, self.dtype = self.labels.to(dtype), self.ids.to(dtype), dtype
        return self


def dtypes_of(batch):
    tensors = batch.parts[0], batch.plain.values, batch.times, batch.labels, batch.ids
    return [batch.dtype, *(tensor.dtype for tensor in tensors)]


def test_a_batch_s_own_to_chooses_what_is_cast(call):
    def look(batch):
        batch.parts.append(1)
        return dtypes_of(batch)

    batch = InPlace()
    assert call(look, batch) == [*[float16] * 3, float32, float32, torch.int64]
    assert dtypes_of(batch) == dtypes_of(InPlace()) and batch.parts[1:] == [1]


@pytest.mark.parametrize(
    "to",
    [
        lambda self, dtype: type(self)(self.values.to(dtype), self.net.to(dtype)),
        lambda self, *, dtype: setattr(self.values, "data", self.values.to(dtype)),
        lambda self, *args, **kwargs: type(self)(self.values.to(*args, **kwargs), self.net),
        lambda self, device, dtype=None: pytest.fail("it needs a device"),
        lambda self, device: pytest.fail("it takes no dtype"),
    ],
)
def test_any_kind_of_to_casts_values_and_no_module(model, to):
    def init(self, values, net):
        self.values, self.net = values, net

    values = torch.tensor([-1e9, 0.5], requires_grad=True)
    batch = type("Batch", (), {"__init__": init, "to": to})(values, nn.Linear(1, 1))
    seen = model(lambda batch: batch, batch)
    assert_identical(seen.values.detach(), torch.tensor([-65504, 0.5]).half())
    assert seen.net is batch.net and batch.values is values
    assert values.dtype == batch.net.weight.dtype == float32
    seen.values[1].backward()
    assert values.grad.tolist() == [0, 1]


def test_packed_sequences_and_named_labels(model):
    packed = pack_sequence([third(), third()], enforce_sorted=False)
    pair = collections.namedtuple("Pair", "values labels")(third(), third())
    seen, seen_pair = model(lambda *batches: batches, packed, pair)
    assert seen.data.dtype == seen_pair.values.dtype == float16
    assert seen.batch_sizes is packed.batch_sizes and seen_pair.labels is pair.labels


@pytest.mark.parametrize("how", ["vmap", "export", "strict export"])
def test_the_cast_under_torch_s_transforms(how):
    torch.compiler.reset()
    prepare(model := nn.Linear(2, 2))
    input = torch.randn(3, 2)
    if how == "vmap":
        run = torch.vmap(model)
    else:
        run = torch.export.export(model, (input,), strict=how != "export").module()
    torch.testing.assert_close(run(input), model(input))
    assert describe_overflowing_input(model) is None


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls these layouts prototypes
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "make",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        lambda rows: torch.nested.nested_tensor(list(rows)),
        lambda rows: torch.nested.nested_tensor(list(rows), layout=torch.jagged),
    ],
)
def test_other_layouts_are_cast_and_left_as_they_were(model, make, mode):
    with mode():
        input = make(torch.full((2, 2), 1 / 3))
        assert model(lambda input: input.dtype, input) == float16
        assert input.values().flatten().tolist() == third().tolist() * 2
    assert describe_overflowing_input(model) is None


def test_the_cast_keeps_channels_last(model):
    images = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert model(lambda images: images.stride(), images) == images.stride()
