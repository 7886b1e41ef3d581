"""The host's side: models, training and the stages that make a bundle."""
