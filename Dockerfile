FROM python:3.12.11-slim-bookworm AS build
ARG EXTRAS=image,text,postgres,rollouts
WORKDIR /source
COPY . .
RUN python -m venv /opt/keepgate \
    && /opt/keepgate/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

FROM python:3.12.11-slim-bookworm
# ONNX Runtime's text normaliser needs this locale, and slim images have none.
RUN apt-get update \
    && apt-get install -y --no-install-recommends locales \
    && echo "en_US.UTF-8 UTF-8" >/etc/locale.gen \
    && locale-gen \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/keepgate keepgate
COPY --from=build /opt/keepgate /opt/keepgate
ENV PATH=/opt/keepgate/bin:$PATH ORT_DISABLE_TELEMETRY=1
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /var/lib/keepgate
EXPOSE 8000
# http.client, because urllib would send this through any proxy in the environment.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["keepgate"]
CMD ["serve", "-c", "/etc/keepgate/keepgate.yaml", "--host", "0.0.0.0", "--port", "8000"]
