"""One module for each command, with the command under the name of the module."""
