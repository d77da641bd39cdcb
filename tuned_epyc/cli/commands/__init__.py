"""Each command is a file of its name, with a function main."""
