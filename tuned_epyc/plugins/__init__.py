"""All that touches TuneD.

The plugin_* and function_* files are installed into TuneD's own packages. TuneD takes the first
class that it finds in such a file, so they import modules, never classes.
"""
