"""Recurrent units, padded and packed sequences, and decoders."""
