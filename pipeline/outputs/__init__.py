"""Saving an image: the record, the journal, resuming, publishing atomically and verifying."""
