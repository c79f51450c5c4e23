import pytest


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """On 4.57, each TrainingArguments leaves its precision and compiler for the next."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")
