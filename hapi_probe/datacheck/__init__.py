"""Judge data: read samples, try the collate function and the model, and explain the fault."""
