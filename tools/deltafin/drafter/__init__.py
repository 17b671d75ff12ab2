"""DSpark, a small model that guesses K3's next tokens from the outputs of some of its layers."""
