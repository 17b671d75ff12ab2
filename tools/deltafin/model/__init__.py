"""The decoder layer, in two classes; the binding of weights to either; and a sequence's state."""
