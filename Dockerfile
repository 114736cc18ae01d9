FROM python:3.13-slim

RUN useradd --create-home --uid 10001 redraft && install -d -o redraft /app/out
WORKDIR /app

COPY pyproject.toml constraints.txt README.md ./
COPY src src
RUN pip install --no-cache-dir -c constraints.txt '.[celery,data,otel,postgres,web,xlsx]' && rm -r src

COPY config config
COPY producers producers
COPY workers workers

USER redraft
ENV PYTHONUNBUFFERED=1
CMD ["redraft", "worker", "--app", "workers.app:app"]
