"""Captions of segments: fact extraction, templates, tokenization and claim verification."""
