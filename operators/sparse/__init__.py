"""Embedding tables, and reductions over ragged batches."""
