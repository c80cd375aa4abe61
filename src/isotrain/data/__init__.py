"""Data sets, and the readers that they share."""

from isotrain.data.base import as_data
from isotrain.data.contract import Data
from isotrain.data.parallel import preparing
from isotrain.data.readers.records import read_records
from isotrain.data.tokenizers import Tokenizer, load_tokenizer

__all__ = ["Data", "Tokenizer", "as_data", "load_tokenizer", "preparing", "read_records"]
