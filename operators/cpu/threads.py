"""The threads that run launches, without the GIL.

Each thread has a share of a launch's tasks, takes from the front of it, and then helps the others
from the back of theirs. The caller waits for tasks, never for threads, so a worker that is asleep or
descheduled costs only its help.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from typing import Any

from llvmlite import ir

from recaffe.operators.backend.buffer import address_of, aligned_empty
from recaffe.operators.cpu.jit import target
from recaffe.operators.cpu.jit.compiler import Microkernel
from recaffe.operators.cpu.jit.declarations import PointerType, inline
from recaffe.operators.cpu.jit.vector import I32, I64, Ints, Simd, instruction
from recaffe.operators.machine import usable_cpus
from recaffe.operators.spec import INT64, Array
from recaffe.proto import RecaffeError

# Words of the shared state, on separate cache lines where different threads write them.
_LAUNCH, _BLOCKS, _SCRATCH, _SCRATCH_PITCH, _STOP = range(5)
_DONE, _DECLINED, _SHARES, _SHARE_PITCH = 16, 17, 32, 16
_HALF = 32  # a share is one word: its next task, and the end of its tasks
# A waiting thread offers its core to others this often, and after a few milliseconds a worker sleeps.
_SPINS_PER_YIELD, _IDLE_SPINS = 128, 150_000

_JUMPS_PER_CALL = 1024

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


@instruction(PointerType("int64"))
def _words(simd: Simd, address: Any) -> Any:
    return simd.builder.inttoptr(address, I64.as_pointer())


@instruction("int64")
def _invoke(simd: Simd, entry: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(I64, [I64] * len(arguments))
    return simd.builder.call(simd.builder.inttoptr(entry, kind.as_pointer()), arguments)


@instruction("int64")
def _peek(simd: Simd, state: Any, index: Any) -> Any:
    return simd.builder.load_atomic(simd.at(state, index), "acquire", 8)


@instruction("void")
def _publish(simd: Simd, state: Any, index: Any, value: Any) -> None:
    simd.builder.store_atomic(value, simd.at(state, index), "release", 8)


@instruction("void")
def _add(simd: Simd, state: Any, index: Any, value: Any) -> None:
    simd.builder.atomic_rmw("add", simd.at(state, index), value, "acq_rel")


@instruction("boolean")
def _swap_if(simd: Simd, state: Any, index: Any, old: Any, new: Any) -> Any:
    return simd.builder.extract_value(
        simd.builder.cmpxchg(simd.at(state, index), old, new, "acq_rel", "acquire"), 1
    )


@instruction("void")
def _pause(simd: Simd, spins: Any) -> None:
    b = simd.builder
    if target.IS_X86:
        simd.call("llvm.x86.sse2.pause", ir.VoidType())
    elif target.IS_ARM:
        simd.call("llvm.aarch64.isb", ir.VoidType(), I32(15))
    with b.if_then(b.icmp_signed("==", b.urem(spins, I64(_SPINS_PER_YIELD)), I64(0)), likely=False):
        simd.call(_YIELD, I32)


@inline
def _perform(launch: int, task: int, blocks: int, scratch: int) -> int:
    """Make one task's calls. A launch is three words: its table, its task count and its row width."""
    call, declined = _words(launch)[0] + 8 * task * _words(launch)[2], 0
    while _words(call)[0] and not declined:
        declined = _invoke(_words(call)[0], call + 16, blocks, scratch)
        call += 16 + 8 * _words(call)[1]
    return declined


@inline
def _work(state: Ints, thread: int, threads: int) -> int:
    """Do tasks until none is left to take, and say how many that was."""
    done = 0
    for distance in range(threads):
        share = _SHARES + _SHARE_PITCH * ((thread + distance) % threads)
        while True:
            old = _peek(state, share)
            front, back = old >> _HALF, old & ((1 << _HALF) - 1)
            if front >= back:
                break
            # Holding a task keeps its launch open, so only then is the state safe to read.
            if _swap_if(state, share, old, old - 1 if distance else old + (1 << _HALF)):
                scratch = state[_SCRATCH] + thread * state[_SCRATCH_PITCH]
                if _perform(state[_LAUNCH], back - 1 if distance else front, state[_BLOCKS], scratch):
                    _add(state, _DECLINED, 1)
                done += 1
    if done:
        _add(state, _DONE, done)
    return done


@Microkernel
def _serve(shared: int, thread: int, threads: int) -> None:
    state, idle = _words(shared), 0
    while idle < _IDLE_SPINS and not _peek(state, _STOP):
        idle = 1 if _work(state, thread, threads) else idle + 1
        _pause(idle)


