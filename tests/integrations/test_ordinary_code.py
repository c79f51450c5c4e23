"""Code that was written for fp32 gets fp32's result under the defaults of both trainers."""

import copy

import pytest
import torch
from torch import bfloat16, float16, float32, nn
from torch.nn.functional import cross_entropy, mse_loss

from tests.integrations.compare import assert_moved_alike, weights
from tests.optimizers.reference import assert_identical

ROWS, STEPS = 8, 4


def by_transformers(model, batch, device, dtype, folder, after_step):
    from tests.integrations.trainer_runs import Trainer, train, transformers

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            after_step()

    kind, keywords = (Trainer, {"loss_scale": 64.0}) if dtype else (transformers.Trainer, {})
    optimizer = torch.optim.SGD(model.parameters(), model.lr)
    keywords |= {"callbacks": [AfterStep()], "optimizers": (optimizer, None)}
    rows = [{key: values[index] for key, values in batch.items()} for index in range(ROWS)]
    arguments = {"fp16": dtype == float16, "bf16": dtype == bfloat16, "max_steps": STEPS}
    arguments |= {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 1}
    arguments |= {"max_grad_norm": 0, "lr_scheduler_type": "constant"}
    train(model, folder, device, kind, keywords, rows, **arguments)


def by_lightning(model, batch, device, dtype, folder, after_step):
    from tests.integrations.test_lightning import HalfstepPrecision, L, build

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, batch):
            return self.model(**batch)["loss"]

        def training_step(self, batch):
            return self(batch)

        def on_train_batch_end(self, *args):
            after_step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), model.lr)

    plugin = dtype and HalfstepPrecision(dtype=dtype, loss_scale=64.0)
    loader = torch.utils.data.DataLoader([batch] * STEPS, batch_size=None)
    build(device, plugin, max_epochs=1).fit(Module(), loader)


@pytest.fixture(params=[by_transformers, by_lightning], ids=["transformers", "lightning"])
def run(request, backend, tmp_path):
    """Trains with halfstep's defaults for a dtype. With None, the stock trainer does, in fp32."""

    def run(model, batch, dtype, after_step=lambda: None):
        request.param(model, batch, backend.device, dtype, tmp_path, after_step)
        return model

    return run


def assert_follows_fp32(run, model, batch, dtype):
    ours, stock = (run(copy.deepcopy(model), batch, each) for each in (dtype, None))
    assert ours.computed == {dtype}
    assert ours.losses == pytest.approx(stock.losses, rel=2 * torch.finfo(dtype).eps)
    assert_moved_alike(weights(ours), weights(stock), weights(model), dtype)


class Model(nn.Module):
    lr = 0.1

    def __init__(self, outputs=2):
        super().__init__()
        self.layer, self.losses, self.computed = nn.Linear(6, outputs), [], set()

    def scores(self, input):
        self.computed.add((scores := self.layer(input)).dtype)
        return scores

    def result(self, loss):
        self.losses.append(loss.item())
        return {"loss": loss}


class Prices(Model):
    def forward(self, input, price):
        return self.result(mse_loss(self.scores(input).float(), price - 2000))


def test_a_float_target_under_any_name_is_not_rounded(run):
    batch = {"input": torch.randn(ROWS, 6), "price": 2000 + torch.randn(ROWS, 2)}
    assert_follows_fp32(run, Prices(), batch, bfloat16)


class Crf(Model):
    lr = 0.01

    def __init__(self):
        super().__init__(5)
        self.transitions = nn.Parameter(torch.randn(5, 5))

    def forward(self, input, tags):
        emissions = self.scores(input)
        paths = emissions[:, 0]
        for step in emissions.unbind(1)[1:]:
            paths = (paths[:, :, None] + self.transitions + step[:, None]).logsumexp(1)
        emitted = emissions.gather(2, tags[..., None])[:, 1:, 0]
        gold = (emitted + self.transitions[tags[:, :-1], tags[:, 1:]]).sum(1)
        gold = gold + emissions[:, 0].gather(1, tags[:, :1])[:, 0]
        return self.result((paths.logsumexp(1) - gold).mean())


def test_a_crf_over_128_tokens(run):
    batch = {"input": torch.randn(ROWS, 128, 6), "tags": torch.randint(5, (ROWS, 128))}
    assert_follows_fp32(run, Crf(), batch, bfloat16)


class Weighted(Model):
    def forward(self, input, mask, labels):
        mask = mask.float()[..., None]
        pooled = (input * mask).sum(1) / mask.sum(1)
        weight = torch.tensor([0.2, 3.0], device=input.device)
        return self.result(cross_entropy(self.scores(pooled), labels, weight=weight))


def masked_batch(shortest):
    mask = torch.arange(ROWS) < torch.arange(shortest, ROWS + shortest)[:, None]
    return {"input": torch.randn(ROWS, ROWS, 6), "mask": mask, "labels": torch.arange(ROWS) % 2}


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_fp32_tensors_that_are_made_in_forward(run, dtype):
    assert_follows_fp32(run, Weighted(), masked_batch(1), dtype)


class Attending(Model):
    def forward(self, input, mask, labels):
        scores = self.scores(input)
        attention = (scores[..., 0] + (1 - mask) * -1e9).softmax(1)
        return self.result(cross_entropy((attention[..., None] * scores).sum(1), labels))


def test_an_additive_mask_with_an_empty_row(run):
    batch = masked_batch(0)
    assert_follows_fp32(run, Attending(), batch | {"mask": batch["mask"].float()}, float16)


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_a_callback_s_own_average_of_the_weights(run, dtype):
    def average_of(model, dtype):
        def update():
            for key, value in weights(model).items():
                average.setdefault(key, value).lerp_(value, 0.01)

        average = {}
        run(model, batch, dtype, update)
        return average

    model, batch = Weighted(), masked_batch(1)
    ours, stock = (average_of(copy.deepcopy(model), each) for each in (dtype, None))
    assert_moved_alike(ours, stock, weights(model), dtype)


class Adapted(Model):
    def __init__(self, base_dtype):
        super().__init__()
        self.base = nn.Linear(6, 2).to(base_dtype).requires_grad_(False)

    def forward(self, input, labels):
        return self.result(cross_entropy(self.base(input) + self.scores(input), labels))


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_a_frozen_16_bit_base_stays_as_it_came_under_fp32_adapters(run, dtype):
    def check():
        assert_identical(weights(model.base), base)
        assert model.layer.weight.dtype == float32

    model, batch = Adapted(dtype), {"input": torch.randn(ROWS, 6), "labels": torch.arange(ROWS) % 2}
    base, start, stock = weights(model.base), weights(model.layer), copy.deepcopy(model).float()
    run(model, batch, dtype, check)
    check()
    assert_moved_alike(weights(model.layer), weights(run(stock, batch, None).layer), start, dtype)
