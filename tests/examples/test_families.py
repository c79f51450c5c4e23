"""--model, with a tiny random model of each family, and a tokenizer of its kind."""

import shutil

import pytest
import tokenizers
import torch
import transformers

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {"intermediate_size": 24}
DECODER = WIDE | {"num_key_value_heads": 1, "pad_token_id": None}
ENCODER_TOKENS = "<s> $A </s>", {"pad_token": "<pad>", "mask_token": "<mask>"}
FAMILIES = {  # the config, the template of a row, and the special tokens
    "roberta": (WIDE, *ENCODER_TOKENS),
    "xlm-roberta": (WIDE, *ENCODER_TOKENS),
    "electra": (WIDE | {"embedding_size": 8, "pad_token_id": 1}, *ENCODER_TOKENS),
    "distilbert": ({"hidden_dim": 24, "pad_token_id": 1}, *ENCODER_TOKENS),
    "llama": (DECODER, "<s> $A", {}),
    "qwen3": (DECODER | {"head_dim": 8}, "$A", {"pad_token": "<pad>"}),
    "gpt2": ({}, "$A", {}),
    "t5": (
        {
            "d_ff": 24,
            "d_kv": 8,
            "num_decoder_layers": 1,
            "pad_token_id": 1,
            "decoder_start_token_id": 1,
        },
        "$A </s>",
        {"pad_token": "<pad>"},
    ),
}
CAUSAL = ("llama", "qwen3", "gpt2")


def save_model(family, folder, **changes):
    options, template, special = FAMILIES[family]
    words = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *(f"w{index}" for index in range(120))]
    vocabulary = {word: place for place, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        template, f"{template} $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_input_names=["input_ids", "attention_mask"],
        unk_token="<unk>",
        eos_token="</s>",
        **special,
    ).save_pretrained(folder)
    positions = {} if family == "t5" else {"max_position_embeddings": 32}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(words), eos_token_id=2, **SIZES, **positions, **options | changes
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_classifies_and_answers_with_the_labels(example, family):
    rows = [f"w{i % 2} " * (i // 2 + 1) + "</s>" * (i % 5 == 0) for i in range(20)]
    lines = [f"{row},{['no', 'yes'][i % 2]}\n" for i, row in enumerate(rows)]
    (table := example.folder / "table.csv").write_text("".join(["text,label\n", *lines]))
    model = save_model(family, example.folder / family)
    before, after = example.run("--model", model, "--labelled", table, "--steps", 40, "--lr", 0.01)
    assert after < before
    classify = transformers.pipeline("text-classification", str(example.folder / "out"))
    answers = classify(["w0 w0 w0 w0 w0", "w1 w1"], batch_size=2)
    assert [answer["label"] for answer in answers] == ["no", "yes"]


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "t5"])
def test_each_family_learns_text_with_its_own_head(example, family):
    model = save_model(family, example.folder / family)
    before, after = example.run("--model", model, "--steps", 12, "--lr", 0.02)
    assert after < before
    [head] = transformers.AutoConfig.from_pretrained(example.folder / "out").architectures
    assert head.endswith(("CausalLM", "LMHeadModel") if family in CAUSAL else "MaskedLM")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_decoders_held_out_loss_is_the_mean_over_its_real_tokens(example, module, family):
    model = save_model(family, example.folder / family)
    _, after = example.run("--model", model, "--steps", 8, "--length", 8, "--opt-level", "O0")
    trained = transformers.AutoModelForCausalLM.from_pretrained(example.folder / "out").double()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    _, held_out = module("text").load_text(example.inputs / "text.txt", tokenizer, 8)
    rows = [torch.tensor(row) for row in held_out.rows]
    assert all((row[0] == 0) == (family == "llama") for row in rows)
    logits = torch.cat([trained(row[None]).logits[0, :-1] for row in rows])
    expected = torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows]))
    assert after == pytest.approx(expected.item(), abs=1e-4)


def test_a_classifier_for_other_classes_gets_a_new_head(example):
    folder = shutil.copytree(example.inputs / "bert", example.folder / "scorer")
    options = {"num_labels": 1, "problem_type": "regression"}
    scorer = transformers.BertForSequenceClassification.from_pretrained(folder, **options)
    scorer.save_pretrained(folder)
    example.run("--model", folder, "--labelled", example.inputs / "labelled.csv", "--steps", 1)
    assert "starting from random weights in classifier\n" in example.printed.out
    config = transformers.AutoConfig.from_pretrained(example.folder / "out")
    assert config.id2label == {0: "art", 1: "sport", 2: "world news"}


def test_a_classifier_of_the_same_classes_keeps_their_order(example):
    folder = shutil.copytree(example.inputs / "bert", example.folder / "classifier")
    names = {0: "WORLD NEWS", 1: "ART", 2: "SPORT"}
    model = transformers.BertForSequenceClassification.from_pretrained(folder, id2label=names)
    model.classifier.bias.data[0] = 20
    model.save_pretrained(folder)
    example.run("--model", folder, "--labelled", example.inputs / "labelled.csv", "--steps", 1)
    classify = transformers.pipeline("text-classification", str(example.folder / "out"))
    assert classify("w5")[0]["label"] == "world news"


def test_a_classifier_of_two_classes_keeps_their_names_on_cola(example):
    folder = shutil.copytree(example.inputs / "bert", example.folder / "classifier")
    names = {0: "unacceptable", 1: "acceptable"}
    transformers.AutoConfig.from_pretrained(folder, id2label=names).save_pretrained(folder)
    example.run("--model", folder, "--cola", example.inputs, "--steps", 1)
    assert transformers.AutoConfig.from_pretrained(example.folder / "out").id2label == names


@pytest.mark.parametrize(("family", "most"), [("roberta", 30), ("distilbert", 32), ("gpt2", 32)])
def test_rows_may_be_as_long_as_the_positions_and_no_longer(example, family, most):
    model = save_model(family, example.folder / family)
    example.run("--model", model, "--length", most, "--steps", 1)
    with pytest.raises(SystemExit, match=f"--length of at most {most}"):
        example.run("--model", model, "--length", most + 1)


def test_a_model_with_no_such_head_is_named(example):
    with pytest.raises(SystemExit, match="a t5 has no head for masked or next tokens"):
        example.run("--model", save_model("t5", example.folder / "t5"))
    transformers.ViTConfig().save_pretrained(example.folder / "vit")
    with pytest.raises(SystemExit, match="a vit has no head for classifying text"):
        example.run("--model", example.folder / "vit", "--cola", example.inputs)


def test_weights_that_do_not_fit_their_config_are_refused(example):
    folder = shutil.copytree(example.inputs / "bert", example.folder / "edited")
    transformers.AutoConfig.from_pretrained(folder, intermediate_size=8).save_pretrained(folder)
    with pytest.raises(SystemExit, match=r"does not have the shape that its config\.json gives"):
        example.run("--model", folder)
