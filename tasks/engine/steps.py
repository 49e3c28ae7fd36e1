"""`@step` turns a plain function into a cached, coarse task that returns a reference."""

import inspect
import io
import json
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial, update_wrapper
from pathlib import Path
from typing import Any, Protocol, overload
from uuid import uuid4

import pandas as pd
import pyarrow as pa

from tasks.engine.code_digest import code_digest
from tasks.engine.isolation import TimeLimit, call_isolated
from tasks.engine.plugins import add_search_directory, get_search_directories, serve_run
from tasks.engine.store import Entry, canonical, entry_name, get_or_compute, write_frame
from tasks.errors import ContenderError, attribute_errors
from tasks.files import content_digest, json_digest, write_json
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import get_process_identity

type Output = pd.DataFrame | dict[str, pd.DataFrame] | None
MAIN = "result"
PARTIAL_INPUTS = ".inputs.json"


class StepFuture:
    """A step's stored result. Reading from it waits for the step."""

    def __init__(self, resolve: Callable[[], Entry], handle: Any = None) -> None:
        self._resolve = resolve
        self.handle = handle
        """What the orchestrator knows this step by."""

    @cached_property
    def entry(self) -> Entry:
        return self._resolve()

    def wait(self) -> Entry:
        return self.entry

    def get_failure(self) -> str | None:
        """Wait, and return the message if a contender made this step or an earlier one fail."""
        try:
            self.wait()
        except ContenderError as error:
            return str(error)
        return None

    @property
    def directory(self) -> Path:
        return self.entry.directory

    @property
    def seconds(self) -> float:
        return self.entry.seconds

    @property
    def cached(self) -> bool:
        return self.entry.cached

    def read(self, name: str = MAIN) -> pd.DataFrame:
        return pd.read_parquet(self.directory / f"{name}.parquet")

    def fingerprint(self) -> str:
        return self.entry.digest


class Label(str):
    """An argument that names a step in Prefect and in the terminal, and is no part of its key."""

    def fingerprint(self) -> None:
        return None


def read(refs: StepFuture | Iterable[StepFuture], name: str = MAIN) -> pd.DataFrame:
    """Concatenate results. Beside `seconds`, `cached` says whether they were recorded earlier."""
    frames = []
    for ref in [refs] if isinstance(refs, StepFuture) else list(refs):
        frame = ref.read(name)
        frames.append(frame.assign(cached=ref.cached) if "seconds" in frame else frame)
    return pd.concat(frames, ignore_index=True)


def seed_for(*names: object) -> int:
    """A seed that depends on names alone, never on the order of execution."""
    return int(json_digest(canonical(names))[:8], 16) % 2**31


@dataclass(frozen=True)
class RunContext:
    """What the steps of one run share. It travels with them to other processes."""

    workspace: Workspace = field(default_factory=Workspace.current)
    origin: Path = field(default_factory=Path.cwd)
    search_directories: tuple[Path, ...] = field(default_factory=get_search_directories)
    """Where the user's own modules are."""
    driver: str = field(default_factory=get_process_identity)
    remeasure: bool = False
    journal: Path | None = None
    """Lists the entries that the run uses, so that pruning spares them."""
    curve: Callable[[str, int, dict[str, float]], None] | None = None


class Call:
    """A step and its arguments, with each `StepFuture` as an index into the upstream steps.

    Not a dataclass, which Prefect and Dask would take apart in search of futures.
    """

    def __init__(self, step: Step[...], label: str, arguments: bytes, context: RunContext) -> None:
        self.step, self.label, self.arguments, self.context = step, label, arguments, context

    def execute(self, upstream: list[Entry]) -> Entry:
        step, context = self.step, self.context
        if context.driver != get_process_identity():
            serve_run(context.driver, context.search_directories)
        add_search_directory(context.origin)
        # These bytes never touch a disk: the driver of this very run made them.
        args, kwargs = _Unpacker(self.arguments, upstream).load()
        must_recompute = not step.cached or (step.timed and context.remeasure)
        code = uuid4().hex if must_recompute else code_digest([step.function.__module__], step.skip)
        name = entry_name(step.name, code, [args, kwargs])
        if context.journal:
            with context.journal.open("a") as journal:
                journal.write(f"{name}\n")

        def compute(directory: Path) -> set[Path]:
            work = _Work(directory, context)
            work.restore_inputs()
            with _set_variable(_WORK, work):
                output = step.function(*args, **kwargs)
            frames = {MAIN: output} if isinstance(output, pd.DataFrame) else output or {}
            for title, frame in frames.items():
                write_frame(frame, directory / f"{title}.parquet")
            return set(map(Path, work.input_digests))

        return get_or_compute(context.workspace, name, compute, context.origin)


@dataclass
class _Work:
    """The state of the running step."""

    directory: Path
    context: RunContext
    input_digests: dict[str, str] = field(default_factory=dict)
    """Of the files that its contender has read, by absolute path."""

    def add_inputs(self, paths: set[Path]) -> None:
        new = [path for path in paths if str(path) not in self.input_digests and path.is_file()]
        if new:
            self.input_digests |= {str(path): content_digest(path) for path in new}
            write_json(self.directory / PARTIAL_INPUTS, self.input_digests)

    def restore_inputs(self) -> None:
        """Keep an earlier attempt's partial results only if its input files are unchanged."""
        if (record := self.directory / PARTIAL_INPUTS).exists():
            recorded = json.loads(record.read_bytes())
            if all(Path(p).is_file() and content_digest(Path(p)) == recorded[p] for p in recorded):
                self.input_digests = recorded
            else:
                for path in [*self.directory.glob(".part-*"), record]:
                    path.unlink()


