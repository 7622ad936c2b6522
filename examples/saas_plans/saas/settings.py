import os
from pathlib import Path

SECRET_KEY = "only-for-this-example"
DEBUG = True
ROOT_URLCONF = "saas.urls"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "saas",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    # Answers a refused task with 429, `Retry-After` and the `RateLimit` headers.
    "fairqueue.web.DjangoMiddleware",
]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
LOGIN_URL, LOGIN_REDIRECT_URL = "/login", "/"
# Quotas and usage go by UTC days.
TIME_ZONE, USE_TZ = "UTC", True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "db.sqlite3",
    }
}

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://localhost")
