"""The on-disk format, its writer and its reader."""
