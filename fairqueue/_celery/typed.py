"""What a type checker sees of a decorated task. At run time it is Celery's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class FairTask(Protocol[P, R_co]):
    name: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    async def adelay(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    async def aapply_async(self, *arguments: Any, **options: Any) -> Any: ...

    def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> None: ...

    def si(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    # `s` is left untyped with the rest, since a chain supplies some of its arguments.
    def __getattr__(self, name: str) -> Any: ...


class TaskDecorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FairTask[P, R]: ...


class BoundTaskDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> FairTask[P, R]: ...
