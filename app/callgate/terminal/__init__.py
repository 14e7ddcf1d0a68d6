"""Drawing for people: what the commands and the demo share."""
