"""LoRA adapters in the format of Hugging Face PEFT: a folder with a config and the tensors."""
