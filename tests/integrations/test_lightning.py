"""HalfstepPrecision against Lightning's own training in fp32."""

import functools
import itertools
import os

import pytest
import torch
from torch import bfloat16, float16, float32, nn, optim
from torch.nn.functional import mse_loss

from halfstep.amp import LossScaler
from halfstep.optimizers import FusedAdam
from tests.integrations.compare import assert_moved_alike, weights
from tests.optimizers.reference import assert_identical
from tests.support.ranks import run_ranks

L = pytest.importorskip("lightning.pytorch")

from halfstep.integrations.lightning import HalfstepPrecision  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")

INPUTS = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
# So large an eps makes the update depend on the gradients' size, and so on unscaling and clipping.
ADAM = {"lr": 0.02, "eps": 0.03, "weight_decay": 0.2}
FUSED, ADAMW = (functools.partial(kind, **ADAM) for kind in (FusedAdam, optim.AdamW))
SGD = functools.partial(optim.SGD, lr=0.05, momentum=0.9)


class Regressor(L.LightningModule):
    """As most do, it calls its parts and computes its loss outside forward."""

    def __init__(self, optimizer=ADAMW, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh())
        self.head, self.make_optimizer, self.seen = nn.Linear(16, 3), optimizer, set()
        self.body[0].bias.requires_grad_(False)

    def loss(self, batch):
        self.seen.add(self.head.weight.dtype)
        return mse_loss(self.head(self.body(batch)), batch[:, :3] * batch[:, 3:])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), batch_size=len(batch))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class ByHand(Regressor):
    """Two optimizers, stepped after one backward, and then one of them alone."""

    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        body, head = self.optimizers()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(body, 0.3, "norm")
        for optimizer in (body, head):
            optimizer.step()
            optimizer.zero_grad()
        with body.toggle_model():
            self.manual_backward(-0.3 * self.loss(batch))
            body.step()
            body.zero_grad()

    def configure_optimizers(self):
        return self.make_optimizer(self.body.parameters()), SGD(self.head.parameters())


def loader():
    return torch.utils.data.DataLoader(INPUTS, batch_size=4)


