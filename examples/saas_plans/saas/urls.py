from django.contrib.auth.views import LoginView
from django.urls import path

from saas import views

urlpatterns = [
    path("", views.quota_page),
    path("jobs", views.start_job),
    path("login", LoginView.as_view(template_name="login.html")),
]
