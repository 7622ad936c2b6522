import os
from pathlib import Path

SECRET_KEY = "only-for-this-example"
DEBUG = True
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["shop"]
MIDDLEWARE = ["fairqueue.web.DjangoMiddleware"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "db.sqlite3",
    }
}

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://localhost")
