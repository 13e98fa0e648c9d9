"""A Lite that runs any function. For use on ranks."""

from fabric_compat import Lite


class Caller(Lite, release="2"):
    def run(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)
