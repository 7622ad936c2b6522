from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException
from tasks import export

from fairqueue.web import ASGIMiddleware

api = FastAPI()
api.add_middleware(ASGIMiddleware)

# Stands in for your authentication. The tenant must be something that a client cannot choose.
ACCOUNTS = {"acme-key": "acme", "hobby-key": "hobby"}


def account_of(x_api_key: Annotated[str, Header()]) -> str:
    if x_api_key not in ACCOUNTS:
        raise HTTPException(401)
    return ACCOUNTS[x_api_key]


@api.post("/exports", status_code=202)
async def start_export(account: Annotated[str, Depends(account_of)], rows: int = 1000):
    # No `try`: the middleware answers a refusal.
    result = await export.adelay(account, rows)
    return {"id": result.id}


@api.get("/exports/{export_id}", dependencies=[Depends(account_of)])
def read_export(export_id: str):
    result = export.AsyncResult(export_id)
    return {"state": result.state, "export": result.result if result.successful() else None}
