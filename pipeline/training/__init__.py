"""Training and fine-tuning, for both tasks."""
