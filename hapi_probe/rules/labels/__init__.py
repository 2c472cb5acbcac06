"""The labels: faults that show in the labels and the values of the loss."""
