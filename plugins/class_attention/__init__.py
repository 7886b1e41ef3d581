"""ClassAttention: attention with one query token, at index `asker`. Only that token is output."""

KIND = "ClassAttention"
