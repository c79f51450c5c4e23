import math

import pytest
import torch
from torch import nn

from apex import amp
from apex.contrib.multihead_attn import EncdecMultiheadAttn, SelfMultiheadAttn
from tests.apex import reference
from tests.support.compare import assert_close
from tests.support.layouts import leaves

TIME, BATCH, WIDTH, HEADS = 5, 2, 40, 4
HEAD = WIDTH // HEADS


def attention(params, query, key, added):
    """One head at a time, in float64, from parameters in Apex's layouts."""

    def project(sequence, name, head, part=0, parts=1):
        rows = slice((head * parts + part) * HEAD, (head * parts + part + 1) * HEAD)
        bias = params.get(name.replace("weight", "bias"))
        return sequence @ params[name][rows].T + (0 if bias is None else bias[rows])

    norm = [value for name, value in params.items() if name.startswith("lyr_nrm")]
    source = reference.layer_norm(query, *norm)[0] if norm else query
    outputs = []
    for head in range(HEADS):
        if "in_proj_weight" in params:
            q, k, v = (project(source, "in_proj_weight", head, part, 3) for part in range(3))
        elif "q_weight" in params:
            q, k, v = (project(source, f"{part}_weight", head) for part in "qkv")
        else:
            q = project(source, "in_proj_weight_q", head)
            k, v = (project(key, "in_proj_weight_kv", head, part, 2) for part in range(2))
        scores = torch.einsum("tbc,sbc->bts", q, k) / math.sqrt(HEAD) + added
        outputs.append(torch.einsum("bts,sbc->tbc", scores.softmax(2), v))
    output = torch.cat(outputs, 2) @ params["out_proj_weight"].T + params.get("out_proj_bias", 0)
    return output + query if norm else output


@pytest.mark.parametrize(
    ("kind", "options", "mask"),
    [
        (SelfMultiheadAttn, {}, None),
        (SelfMultiheadAttn, {"bias": True}, "padding"),
        (SelfMultiheadAttn, {"bias": True, "separate_qkv_params": True}, "time"),
        (SelfMultiheadAttn, {"bias": True, "mask_additive": True}, "additive"),
        (SelfMultiheadAttn, {"include_norm_add": True}, "time"),
        (EncdecMultiheadAttn, {"bias": True, "impl": "default"}, "padding"),
        (EncdecMultiheadAttn, {"include_norm_add": True, "impl": "default"}, None),
    ],
)
def test_against_float64(backend, kind, options, mask):
    module = kind(WIDTH, HEADS, dropout=0.5, **options).to(backend.device)
    for param in module.parameters():
        nn.init.normal_(param, std=0.15)
    sources = TIME if kind is SelfMultiheadAttn else 7
    inputs = backend.randn(TIME, BATCH, WIDTH), backend.randn(sources, BATCH, WIDTH)
    masks, added = {}, 0
    if mask == "time":
        masks["attn_mask"] = torch.ones(TIME, sources, dtype=torch.uint8).triu(1)
        added = torch.where(masks["attn_mask"] == 1, -math.inf, 0)
    elif mask == "padding":
        masks["key_padding_mask"] = torch.arange(sources) >= torch.tensor([[3], [4]])
        added = torch.where(masks["key_padding_mask"], -math.inf, 0)[:, None]
    elif mask == "additive":
        masks["key_padding_mask"] = torch.randn(BATCH, sources)
        added = masks["key_padding_mask"][:, None]

    query, key = ours = leaves(*inputs)
    masks = {name: value.to(backend.device) for name, value in masks.items()}
    output, weights = module(query, key, key, **masks, is_training=False)
    names, params = zip(*module.named_parameters(), strict=True)
    theirs = leaves(*inputs, *params, dtype=torch.float64)
    expected = attention(dict(zip(names, theirs[2:], strict=True)), *theirs[:2], added)
    grad = backend.randn(*output.shape)
    output.backward(grad)
    expected.backward(reference.exact(grad))

    assert weights is None
    assert_close(output, expected)
    # A key's bias cancels in the softmax, so its gradient is only what the other terms leave.
    largest = max(tensor.grad.abs().max() for tensor in theirs if tensor.grad is not None)
    for actual, wanted in zip([*ours, *params], theirs, strict=True):
        if wanted.grad is not None:
            assert_close(actual.grad, wanted.grad, terms=largest)
    if module.include_norm_add:
        backend.assert_ran("normalization/forward", "normalization/backward")


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            SelfMultiheadAttn(8, 2, bias=True),
            "in_proj_weight out_proj_weight in_proj_bias out_proj_bias",
        ),
        (
            SelfMultiheadAttn(8, 2, separate_qkv_params=True, include_norm_add=True),
            "q_weight k_weight v_weight out_proj_weight lyr_nrm_gamma_weights lyr_nrm_beta_weights",
        ),
        (
            EncdecMultiheadAttn(8, 2, 0.0, True, True, "default"),
            "in_proj_weight_q in_proj_weight_kv out_proj_weight in_proj_bias_q in_proj_bias_kv "
            "out_proj_bias lyr_nrm.weight lyr_nrm.bias",
        ),
    ],
    ids=["joint", "separate", "encdec"],
)
def test_checkpoint_keys(module, names):
    assert list(module.state_dict()) == names.split()


def test_the_query_is_added_back_after_dropout():
    module, query = SelfMultiheadAttn(8, 2, 0.5, include_norm_add=True), torch.randn(50, 4, 8)
    dropped = module.eval()(query, query, query)[0] == query
    assert 0.4 < dropped.float().mean() < 0.6


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_under_amp(opt_level):
    module, query = SelfMultiheadAttn(8, 2, include_norm_add=True), torch.randn(5, 2, 8)
    mask = torch.ones(5, 5).triu(1).bool()
    expected = module(query, query, query, attn_mask=mask)[0]
    amp.initialize(module, opt_level=opt_level)
    output = module(query, query, query, attn_mask=mask)[0]
    assert 0 < (output - expected).abs().max() < 4 * torch.finfo(torch.float16).eps * expected.max()


def test_bad_arguments_are_named():
    query = torch.ones(5, 2, 8)
    with pytest.raises(ValueError, match="num_heads"):
        SelfMultiheadAttn(8, 3)
    with pytest.raises(ValueError, match="impl"):
        SelfMultiheadAttn(8, 2, impl="slow")
    with pytest.raises(ValueError, match="key_padding_mask"):
        SelfMultiheadAttn(8, 2)(query, query, query, torch.ones(5, 2))
    with pytest.raises(ValueError, match="key has a batch of 1"):
        EncdecMultiheadAttn(8, 2)(query, query[:, :1], query)
