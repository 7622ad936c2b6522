from django import forms
from django.contrib.auth.decorators import login_required
from django.http import JsonResponse
from django.shortcuts import render
from django.views.decorators.http import require_POST

from saas.celery import fq
from saas.tasks import convert


class JobForm(forms.Form):
    document = forms.CharField(max_length=100, initial="report.pdf")
    # A real service would count the pages itself.
    pages = forms.IntegerField(min_value=1, max_value=10_000, initial=20)


@login_required
def quota_page(request):
    account = request.user.member.account
    context = {"account": account, "usage": fq.usage(account.id), "form": JobForm()}
    return render(request, "quota.html", context)


@login_required
@require_POST
def start_job(request):
    account, form = request.user.member.account, JobForm(request.POST)
    if not form.is_valid():
        return JsonResponse({"errors": form.errors}, status=400)
    # Past the plan's rate or quota this raises, and the middleware answers.
    job = convert.delay(account.id, request.user.id, **form.cleaned_data)
    return JsonResponse({"id": job.id}, status=202, headers=fq.usage(account.id).headers())
