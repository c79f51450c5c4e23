"""What the tests of fused layers and of their fallbacks share."""

import logging

import pytest

from halfstep.integrations.fairseq import _forward
from tests.cross_package.clients.fairseq_models import (
    build_criterion,
    build_model,
    twins,
)

PRE_NORM = {"encoder_normalize_before": True, "decoder_normalize_before": True}


@pytest.fixture(autouse=True, name="packings")
def watch_packings(monkeypatch, caplog):
    """The packing of each encoder and decoder that ran fused."""
    caplog.set_level(logging.INFO)
    seen, encode = [], _forward.encode

    def recording(embedded, stack, batch, **options):
        seen.append(batch.packing)
        return encode(embedded, stack, batch, **options)

    monkeypatch.setattr(_forward, "encode", recording)
    return seen


def fused_twins(arch="transformer", criterion="smoothed", *place, **options):
    ours, plain, left = twins(build_model(arch, **options), build_criterion(criterion), *place)
    assert not left
    return ours, plain


def reports(caplog):
    return [r.message for r in caplog.records if r.name == "halfstep.integrations.fairseq"]
