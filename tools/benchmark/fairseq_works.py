"""fairseq's recipes that are timed: their Trainers, their batches and their matrix products."""

import copy
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from halfstep.integrations.fairseq import enable
from tools.benchmark.floor import Product

Sample = dict[str, Any]

_COMMON = """unread --optimizer adam --adam-betas (0.9,0.98) --lr 5e-4 --lr-scheduler inverse_sqrt
    --warmup-updates 4000 --max-tokens 4096 --distributed-world-size 1 --fp16-init-scale 1"""
_MASKED_SHARE = 0.15


class Work(NamedTuple):
    arch: str
    options: str
    words: int
    sentences: tuple[int, int]  # in a batch, on a CPU and on a GPU
    length: int
    spread: int  # of the lengths around that: fairseq batches sentences of similar length

    @property
    def has_decoder(self) -> bool:
        return "masked_lm" not in self.options


# The usual recipes for IWSLT'14 German to English, and for pretraining RoBERTa.
WORKS = (
    Work(
        "transformer_iwslt_de_en",
        """-s de -t en --share-decoder-input-output-embed --weight-decay 0.0001 --dropout 0.3
        --criterion label_smoothed_cross_entropy --label-smoothing 0.1""",
        *(10_000, (32, 160), 24, 2),
    ),
    Work(
        "roberta_base",
        """--task masked_lm --criterion masked_lm --tokens-per-sample 512 --adam-eps 1e-6
        --weight-decay 0.01 --dropout 0.1 --attention-dropout 0.1""",
        *(50_260, (4, 32), 128, 0),
    ),
)


def import_plain_fairseq() -> None:
    """Import it quietly. It would pick up the Apex names, so their import is made to fail."""
    sys.modules.update(dict.fromkeys(("apex", "amp_C", "fused_adam_cuda", "xentropy_cuda")))  # type: ignore[arg-type]
    warnings.filterwarnings("ignore", module="hydra|fairseq|torch|tools|__main__")
    warnings.filterwarnings("ignore", r"\s*'config' is validated")
    logging.disable(logging.INFO)
    import fairseq.trainer  # noqa: F401


class Recipe:
    """A work's task and first weights, from which each contender's Trainer is made."""

    def __init__(
        self, work: Work, device: torch.device, width: int | None = None, layers: int | None = None
    ) -> None:
        """With ``width``, the model and its vocabulary are that small."""
        import fairseq.options as options
        import fairseq.tasks as tasks
        from fairseq.data import Dictionary
        from fairseq.dataclass.utils import convert_namespace_to_omegaconf

        command = f"{_COMMON} --arch {work.arch} {work.options}" + " --cpu" * (device.type == "cpu")
        for side in ("encoder", "decoder")[: 1 + work.has_decoder]:
            if width:
                command += f" --{side}-embed-dim {width} --{side}-ffn-embed-dim {width}"
                command += f" --{side}-attention-heads 1"
            if layers:
                command += f" --{side}-layers {layers}"
        parsed = options.parse_args_and_arch(options.get_training_parser(), command.split())
        self.work, self.cfg, self.words = work, convert_namespace_to_omegaconf(parsed), Dictionary()
        for number in range(width or work.words):
            self.words.add_symbol(str(number))
        kind = tasks.get_task(parsed.task)
        self.task = kind(self.cfg.task, *[self.words] * (1 + work.has_decoder))
        torch.manual_seed(0)
        self.model = self.task.build_model(self.cfg.model)

    def trainer(self, dtype: torch.dtype, is_fused: bool, flattens: bool | None = None) -> Any:
        """By default fp16 masters are flat wherever fairseq can make them so, which is on a GPU."""
        from fairseq.trainer import Trainer

        cfg = copy.deepcopy(self.cfg)
        cfg.common.fp16, cfg.common.bf16 = dtype is torch.float16, dtype is torch.bfloat16
        cfg.common.fp16_no_flatten_grads = cfg.common.cpu and not flattens
        criterion = self.task.build_criterion(cfg.criterion)
        with mock.patch.object(Trainer, "_build_optimizer", Trainer._build_optimizer):
            if is_fused:
                enable()  # until the patch ends
            trainer = Trainer(cfg, self.task, copy.deepcopy(self.model), criterion)
            trainer.get_lr()  # builds the optimizer
        return trainer

    def sample(self, source_lengths: Sequence[int], target_lengths: Sequence[int]) -> Sample:
        """Random sentences. With no decoder, the targets are the source's masked words."""
        from fairseq.data import LanguagePairDataset, data_utils

        words, source = self.words, self._sentences(source_lengths)
        if self.work.has_decoder:
            target = self._sentences(target_lengths)
            pairs = LanguagePairDataset(
                source, source_lengths, words, target, target_lengths, words
            )
            return pairs.collater([pairs[index] for index in range(len(source))])  # type: ignore[no-any-return]
        tokens = data_utils.collate_tokens(source, words.pad())
        is_masked = (torch.rand(tokens.shape) < _MASKED_SHARE) & (tokens != words.pad())
        is_masked[0, 0] = True
        inputs = tokens.masked_fill(is_masked, self.task.mask_idx)
        return {
            "net_input": {"src_tokens": inputs, "src_lengths": torch.tensor(source_lengths)},
            "target": tokens.where(is_masked, words.pad()),
            "ntokens": sum(source_lengths),
            "nsentences": len(source),
        }

    def _sentences(self, lengths: Sequence[int]) -> list[Tensor]:
        first, eos = self.words.nspecial, torch.tensor([self.words.eos()])
        return [
            torch.cat([torch.randint(first, len(self.words) - 1, (n - 1,)), eos]) for n in lengths
        ]

    def count_rows(self, sample: Sample) -> dict[str, int]:
        """As in floor.py: the source has the "real" rows, and the targets the "read" ones."""
        tokens = sample["net_input"]["src_tokens"], sample["target"]
        real, read = (int((each != self.words.pad()).sum()) for each in tokens)
        return {"real": real, "read": read}

    def products(self) -> list[Product]:
        """Linear layers that read one input are joined. Attention's own products are left out."""
        model, linears = self.model, []

        def add(rows: str, *joined: nn.Linear) -> None:
            linears.append((rows, joined[0].in_features, sum(each.out_features for each in joined)))

        def add_layer(layer: Any, rows: str, rows_after_attention: str) -> None:
            attention = layer.self_attn
            add(rows, attention.q_proj, attention.k_proj, attention.v_proj)
            for each in (attention.out_proj, layer.fc1, layer.fc2):
                add(rows_after_attention, each)

        if self.work.has_decoder:
            for layer in model.encoder.layers:
                add_layer(layer, "real", "real")
            for layer in model.decoder.layers:
                add_layer(layer, "read", "read")
                add("real", layer.encoder_attn.k_proj, layer.encoder_attn.v_proj)
                add("read", layer.encoder_attn.q_proj)
                add("read", layer.encoder_attn.out_proj)
            add("read", model.decoder.output_projection)
        else:
            layers, head = model.encoder.sentence_encoder.layers, model.encoder.lm_head
            for layer in layers:
                add_layer(layer, "real", "read" if layer is layers[-1] else "real")
            add("read", head.dense)
            linears.append(("read", head.weight.shape[1], len(head.weight)))
        results = ("output", "input gradient", "weight gradient")
        return [Product(result, *linear) for linear in linears for result in results]
