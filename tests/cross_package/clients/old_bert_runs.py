"""The training loops of the BERT scripts of 2019, on a small model and one batch."""

import pytorch_pretrained_bert
import pytorch_transformers
import torch

from tests.cross_package.clients.baseline import report

STEPS = 12
SIZES = {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 64, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def batch(device):
    """Token ids, segment ids, a mask with some padding, and two columns of labels."""
    torch.manual_seed(1)
    mask = (torch.arange(8) < torch.randint(5, 9, (8, 1))).long()
    tensors = torch.randint(50, (8, 8)), torch.randint(2, (8, 8)), mask, *torch.randint(4, (2, 8))
    return [tensor.to(device) for tensor in tensors]


def groups_of(model):
    groups = [{"params": [], "weight_decay": 0.01}, {"params": [], "weight_decay": 0.0}]
    for name, param in model.named_parameters():
        groups["bias" in name or "LayerNorm" in name]["params"].append(param)
    return groups


def squad(device="cpu", loss_scale=None):
    """pytorch-pretrained-bert. A loss scale asks for fp16; 0 is dynamic. The pooler is unused."""
    torch.manual_seed(0)
    config = pytorch_pretrained_bert.BertConfig(50, **SIZES)
    model = pytorch_pretrained_bert.BertForQuestionAnswering(config).to(device)
    if loss_scale is None:
        optimizer = pytorch_pretrained_bert.BertAdam(groups_of(model), 0, e=1e-8, max_grad_norm=-1)
    else:
        from apex.optimizers import FP16_Optimizer, FusedAdam

        adam = FusedAdam(groups_of(model.half()), lr=0, bias_correction=False, max_grad_norm=1.0)
        if loss_scale == 0:
            optimizer = FP16_Optimizer(adam, dynamic_loss_scale=True)
        else:
            optimizer = FP16_Optimizer(adam, static_loss_scale=loss_scale)

    losses, inputs = [], batch(device)
    for _ in range(STEPS + 16):
        loss = model(*inputs)
        if loss_scale is None:
            loss.backward()
            for group in optimizer.param_groups:  # as FusedAdam clips
                torch.nn.utils.clip_grad_norm_(group["params"], 1.0)
        else:
            optimizer.backward(loss)
        for group in optimizer.param_groups:
            group["lr"] = 5e-4 * (1 - len(losses) / STEPS)
        optimizer.step()
        optimizer.zero_grad()
        if not getattr(optimizer, "overflow", False):
            losses.append(loss.item())
        if len(losses) == STEPS:
            break
    return losses


def glue(device="cpu", opt_level=None):
    """pytorch-transformers, with two micro-batches a step. A skipped step is tried again."""
    torch.manual_seed(0)
    config = pytorch_transformers.BertConfig(50, **SIZES, num_labels=4)
    model = pytorch_transformers.BertForSequenceClassification(config).to(device)
    optimizer = pytorch_transformers.AdamW(groups_of(model), lr=5e-3, eps=1e-8)
    scheduler = pytorch_transformers.WarmupLinearSchedule(optimizer, 2, 2 * STEPS)
    if opt_level:
        from apex import amp

        model, optimizer = amp.initialize(model, optimizer, opt_level=opt_level)

    losses, inputs = [], batch(device)
    for _ in range(STEPS + 16):
        total, norms = 0, []
        for ids, segments, mask, labels, _ in zip(*(t.chunk(2) for t in inputs), strict=True):
            loss = model(ids, attention_mask=mask, token_type_ids=segments, labels=labels)[0] / 2
            if opt_level:
                with amp.scale_loss(loss, optimizer) as scaled_loss:
                    scaled_loss.backward()
            else:
                loss.backward()
            params = amp.master_params(optimizer) if opt_level else model.parameters()
            norms.append(torch.nn.utils.clip_grad_norm_(params, 1.0))
            total += loss.item()
        optimizer.step()
        model.zero_grad()
        if sum(norms).isfinite():
            scheduler.step()
            losses.append(total)
        if len(losses) == STEPS:
            break
    return losses


if __name__ == "__main__":
    report(squad=squad(), glue=glue())
