"""Users' files -> rows of tokens -> the token cache -> each step's micro-batches."""

from common.data.batches import Batch, BatchSampler, Limits
from common.data.corpora import prepare_corpora
from common.data.prepare import Data, prepare_data
from common.data.preview import show_rows
from common.data.rows import IGNORE, Row, trained_tokens
from common.data.tokenizer import load_tokenizer

__all__ = ["Batch", "BatchSampler", "Data", "IGNORE", "Limits", "Row", "load_tokenizer", "prepare_corpora"]
__all__ += ["prepare_data", "show_rows", "trained_tokens"]
