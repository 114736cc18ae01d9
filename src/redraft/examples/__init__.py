"""Few-shot examples: a batch's own passed rows, shown to the model as earlier turns of the chat."""