@Microkernel
def _run(
    launches: int, count: int, blocks: int, scratch: int, pitch: int, first: int, shared: int, threads: int
) -> int:
    """Run launches from `first` on. Gives `count`, or the one that declined its data.

    A launch of one task may give -n, to go on after the launch n before it. If that is not among these, or
    it is time for Python to look for Ctrl-C, the result is that one's index less `count`.
    """
    state, index, jumps = _words(shared), first - 1, 0
    while index + 1 < count:
        index += 1
        launch = launches + 24 * index
        tasks = _words(launch)[1]
        if tasks == 1 or threads == 1:
            result = 0
            for task in range(tasks):
                result = _perform(launch, task, blocks, scratch)
                if result > 0:
                    return index
            if result < 0:
                index, jumps = index + result, jumps + 1
                if index < 0 or jumps > _JUMPS_PER_CALL:
                    return index - count
            continue
        state[_LAUNCH], state[_BLOCKS], state[_SCRATCH], state[_SCRATCH_PITCH] = (
            launch,
            blocks,
            scratch,
            pitch,
        )
        state[_DONE] = state[_DECLINED] = 0
        for thread in range(threads):
            front, back = -(-thread * tasks // threads), -(-(thread + 1) * tasks // threads)
            _publish(state, _SHARES + _SHARE_PITCH * thread, front << _HALF | back)
        _work(state, 0, threads)
        spins = 0
        while _peek(state, _DONE) < tasks:
            spins += 1
            _pause(spins)
        if state[_DECLINED]:
            return index
    return count


class Pool:
    """Worker threads. One caller at a time has their help; others meanwhile work alone."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._state = aligned_empty((_SHARES + _SHARE_PITCH * threads,), INT64)
        self._state[:] = 0
        self._shared = address_of(self._state)
        self._serve = _serve.entry
        self._in_use = threading.Lock()
        self._alarms = [threading.Lock() for _ in range(1, threads)]  # held while a worker may sleep
        self._workers = [
            threading.Thread(target=self._worker, args=(thread,), name=f"recaffe-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, frame: Any) -> int:
        """Call `_run` with the workers' help, or without if another caller has it."""
        if frame[_THREADS] != self.threads or self._in_use.locked():
            return _run.entry(_Frame(*frame[:_SHARED], 0, 1), frame, None)  # type: ignore[no-any-return]
        with self._in_use:  # unlike acquire and try, this leaves no gap for Ctrl-C
            self._wake()
            frame[_SHARED] = self._shared
            return _run.entry(frame, frame, None)  # type: ignore[no-any-return]

    def close(self) -> None:
        self._state[_STOP] = 1
        for worker in self._workers:
            while worker.is_alive():
                with self._in_use:
                    self._wake()
                worker.join(0.01)

    def _wake(self) -> None:
        for alarm in self._alarms:
            if alarm.locked():
                alarm.release()

    def _worker(self, thread: int) -> None:
        while not self._state[_STOP]:
            self._alarms[thread - 1].acquire()
            self._serve(frame := _Frame(self._shared, thread, self.threads), frame, None)


class Launcher:
    """Runs the launches in a table, whose blocks have their addresses in another."""

    def __init__(self, launches: Array, addresses: Array, threads: int) -> None:
        self._launches, self._threads = address_of(launches), threads
        self._frame = _Frame(self._launches, len(launches), address_of(addresses))
        self._alone = functools.partial(_run.entry, self._frame, self._frame, None)
        self._helped = functools.partial(_with_help, self._frame)

    def prepare(self, scratch: int, pitch: int, tasks: int) -> None:
        """Each thread has `pitch` bytes of scratch space. `tasks` is the most that a launch now has."""
        frame, threads = self._frame, self._threads if tasks > 1 else 1
        frame[3], frame[4], frame[_THREADS] = scratch, pitch, threads
        # As `run`, for all the launches.
        self.run_all = self._alone if threads == 1 else self._helped

    def run(self, start: int, stop: int, first: int | None = None) -> int:
        """Gives the launch that declined its data, or `stop`. For a jump, it gives the target less `stop`."""
        frame = _Frame(self._launches + 24 * start, stop - start, *self._frame[2:])
        frame[_FIRST] = 0 if first is None else first - start
        result: int = _with_help(frame) if frame[_THREADS] > 1 else _run.entry(frame, frame, None)
        return result if result < 0 else start + result


def _with_help(frame: Any) -> int:
    return (_pool or pool()).run(frame)


_Frame = ctypes.c_int64 * 8  # the arguments of `_run`, of which the last three are these
_FIRST, _SHARED, _THREADS = 5, 6, 7
_pool: Pool | None = None
_requested: int | None = None
_changing = threading.Lock()


def pool() -> Pool:
    global _pool
    if _pool is None:
        with _changing:
            _pool = _pool or Pool(thread_count())
    return _pool


def thread_count() -> int:
    """The threads that a net uses: as set, or else one for each CPU that this process may use."""
    if _pool or _requested:
        return _pool.threads if _pool else _requested or 1
    for variable in ("RECAFFE_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(variable, "").partition(",")[0].strip()
        if text.isdecimal() and int(text):
            return int(text)
        if text and variable == "RECAFFE_THREADS":
            raise RecaffeError(f"RECAFFE_THREADS should be a positive whole number, got {text!r}")
    return usable_cpus()


def set_thread_count(threads: int | None) -> None:
    """Choose the thread count of nets compiled from now on. None goes back to the default."""
    global _pool, _requested
    if threads is not None and threads < 1:
        raise RecaffeError(f"the thread count should be at least 1, got {threads}")
    with _changing:
        old, _pool, _requested = _pool, None, threads
    if old:
        old.close()


def _forget_pool() -> None:
    """Threads do not survive a fork, so a child starts its own."""
    global _pool, _changing
    _pool, _changing = None, threading.Lock()


atexit.register(set_thread_count, None)  # workers must leave compiled code before it is unloaded
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
