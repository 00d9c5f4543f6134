from collections import Counter

from raykeeper.errors import StoreError


class WatchedStore:
    """A real store whose calls are counted, and which `before` and `after` may interfere with."""

    def __init__(self, store):
        self.inner = store
        self.location, self.is_default, self.is_remote = store.location, False, False
        self.calls = Counter()
        self.before = self.after = lambda method, argument: None

    def __getattr__(self, method):
        def call(argument, *rest):
            self.calls[method] += 1
            self.before(method, argument)
            result = getattr(self.inner, method)(argument, *rest)
            self.after(method, argument)
            return result

        return call

    def go_down(self):
        self.before = fail

    def come_back(self):
        self.before = self.after = lambda method, argument: None


def fail(method, argument):
    raise StoreError("The store is down.")
