"""A context manager that also decorates functions, generators and coroutines."""

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Block:
    """Opens a fresh context each time that it is entered, or that decorated code starts or resumes.

    So the context is closed while a decorated generator or coroutine is suspended.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._context = context
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        context = self._context()
        context.__enter__()
        self._entered.append(context)

    def __exit__(self, *_error: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, function: Function) -> Function:
        def plain(*arguments: Any, **options: Any) -> Any:
            with self._context():
                return function(*arguments, **options)

        def generator(*arguments: Any, **options: Any) -> Generator[Any, Any, Any]:
            return (yield from self._drive(function(*arguments, **options)))

        async def coroutine(*arguments: Any, **options: Any) -> Any:
            return await self._drive(function(*arguments, **options))

        async def async_generator(*arguments: Any, **options: Any) -> AsyncGenerator[Any, Any]:
            inner = function(*arguments, **options)
            step = inner.asend(None)
            while True:
                try:
                    item = await self._drive(step)
                except StopAsyncIteration:
                    return
                try:
                    step = inner.asend((yield item))
                except BaseException as error:
                    step = inner.athrow(error)

        wrapper: Callable[..., Any] = plain
        if inspect.isgeneratorfunction(function):
            wrapper = generator
        elif inspect.iscoroutinefunction(function):
            wrapper = coroutine
        elif inspect.isasyncgenfunction(function):
            wrapper = async_generator
        return cast(Function, functools.wraps(function)(wrapper))

    @types.coroutine
    def _drive(self, steps: Any) -> Generator[Any, Any, Any]:
        """`yield from steps`, with the context open during each step."""
        resume, value = steps.send, None
        while True:
            try:
                with self._context():
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = steps.send, (yield item)
            except BaseException as error:
                resume, value = steps.throw, error
