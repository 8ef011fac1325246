"""One workload's comparison: start each method, check its clipped sum, then time all in turns."""

import contextlib
import functools
import math
import sys
import textwrap

import jax
import numpy as np

from benchmarks import agreement, worker, workloads

OWN = ("plain_gradient", "ours_gradient", "plain", "ours", "ours_poisson")
PEERS = ("jax_privacy", "opacus")
# Our steps share `ours_gradient`'s clipping, and give their sums only with noise.
_CHECKED = ("ours_gradient", *PEERS)
_CPU_BYTES = 4e9
_TURN_SECONDS = 0.5
# A peer's setting that is this many times slower than its best is dropped after its trial.
_LOSING = 1.25


class _Entry:
    """A method at one setting. `result` is what gets reported; a failure is a result too."""

    def __init__(self, method, label="", untied=False, **setting):
        self.method, self.untied, self.setting = method, untied, setting
        self.result = {"setting": label}
        self.worker, self.trial, self.runs = worker.Worker(), math.inf, []

    @property
    def active(self):
        return self.worker is not None

    def drop(self, reason):
        self.result["dropped"] = reason
        self.close()

    def close(self):
        if self.worker:
            self.worker.close()
        self.worker = None

    @contextlib.contextmanager
    def attempt(self):
        try:
            yield
        except agreement.DisagreementError:
            raise
        except ModuleNotFoundError as error:
            self.drop(f"not installed: no module {error.name}")
        except Exception as error:
            if self.method in OWN:
                raise
            self.drop(f"failed: {type(error).__name__}: {textwrap.shorten(str(error), 200)}")

    def start(self, case, gpu, best):
        with self.attempt():
            self.result |= self.worker.call(worker.build, self.method, case, gpu, **self.setting)
            needed = self.result.get("compiled_bytes", 0)
            if self.setting.get("mode") == "hooks":
                needed = _size(case) * sum(x.nbytes for x in jax.tree.leaves(case.params))
            if not gpu and self.method in PEERS and needed > _CPU_BYTES:
                return self.drop(f"skipped: needs {needed / 1e9:.1f} GB")
            self.trial, self.result["measured_bytes"] = self.worker.call(worker.warm_up, gpu)
            # A first step is slow, but on a CPU not by seconds and many times over.
            if self.method in PEERS and (gpu or self.trial < max(2, 8 * best)):
                self.trial = min(self.trial, np.min(self.worker.call(worker.time_steps, 0.3)))
            self.result["trial_seconds"] = float(self.trial)


def _size(case):
    return len(jax.tree.leaves(case.batch)[0])


def _entries(method, case):
    if method == "jax_privacy":
        for size in [size for size in (1, 4, 16, 64) if size < _size(case)] + [_size(case)]:
            yield _Entry(method, f"microbatch {size}", microbatch_size=size)
    elif method == "opacus":
        untied = workloads.is_tied(case.params)  # Ghost clipping refuses a tied weight.
        yield _Entry(method, "ghost, untied" if untied else "ghost", untied, mode="ghost")
        yield _Entry(method, "hooks", mode="hooks")
    else:
        yield _Entry(method)


def _start_settings(method, reference, gpu, stack):
    """Tries the method's settings in order, and leaves running those that may be its best."""
    entries = []
    for entry in _entries(method, reference(False)[0]):
        stack.callback(entry.close)
        best = min((other.trial for other in entries), default=math.inf)
        entry.start(reference(entry.untied)[0], gpu, best)
        entries.append(entry)
        best = min(best, entry.trial)
        for rank, other in enumerate(sorted(entries, key=lambda other: other.trial)):
            if other.active and (rank > 1 or other.trial > _LOSING * best):
                other.drop("slower")
        # Once two microbatch sizes in a row are far behind, larger ones only miss the cache more.
        if len(entries) > 2 and all(other.trial > 2 * best for other in entries[-2:]):
            break
    return entries


def _time_in_turns(entries, rounds):
    """A machine's speed drifts, so every method gets its share of the good and the bad moments."""
    for _ in range(rounds):
        for entry in entries:
            # A peer that takes seconds a step has shown its time after a few.
            enough = entry.method in PEERS and np.sum(entry.runs) > 3 * _TURN_SECONDS * rounds
            if entry.active and not enough:
                with entry.attempt():
                    entry.runs += entry.worker.call(worker.time_steps, _TURN_SECONDS)


def _summary(entries):
    timed = [entry for entry in entries if entry.active]
    for entry in timed:
        entry.result["seconds"] = float(np.min(entry.runs, axis=0).mean())
        entry.result["runs"] = len(entry.runs)
    results = [entry.result for entry in entries]
    if timed:
        best = min((entry.result for entry in timed), key=lambda result: result["seconds"])
    else:
        best = {"problem": next(r["dropped"] for r in results if r["dropped"] != "slower")}
    return best | {"settings": results} if len(results) > 1 else best


def compare(workload, methods, *, gpu, rounds):
    """The workload's results. Raises `DisagreementError` before any method is timed."""

    @functools.cache
    def reference(untied):
        return worker.call_once(agreement.reference, workload, untied)

    def say(text):
        print(f"{workload}: {text}", file=sys.stderr, flush=True)

    case, settings = reference(False)[0], {}
    with contextlib.ExitStack() as stack:
        for method in methods:
            say(f"starting {method}")
            settings[method] = _start_settings(method, reference, gpu, stack)
            for entry in settings[method]:
                if entry.active and method in _CHECKED:
                    label = f"{workload}, {method} {entry.result['setting']}".strip()
                    with entry.attempt():
                        found = entry.worker.call(worker.clipped_sum)
                        expected = reference(entry.untied)[1]
                        entry.result["error"] = agreement.check(label, found, expected)
        say("timing")
        _time_in_turns([entry for own in settings.values() for entry in own], rounds)
        results = {method: _summary(own) for method, own in settings.items()}
    for method in ("plain", "ours"):
        if method in results:
            say(f"compiling {method} for ten times the batch")
            results[method]["tenfold"] = worker.call_once(
                worker.build, method, case, gpu, batch_times=10
            )
    return {
        "batch": _size(case),
        "weights": sum(x.size for x in jax.tree.leaves(case.params)),
        "max_grad_norm": case.max_grad_norm,
        "methods": results,
    }
