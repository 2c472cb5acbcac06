"""Judge data: read samples, try the collate function and the model, explain the fault."""
