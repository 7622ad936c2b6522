# Build from the repository's root: docker build -f ops/compose/Dockerfile -t fairqueue-fleet .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE* /src/
COPY fairqueue /src/fairqueue
RUN pip install --no-cache-dir /src
COPY workers /app
WORKDIR /app
USER 65534
ENV CELERY_APP=tasks
ENTRYPOINT ["fairqueue"]
