"""What every draft recipe needs: the frozen target and its states, drafts on disk, and speculative decoding."""

from common.data.batches import RowBounds
from fast_lm.drafts.mtp import MtpHead, MtpPair
from fast_lm.drafts.pair import DraftPair
from fast_lm.drafts.target import Target
from fast_lm.export.draft import NORMS, TAPS, StoredDraft
from fast_lm.inference.speculative import measure, replay
from fast_lm.ops.attention import attend

__all__ = ["NORMS", "TAPS", "DraftPair", "RowBounds", "StoredDraft", "Target", "attend", "measure", "replay"]
__all__ += ["MtpHead", "MtpPair"]
