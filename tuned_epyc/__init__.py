"""TuneD plugins and profiles that tune an AMD EPYC server by its real shape."""

__version__ = "0.3.0"
