import time

from saas.celery import fq


@fq.task(
    tenant_from="account_id",
    member_from="user_id",
    cost=lambda account_id, user_id, document, pages: pages,
    refund_on=["failed", "expired", "revoked", "dead"],
    charge_retries=False,
)
def convert(account_id: int, user_id: int, document: str, pages: int) -> None:
    if document == "broken.pdf":
        raise ValueError(f"cannot read {document}")
    time.sleep(pages / 100)  # Stands in for the work.
