from urllib.parse import urlsplit

from provider import Provider
from tasks import PROVIDER_URL, SECRETS, ask, fq

PROMPT = "Summarise this. " * 50
KEY_IDS = {"acme": None, "initech": None, "globex": "globex-1"}
LIMITS = {SECRETS[None]: (40, 8000), SECRETS["globex-1"]: (40, 4000)}

# Globex's own key has half the tokens of ours.
fq.set_resource("llm", key="globex-1", tokens="4000/2s")

with Provider(LIMITS, period_s=2, port=urlsplit(PROVIDER_URL).port) as provider:
    results = [
        ask.delay(account, PROMPT, key) for account, key in KEY_IDS.items() for _ in range(15)
    ]
    for result in results:
        result.get(timeout=60)

for key_id, secret in SECRETS.items():
    calls = [call for call in provider.calls if call.secret == secret]
    served = [call.tokens for call in calls if call.is_served]
    print(
        f"{key_id or 'our key'}: {len(served)} answers, {len(calls) - len(served)} got a 429, "
        f"{sum(served) / (calls[-1].at - calls[0].at):.0f} tokens a second"
    )
