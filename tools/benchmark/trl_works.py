"""A decoder, its batches, and TRL's trainers taken one step at a time."""

import copy
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import peft
import tokenizers
import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from datasets import Dataset
from huggingface_hub import constants
from torch import Tensor

import halfstep.integrations.trl
from tools.benchmark.batches import IGNORED, log_normal

Rows = list[dict[str, list[int]]]

SEQUENCES, MEDIAN = 8, 64  # for DPO, that is half as many pairs
_LOSS_SCALE = 1024.0  # static, so that no timed step is a skipped one


class Work(NamedTuple):
    name: str
    task: str  # how the names of its trainer and its arguments start
    has_adapters: bool


WORKS = {
    "sft": Work("SFT", "SFT", False),
    "lora": Work("SFT with LoRA", "SFT", True),
    "dpo": Work("DPO", "DPO", False),
    "dpo-lora": Work("DPO with LoRA", "DPO", True),
}


def smollm2(quick: bool) -> Any:
    """SmolLM2-135M's shape, with random weights."""
    config = transformers.LlamaConfig(
        vocab_size=101 if quick else 49152,
        hidden_size=72 if quick else 576,
        intermediate_size=64 if quick else 1536,
        num_hidden_layers=2 if quick else 30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def batches_of(work: Work, words: int, quick: bool) -> list[Rows]:
    """Tokenized rows of log-normal lengths. The first half of each is its prompt."""
    generator = torch.Generator().manual_seed(0)

    def draw(count: int) -> list[int]:
        return torch.randint(1, words, (count,), generator=generator).tolist()

    def completion(length: int) -> dict[str, list[int]]:
        tokens, prompt = draw(length), length // 2
        return {"input_ids": tokens, "labels": [IGNORED] * prompt + tokens[prompt:]}

    def pair(chosen: int, rejected: int) -> dict[str, list[int]]:
        prompt = min(chosen, rejected) // 2
        sizes = {"prompt": prompt, "chosen": chosen - prompt, "rejected": rejected - prompt}
        return {f"{name}_ids": draw(size) for name, size in sizes.items()}

    lengths = [each.tolist() for each in log_normal(SEQUENCES, 8 if quick else MEDIAN)]
    if work.task == "SFT":
        return [[*map(completion, each)] for each in lengths]
    return [[*map(pair, each[::2], each[1::2])] for each in lengths]


def _tokenizer() -> Any:
    """The trainers need one, though the batches are tokens already."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0}, "<eos>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


class Training:
    """A copy of the model in a trainer, with fused AdamW and otherwise TRL's defaults."""

    def __init__(
        self,
        work: Work,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        ours: bool,
        checkpoints: bool,
    ) -> None:
        AcceleratorState._reset_state(reset_partial_state=True)  # it keeps one setup for a process
        options: dict[str, Any] = {"processing_class": _tokenizer()}
        options |= {"loss_scale": _LOSS_SCALE} if ours and dtype is torch.float16 else {}
        if work.has_adapters:
            options["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear")
        elif work.task == "DPO":
            options["ref_model"] = copy.deepcopy(model).to(device)
        columns = ("text",) if work.task == "SFT" else ("prompt", "chosen", "rejected")
        options["train_dataset"] = Dataset.from_dict({name: ["<eos>"] for name in columns})
        no_telemetry = mock.patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        with tempfile.TemporaryDirectory() as folder, no_telemetry:
            args = getattr(trl, f"{work.task}Config")(
                folder,
                use_cpu=device.type == "cpu",
                fp16=dtype is torch.float16,
                bf16=dtype is torch.bfloat16,
                activation_checkpointing=checkpoints,
                optim="adamw_torch_fused",
                report_to=[],
            )
            args._n_gpu = min(args.n_gpu, 1)  # or TRL would refuse DataParallel
            kind = getattr(halfstep.integrations.trl if ours else trl, f"{work.task}Trainer")
            torch.manual_seed(0)
            self.trainer: Any = kind(copy.deepcopy(model).to(device), args=args, **options)
        # What `train` does before its loop. Contenders take turns, so none can own that loop.
        trainer = self.trainer
        if checkpoints:
            trainer.model.activation_checkpointing_enable()
        trainer.create_optimizer()
        wrapped = trainer._wrap_model(trainer.model)
        prepared = trainer.accelerator.prepare(wrapped, trainer.optimizer)
        trainer.model_wrapped, trainer.optimizer = prepared
        trainer.current_gradient_accumulation_steps = 1

    def step(self, rows: Rows) -> None:
        trainer = self.trainer
        trainer.training_step(trainer.model_wrapped, trainer.data_collator(rows))
        trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()

    def evaluate(self, rows: Rows) -> Tensor:
        """The loss and the entropy. DPO's loss alone would be log 2 for any model."""
        trainer = self.trainer
        loss = trainer.prediction_step(trainer.model.eval(), trainer.data_collator(rows), True)[0]
        return torch.tensor([loss.item(), trainer._metrics["eval"]["entropy"][-1]])
