"""Tasks that fine-tune a model from Hugging Face. transformers and peft are imported only when one is used."""
