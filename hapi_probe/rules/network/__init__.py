"""The network: faults in how its layers are built, loaded and joined."""
