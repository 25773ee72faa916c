"""Operators that need nets, blob names or files."""

from recaffe.operators.registry import add_family

add_family(__name__)