def build(device, plugin=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {**dict.fromkeys(quiet, False), "max_epochs": 2, "devices": 1, **options}
    plugins = [*options.pop("plugins", ()), *[plugin] * bool(plugin)]
    return L.Trainer(accelerator=torch.device(device).type, plugins=plugins, **options)


def fit(module, *args, resume=None, **options):
    trainer = build(*args, **options)
    trainer.fit(module, loader(), loader(), ckpt_path=resume)
    return trainer


def against_stock(make, device, plugin, dtype=float16, stock_make=None, options=dict):
    ours, stock = make(), (stock_make or make)()
    start = weights(stock)
    losses = [
        fit(module, device, each, **options()).callback_metrics["loss"].item()
        for module, each in ((ours, plugin), (stock, None))
    ]
    assert_moved_alike(weights(ours), weights(stock), start, dtype)
    assert losses[0] == pytest.approx(losses[1], rel=8 * torch.finfo(dtype).eps)
    assert torch.equal(ours.body[0].bias, start["body.0.bias"])
    return ours


@pytest.fixture(params=[None, "O2"], ids=["default", "O2"])
def level(request):
    return request.param


def clipped(algorithm="norm", limit=0.3):
    clipping = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    return {**clipping, "accumulate_grad_batches": 2}


@pytest.mark.parametrize("dtype", [float16, bfloat16])
def test_fused_adam_with_clipping_and_accumulation(backend, level, dtype):
    plugin = HalfstepPrecision(level, dtype=dtype, loss_scale=256.0)
    make = functools.partial(Regressor, FUSED)
    ours = against_stock(make, backend.device, plugin, dtype, Regressor, clipped)
    assert ours.seen == {dtype if level == "O2" else float32} and type(ours) is Regressor
    backend.assert_ran("amp/scaled_norms", "optimizers/adam")


class Wide(Regressor):
    """One layer is large enough for compact state."""

    def __init__(self, *args):
        super().__init__(*args)
        self.body.extend([nn.Linear(16, 256), nn.Tanh()])
        self.head = nn.Linear(256, 3)


@pytest.mark.parametrize("switch", ["optimizer", "plugin"])
def test_compact_follows_the_stock_run_and_resumes_exactly(backend, switch, tmp_path):
    def plugin():
        return HalfstepPrecision(loss_scale=256.0, compact=switch == "plugin")

    make = functools.partial(Wide, functools.partial(FUSED, compact=switch == "optimizer"))
    ours = against_stock(make, backend.device, plugin(), stock_make=Wide, options=clipped)
    assert ours.seen == {float16 if switch == "plugin" else float32}
    backend.assert_ran("optimizers/compact_adam")
    path = tmp_path / "half.ckpt"
    fit(make(), backend.device, plugin(), **clipped(), max_epochs=1).save_checkpoint(path)
    fit(resumed := make(), backend.device, plugin(), **clipped(), resume=path)
    assert_identical(weights(resumed), weights(ours))
    with pytest.raises(ValueError, match=r"compact=True needs .*FusedAdam, not AdamW"):
        fit(Wide(), backend.device, HalfstepPrecision(compact=True))


@pytest.mark.extended
@pytest.mark.parametrize("optimizer", [ADAMW, SGD, FUSED], ids=["AdamW", "SGD", "FusedAdam"])
@pytest.mark.parametrize("clipping", [("norm", 0.3), ("value", 0.03), ("norm", None)], ids=str)
def test_any_optimizer_and_any_clipping(backend, level, optimizer, clipping):
    make, options = functools.partial(Regressor, optimizer), functools.partial(clipped, *clipping)
    against_stock(make, backend.device, HalfstepPrecision(level, loss_scale=256.0), options=options)


@pytest.mark.parametrize("optimizer", [ADAMW, FUSED], ids=["AdamW", "FusedAdam"])
def test_hooks_see_true_gradients(backend, level, optimizer):
    class Logging(Regressor):
        def on_before_optimizer_step(self, optimizer):
            grads = [param.grad for param in self.parameters() if param.requires_grad]
            norms.append(nn.utils.get_total_norm(grads).item())

    norms, plugin = [], HalfstepPrecision(level, loss_scale=256.0)
    against_stock(functools.partial(Logging, optimizer), backend.device, plugin, options=clipped)
    assert norms[:6] == pytest.approx(norms[6:], rel=2**-7)


ADAFACTOR = functools.partial(optim.Adafactor, lr=0.01)


@pytest.mark.extended
@pytest.mark.parametrize(
    "optimizer", [FUSED, ADAMW, ADAFACTOR], ids=["Fused", "AdamW", "Adafactor"]
)
def test_two_optimizers_by_hand_while_the_scale_moves(backend, level, optimizer):
    plugin = HalfstepPrecision(level, loss_scale=LossScaler(16.0, 1.125, growth_interval=1))
    against_stock(functools.partial(ByHand, optimizer), backend.device, plugin)
    assert plugin.loss_scale > 1000 and plugin.skipped_steps == 0


@pytest.mark.parametrize("optimizer", [ADAMW, FUSED], ids=["AdamW", "FusedAdam"])
def test_zero_grad_drops_what_the_other_optimizer_s_loss_left(backend, level, optimizer):
    class Adversarial(ByHand):
        def training_step(self, batch, index):
            for each, sign in zip(self.optimizers(), (1, -0.3), strict=True):
                each.zero_grad()
                self.manual_backward(sign * self.loss(batch))
                each.step()

    plugin = HalfstepPrecision(level, loss_scale=256.0)
    against_stock(functools.partial(Adversarial, optimizer), backend.device, plugin)


def test_going_around_the_plugin_names_the_cure():
    class OwnBackward(ByHand):
        def training_step(self, batch, index):
            self.loss(batch).backward()
            self.optimizers()[0].step()

    class OwnStep(ByHand):
        def training_step(self, batch, index):
            self.manual_backward(self.loss(batch))
            self.optimizers(use_pl_optimizer=False)[0].step()

    class Sampling(Regressor):
        def on_validation_epoch_end(self):
            self.body(torch.ones(6))

    cures = {
        OwnBackward: "manual_backward",
        OwnStep: r"self\.optimizers",
        Sampling: "forward_context",
    }
    for kind, cure in cures.items():
        with pytest.raises(RuntimeError, match=cure):
            fit(kind(), "cpu", HalfstepPrecision("O2"))


def test_a_hook_can_have_the_exact_weights(level):
    class Snapshot(Regressor):
        def on_train_end(self):
            with self.trainer.precision_plugin.fp32_model():
                self.weights = weights(self)

    fit(module := Snapshot(), "cpu", HalfstepPrecision(level))
    assert_identical(module.weights, weights(module))


@pytest.mark.extended
def test_a_compiled_module(level):
    module, stock = Regressor(FUSED), Regressor()
    fit(torch.compile(module, backend="eager"), "cpu", HalfstepPrecision(level, loss_scale=256.0))
    fit(stock, "cpu")
    assert_moved_alike(weights(module), weights(stock), weights(Regressor()), float16)


@pytest.mark.parametrize("optimizer", [ADAMW, FUSED], ids=["AdamW", "FusedAdam"])
@pytest.mark.parametrize("given", [float32, bfloat16])
def test_resuming_is_exact_and_checkpoints_are_fp32(backend, level, optimizer, given, tmp_path):
    def run(seed, resume=None):
        module = Regressor(optimizer, seed).to(given)
        plugin = HalfstepPrecision(
            level, loss_scale=LossScaler(2.0**22, 2, 2**-14, growth_interval=2)
        )
        saver = L.callbacks.ModelCheckpoint(tmp_path / str(seed), "{epoch}", save_top_k=-1)
        options = {"callbacks": [saver], "enable_checkpointing": True, **clipped()}
        fit(module, backend.device, plugin, resume=resume, **options)
        return weights(module), plugin.state_dict()

    whole = run(0)
    assert (whole[1]["skipped_steps"], whole[1]["scale"]) == (1, 1024)
    assert_identical(run(1, tmp_path / "0/epoch=0.ckpt"), whole)
    plain = Regressor.load_from_checkpoint(tmp_path / "0/epoch=1.ckpt", "cpu")
    assert_identical(weights(plain), whole[0])
    assert plain.head.weight.ne(plain.head.weight.half()).any()


@pytest.mark.parametrize("plugins", [("O0", None), (None, "O0")])
def test_a_checkpoint_resumes_with_the_plugin_or_without(plugins, tmp_path):
    first, second = (level and HalfstepPrecision(level) for level in plugins)
    whole, resumed = Regressor(), Regressor(seed=1)
    fit(whole, "cpu")
    fit(Regressor(), "cpu", first, max_epochs=1).save_checkpoint(tmp_path / "half.ckpt")
    fit(resumed, "cpu", second, resume=tmp_path / "half.ckpt")
    assert_identical(weights(resumed), weights(whole))


@pytest.mark.parametrize("optimizer", [ADAMW, FUSED], ids=["AdamW", "FusedAdam"])
def test_a_checkpoint_of_o2_resumes_under_the_default(optimizer, tmp_path):
    whole, half, resumed = (Regressor(optimizer, seed) for seed in (0, 0, 1))
    fit(whole, "cpu", HalfstepPrecision("O2", loss_scale=256.0))
    trainer = fit(half, "cpu", HalfstepPrecision("O2", loss_scale=256.0), max_epochs=1)
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    fit(resumed, "cpu", HalfstepPrecision(loss_scale=256.0), resume=tmp_path / "half.ckpt")
    assert resumed.seen == {float32}
    assert_moved_alike(weights(resumed), weights(whole), weights(half), float16)


def test_weights_that_train_and_arrive_in_16_bits_choose_o2():
    fit(module := Regressor().bfloat16(), "cpu", HalfstepPrecision(dtype=bfloat16))
    assert (module.seen, module.head.weight.dtype) == ({bfloat16}, float32)


def test_validating_and_fitting_again_with_one_trainer(backend, level):
    module, whole = Regressor(FUSED), Regressor(FUSED)
    start, trainer = (
        weights(module),
        build(backend.device, HalfstepPrecision(level, loss_scale=256.0)),
    )
    trainer.validate(module, loader(), verbose=False)
    assert_identical(weights(module), start)
    assert module.seen == {float16 if level else float32}
    trainer.fit(module, loader())
    fit(whole, backend.device, HalfstepPrecision(level, loss_scale=256.0))
    assert_identical(weights(module), weights(whole))


@pytest.mark.parametrize("optimizer", [ADAMW, FUSED], ids=["AdamW", "FusedAdam"])
def test_optimizers_that_are_replaced_in_mid_run_lose_no_digit(level, optimizer):
    class Restarting(Regressor):
        def on_train_epoch_start(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    module, twice = Restarting(optimizer), Regressor(optimizer)
    fit(module, "cpu", HalfstepPrecision(level, loss_scale=256.0))
    for _ in range(2):
        fit(twice, "cpu", HalfstepPrecision(level, loss_scale=256.0), max_epochs=1)
    assert_identical(weights(module), weights(twice))


AVERAGERS = {
    "EMA": lambda: L.callbacks.WeightAveraging(avg_fn=optim.swa_utils.get_ema_avg_fn(0.999)),
    "SWA": lambda: L.callbacks.StochasticWeightAveraging(0.01, 1, 1, device=None),
}


@pytest.mark.parametrize("name", AVERAGERS)
def test_weight_averaging_follows_the_stock_run(backend, level, name):
    class Unscheduled(Regressor):
        def configure_optimizers(self):
            return self.make_optimizer(self.parameters())

    ours, stock = Unscheduled(FUSED), Unscheduled()
    for module, plugin in ((ours, HalfstepPrecision(level, loss_scale=256.0)), (stock, None)):
        fit(module, backend.device, plugin, callbacks=[AVERAGERS[name]()])
    assert_moved_alike(weights(ours), weights(stock), weights(Regressor()), float16)


class Unfreeze(L.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body[1])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.body[1])


def test_a_finetuning_callback_works_with_fused_adam_or_names_it():
    plugin, options = HalfstepPrecision("O2", loss_scale=256.0), lambda: {"callbacks": [Unfreeze()]}
    against_stock(functools.partial(Regressor, FUSED), "cpu", plugin, options=options)
    with pytest.raises(ValueError, match=r"finetuning callbacks.*FusedAdam"):
        fit(Regressor(), "cpu", plugin, **options())


def test_what_cannot_be_served_is_refused_and_the_module_is_left_as_it_was(level):
    class Sharing(ByHand):
        def configure_optimizers(self):
            return SGD(self.parameters()), SGD(self.head.parameters())

    for module, error, named in [
        (Regressor(optim.LBFGS), TypeError, "LBFGS"),
        (Sharing(), ValueError, "share a parameter"),
    ]:
        with pytest.raises(error, match=named):
            fit(module, "cpu", HalfstepPrecision(level))
        assert_identical(weights(module), weights(Regressor()))
    module, plugin = Regressor(), HalfstepPrecision(level)
    module.trainer = build("cpu", plugin, strategy=L.strategies.ModelParallelStrategy())
    with pytest.raises(ValueError, match="does not support ModelParallelStrategy"):
        plugin.convert_module(module)
    with pytest.raises(TypeError, match="FSDP"):
        L.strategies.FSDPStrategy(precision_plugin=plugin)


def on_a_rank(backend, folder):
    def options():
        strategy = L.strategies.DDPStrategy(process_group_backend="gloo")
        return {"strategy": strategy, "devices": 2, **clipped()}

    rank = str(torch.distributed.get_rank())
    os.environ.update(LOCAL_RANK=rank, RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    os.environ["MASTER_PORT"] = "0"  # the process group exists already
    results = []
    for optimizer, level in itertools.product((FUSED, ADAMW), (None, "O2")):
        make = functools.partial(Regressor, optimizer)
        whole = against_stock(
            make, "cpu", HalfstepPrecision(level, loss_scale=256.0), options=options
        )
        assert "forward" not in vars(whole)

        half, resumed = make(int(rank)), make(2)
        trainer = fit(
            half, "cpu", HalfstepPrecision(level, loss_scale=256.0), max_epochs=1, **options()
        )
        trainer.save_checkpoint(folder / "half.ckpt")
        plugin = HalfstepPrecision(level, loss_scale=256.0)
        fit(resumed, "cpu", plugin, resume=folder / "half.ckpt", **options())
        assert_identical(weights(resumed), weights(whole))
        results.append(weights(whole))
    return results


@pytest.mark.extended
def test_ddp_follows_the_stock_run_and_resumes(tmp_path):
    assert_identical(*run_ranks(2, "torch", on_a_rank, tmp_path))
