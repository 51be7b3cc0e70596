"""Chats, their templates, and which of their tokens are trained."""

from common.masking.chat import Chat, Message
from common.masking.template import Template

__all__ = ["Chat", "Message", "Template"]
