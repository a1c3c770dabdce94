"""The shop's HTTP side: `SHOP_TOKEN=... uvicorn examples.orders.api:api`."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field
from sqlalchemy import select
from sqlalchemy.orm import Session

from examples.orders.models import Base, Order
from examples.orders.shop import EMBEDDED, Dispute, Fulfil, Payment, Verdict, engine, flows
from orchestrator import InvalidTransition, Run

TOKEN = os.environ["SHOP_TOKEN"]


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[None]:
    Base.metadata.create_all(engine)
    flows.migrate()
    with flows.worker() if EMBEDDED else nullcontext():
        yield


def authenticate(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
    if not secrets.compare_digest(given.credentials.encode(), TOKEN.encode()):
        raise HTTPException(401, "The token is wrong.")


api = FastAPI(lifespan=lifespan, dependencies=[Depends(authenticate)])


@api.exception_handler(InvalidTransition)
def too_late(request: Request, error: InvalidTransition) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, status_code=409)


class NewOrder(BaseModel):
    total_cents: int = Field(gt=0, lt=2**31)


class Webhook(BaseModel):
    event_id: str = Field(pattern=r"^[\w-]{1,64}$")
    payment_id: str = Field(pattern=r"^[\w-]{1,64}$")


class PaymentNews(Webhook, Payment):
    pass


@api.post("/orders", status_code=201)
def place_order(new: NewOrder) -> dict[str, int]:
    with Session(engine) as session, session.begin():
        order = Order(total_cents=new.total_cents)
        session.add(order)
        flows.start(Fulfil(total_cents=order.total_cents), hero=order)
        return {"id": order.id}


@api.get("/orders/{order_id}")
def show_order(order_id: int) -> dict[str, str | None]:
    run = run_of(order_id)
    with Session(engine) as session:
        order = session.get_one(Order, order_id)
        return {"status": order.status, "payment_id": order.payment_id, "step": run.step, "reason": run.reason}


@api.post("/webhooks/payments", status_code=204)
def hear_of_payment(news: PaymentNews) -> None:
    flows.publish("payment", Payment(succeeded=news.succeeded), key=news.payment_id, dedupe=news.event_id)


@api.post("/webhooks/disputes")
def hear_of_dispute(news: Webhook) -> dict[str, str]:
    with Session(engine) as session:
        order_id = session.scalar(select(Order.id).where(Order.payment_id == news.payment_id))
    if order_id is None:
        raise HTTPException(404, "There is no such payment.")
    return {"run": flows.start(Dispute(order_id=order_id), dedupe=news.event_id).id}


@api.post("/orders/{order_id}/approval", status_code=204)
def approve(order_id: int, verdict: Verdict) -> None:
    flows.signal(run_of(order_id).id, "approval", verdict)


def run_of(order_id: int) -> Run:
    found = flows.runs(flow=Fulfil, hero=(Order, order_id), limit=1)
    if not found:
        raise HTTPException(404, "There is no such order.")
    return found[0]
