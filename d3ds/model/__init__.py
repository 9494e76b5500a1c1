"""The transformers model: building it, adapting it with LoRA, and exporting it."""
