FROM python:3.12-slim

COPY pyproject.toml README.md /src/
COPY app /src/app
COPY migrations /src/migrations
COPY static /src/static
COPY templates /src/templates
RUN pip install --no-cache-dir "/src[apprise,postgres]" \
    && rm -r /src \
    && useradd --system --create-home --home-dir /data rankpulse

USER rankpulse
WORKDIR /data
ENV RANKPULSE_HOST=0.0.0.0 RANKPULSE_PORT=8600
EXPOSE 8600
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', os.environ['RANKPULSE_PORT'], timeout=4); c.request('GET', '/healthz'); sys.exit(c.getresponse().status != 200)"]
CMD ["rankpulse", "serve"]
