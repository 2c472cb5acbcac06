"""The data: samples that train without an error, and teach the wrong thing."""
