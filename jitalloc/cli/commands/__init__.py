"""One module for each command, named after it.

Its docstring is the command's help. `add_arguments(parser)` gives its grammar, and
`run(arguments)` returns an `Answer`. A module imports the engine only inside `run`, so that
`--help` is quick.
"""
