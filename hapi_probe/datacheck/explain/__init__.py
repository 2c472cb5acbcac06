"""Turn an error that the data caused into a message that names the sample and a fix."""
