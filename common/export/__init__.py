"""Results: adapters and whole models that other libraries load."""

from common.export.result import result_writer, save_tokenizer

__all__ = ["result_writer", "save_tokenizer"]
