"""Tiny fused models of transformers, and a few training steps on padded batches."""

import torch

from halfstep.amp import MixedPrecision
from halfstep.models import fuse, report
from halfstep.optimizers import FusedAdam
from tests.compatibility.models import WIDTH, values

WORDS = 11
_MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]])
_ENCODER = dict(intermediate_size=WIDTH, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
_OPTIONS = {
    "Bert": _ENCODER,
    "Roberta": _ENCODER,
    "XLMRoberta": _ENCODER,
    "Electra": dict(_ENCODER, embedding_size=WIDTH, summary_last_dropout=0.0),
    "DistilBert": dict(
        hidden_dim=WIDTH, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
    ),
    "Llama": dict(intermediate_size=WIDTH),
    "GPT2": dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, n_inner=WIDTH),
}


def build(name):
    """`name` is a class of transformers. Few distinct weights keep the files small."""
    import transformers

    kind = getattr(transformers, name)
    options = _OPTIONS[kind.config_class.__name__.removesuffix("Config")]
    sizes = dict(hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=2, vocab_size=WORDS)
    tokens = dict(max_position_embeddings=8, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    model = kind(kind.config_class(**sizes, **tokens, **options))
    with torch.no_grad():
        for key, param in model.named_parameters():
            is_scale = param.dim() == 1 and key.endswith("weight")
            param.copy_(torch.randint(-4, 5, param.shape) / 10 + is_scale)
    return model.train()


def batch_for(model, step):
    ids = (torch.arange(12).view(3, 4) * (step + 2) % (WORDS - 3) + 3) * _MASK
    batch, name = {"input_ids": ids, "attention_mask": _MASK}, type(model).__name__
    if "Sequence" in name:
        batch["labels"] = ids[:, 1] % 2
    elif "Token" in name:
        batch["labels"] = (ids % 2).where(_MASK.bool(), -100)
    elif "LM" in name.removeprefix("XLM"):
        batch["labels"] = ids.where(_MASK.bool(), -100)
    return {key: value.to(model.device) for key, value in batch.items()}


def start(name, level, **fuse_options):
    """With no level, there is no MixedPrecision."""
    model = fuse(build(name), **fuse_options)
    # A large eps keeps rounding noise, such as the gradient of the keys' bias, from making steps.
    optimizer = FusedAdam(model.parameters(), lr=0.03, eps=0.1)
    parts = {"model": model, "optimizer": optimizer}
    return parts | (
        {"mp": MixedPrecision(model, optimizer, level, loss_scale=256)} if level else {}
    )


def train(parts, steps):
    """Each step's loss."""
    model, losses = parts["model"], []
    for step in steps:
        batch = batch_for(model, step)
        output = model(**batch)
        if "labels" in batch:
            loss = output.loss
        else:
            real = output.last_hidden_state.float() * batch["attention_mask"][..., None]
            loss = (real - values(*real.shape, device=real.device)).square().mean()
        if "mp" in parts:
            parts["mp"].backward(loss)
            assert not parts["mp"].step().skipped
        else:
            loss.backward()
            parts["optimizer"].step()
            parts["optimizer"].zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def continued(parts, steps, keeps_padding):
    """The losses, how far each weight moved, and then the outputs that the caller may read."""
    model = parts["model"]
    assert "" in report(model).fused, report(model)
    weights = parts["mp"].master_params if "mp" in parts else model.parameters
    before = [weight.detach().float().clone() for weight in weights()]
    results = {"losses": train(parts, steps)}
    pairs = zip(weights(), before, strict=True)
    results["moved"] = torch.stack([(new.detach() - old).norm() for new, old in pairs])
    batch = batch_for(model, 0)
    batch.pop("labels", None)
    with torch.no_grad():
        output = model.eval()(**batch)[0].float().cpu()
    has_padding = output.dim() == 3 and not keeps_padding
    return results | {"output": output[_MASK.bool()] if has_padding else output}
