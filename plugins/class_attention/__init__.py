"""ClassAttention: attention in which one token asks, and that token alone comes out."""

KIND = "ClassAttention"
