"""Runs that were saved without their base still give the model that they scored."""

from pathlib import Path

import pytest
import torch
from formats import partial

import hpcfl

KEPT = Path(__file__).parent / "format_1_partial"


@pytest.mark.slow
@pytest.mark.parametrize("name", partial.RUNS)
def test_the_model_is_put_together_again(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(KEPT / "hub"))
    run = hpcfl.load(KEPT / name)
    output = run.model()(torch.tensor(partial.X))
    loss = torch.nn.functional.cross_entropy(
        getattr(output, "logits", output), torch.tensor(partial.Y)
    )
    assert loss.item() == pytest.approx(run.result["source_loss"], rel=1e-5)