class Dispatcher(Protocol):
    context: RunContext
    digests: dict[str, str]
    """The data and checkpoints among the steps' arguments, by name."""

    def submit(self, call: Call, upstream: list[StepFuture]) -> StepFuture: ...


_DISPATCHER: ContextVar[Dispatcher | None] = ContextVar("dispatcher", default=None)
_WORK: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def _set_variable(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def dispatching(dispatcher: Dispatcher) -> Iterator[None]:
    """Hand the steps called inside to `dispatcher`. Without one they run at once."""
    with _set_variable(_DISPATCHER, dispatcher):
        yield


def get_submitted_digests() -> dict[str, str]:
    """The digests of the tables and checkpoints that this run's steps have been given so far."""
    return dispatcher.digests if (dispatcher := _DISPATCHER.get()) else {}


class Step[**P]:
    def __init__(
        self,
        function: Callable[P, Output],
        *,
        cached: bool = True,
        timed: bool = False,
        gpu: bool = False,
        skip: tuple[str, ...] = (),
    ) -> None:
        update_wrapper(self, function)
        self.function, self.name = function, function.__name__
        self.cached, self.timed, self.gpu, self.skip = cached, timed, gpu, skip

    def __reduce__(self) -> str:
        return self.name

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> StepFuture:
        arguments = inspect.signature(self.function).bind(*args, **kwargs)
        arguments.apply_defaults()
        labels: list[Any] = [
            getattr(value, "label", value) for value in arguments.arguments.values()
        ]
        words: list[str] = [text for text in labels if isinstance(text, Label)]
        words = words or [text for text in labels if isinstance(text, str)][:3]
        label = " ".join([self.name, *words])
        stream = io.BytesIO()
        packer = _Packer(stream)
        packer.dump((arguments.args, arguments.kwargs))
        dispatcher = _DISPATCHER.get()
        call = Call(
            self, label, stream.getvalue(), dispatcher.context if dispatcher else RunContext()
        )
        if dispatcher:
            dispatcher.digests |= packer.digests
            return dispatcher.submit(call, packer.refs)
        outcome: Future[Entry] = Future()
        try:
            outcome.set_result(call.execute([ref.entry for ref in packer.refs]))
        except ContenderError as error:
            outcome.set_exception(error)
        return StepFuture(outcome.result)


@overload
def step[**P](function: Callable[P, Output], /) -> Step[P]: ...
@overload
def step[**P](
    *, cached: bool = True, timed: bool = False, gpu: bool = False, skip: tuple[str, ...] = ()
) -> Callable[[Callable[P, Output]], Step[P]]: ...
def step(function: Any = None, /, **options: Any) -> Any:
    """Store the frames that a function returns, under a key of its arguments and its code.

    `timed`: it reports seconds, so it runs again when a run measures anew. `cached=False`: it
    always runs again. `gpu`: on Dask it goes to a worker with a GPU, if there is one. `skip`:
    modules left out of the key, because an argument's `fingerprint` names those that matter.
    """
    return Step(function, **options) if function else partial(Step, **options)


def get_work_directory() -> Path:
    """The running step's own directory. It survives a kill, and its files join the result."""
    return _get_work().directory


def _get_work() -> _Work:
    if (work := _WORK.get()) is None:
        raise RuntimeError("This function must be called inside a step.")
    return work


def call_contender[T](function: Callable[[], T], limit: TimeLimit | None) -> T:
    """Run a contender's code, in a worker process if it has a limit.

    Any failure is a `ContenderError`.
    """
    if limit is None:
        with attribute_errors():
            return function()
    work = _get_work()
    run = (work.context.journal, work.context.origin, work.context.workspace)
    result, files = call_isolated(function, limit, run)
    work.add_inputs(files)
    return result


def cache_partial_result(name: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """One piece of a long step, saved at once so that a killed step does not repeat it."""
    path = get_work_directory() / f".part-{json_digest(name)[:16]}.parquet"
    with suppress(OSError, pa.ArrowException):
        return pd.read_parquet(path)
    frame = compute()
    write_frame(frame, path)
    return frame


def log_curve(name: str, position: int, values: dict[str, float]) -> None:
    """Show a running step's progress in the tracked run, if there is one."""
    work = _WORK.get()
    if work and work.context.curve:
        work.context.curve(name, position, values)


class _Packer(pickle.Pickler):
    """Finds the references at any depth of the arguments, and makes paths absolute."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.refs: list[StepFuture] = []
        self.digests: dict[str, str] = {}

    def persistent_id(self, value: Any) -> int | str | None:
        if hasattr(type(value), "get_digests"):
            self.digests |= value.get_digests()
        if isinstance(value, StepFuture):
            self.refs.append(value)
            return len(self.refs) - 1
        return str(value.absolute()) if isinstance(value, Path) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, upstream: list[Entry]) -> None:
        super().__init__(io.BytesIO(packed))
        self.upstream = upstream

    def persistent_load(self, reference: int | str) -> StepFuture | Path:
        return (
            Path(reference)
            if isinstance(reference, str)
            else StepFuture(lambda: self.upstream[reference])
        )
