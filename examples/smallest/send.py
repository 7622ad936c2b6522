from tasks import export, fq

for _ in range(100):
    export.apply_async(("noisy",), ignore_result=True)
print(export.delay("quiet").get(timeout=60), "is ready")
print(fq.stats().queues["celery"].tenants["noisy"].queued, "of noisy's 100 tasks still wait")
