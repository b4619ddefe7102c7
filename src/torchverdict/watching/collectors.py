"""The collectors of all open sessions, and what each is told when a check fails."""

import contextlib
import os
import time
from collections.abc import Iterator

from torchverdict.checking.outcome import Outcome
from torchverdict.errors import CannotRepeat, NoReference, NotNow, TorchVerdictError
from torchverdict.reasons import Code, Doubt, Refusal
from torchverdict.user_code import describe_error
from torchverdict.watching.collector import CallSite, Collector


class Collectors:
    def __init__(self) -> None:
        self.open: list[Collector] = []

    def of(self, site: CallSite) -> list[Collector]:
        return [collector for collector in self.open if collector in site.numbers]

    def expect_crash(self, site: CallSite, phase: str, code: Code) -> None:
        for collector in self.of(site):
            collector.expect_crash(site, phase, code(region=site.region.name))

    def settle(self, site: CallSite) -> None:
        for collector in self.of(site):
            collector.settle()

    @contextlib.contextmanager
    def checking(self, site: CallSite, phase: str) -> Iterator[None]:
        """A check that cannot be made becomes an inconclusive finding about its call."""
        start = time.monotonic()
        try:
            yield
            return
        except NotNow:
            raise
        except (CannotRepeat, NoReference) as refusal:
            reason = refusal.reason
        except Exception as error:
            if isinstance(error, TorchVerdictError) or os.environ.get("TORCHVERDICT_DEBUG"):
                raise
            reason = Refusal.FAILED(error=describe_error(error))
        finally:
            site.outline.charge(time.monotonic() - start)
        for collector in self.of(site):
            collector.record(site, phase, Outcome.of("a call" if phase == "forward" else "a backward pass", reason), {})

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Any other failure becomes a doubt about the run. The program may catch a tool error, so that is noted too."""
        try:
            yield
        except TorchVerdictError as error:
            for collector in self.open:
                collector.failure = collector.failure or str(error)
            raise
        except Exception as error:
            for collector in self.open:
                collector.doubt(Doubt.FAILED(error=describe_error(error)))
                collector.settle()
            if os.environ.get("TORCHVERDICT_DEBUG"):
                raise
