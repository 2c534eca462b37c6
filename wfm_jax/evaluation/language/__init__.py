"""Zero-shot classification, retrieval and captioning with sensor-language models."""
