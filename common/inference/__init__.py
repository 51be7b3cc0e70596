"""Using a model without training it: the held-out loss, and generated answers."""

from common.inference.evaluate import evaluation_batches, held_out_loss, held_out_metrics
from common.inference.generate import model_answerer
from common.inference.prompts import first_prompt_ids
from common.inference.regenerate import regenerate
from common.inference.server import server_answerer

__all__ = [
    "evaluation_batches",
    "first_prompt_ids",
    "held_out_loss",
    "held_out_metrics",
    "model_answerer",
    "regenerate",
    "server_answerer",
]
