"""The directions that neurons condense on."""
