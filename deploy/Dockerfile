# From the repository's root, after `make wheel`: docker build -f deploy/Dockerfile -t shardwell .
# BASE is any Debian or Ubuntu image whose Python is 3.11 or later.
ARG BASE=debian:bookworm-slim
FROM ${BASE}

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      python3-numpy python3-venv ibverbs-providers curl \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10051 --no-create-home shardwell \
 && install -d -o shardwell -m 700 /var/lib/shardwell

COPY dist/*.whl /tmp/wheels/
RUN python3 -m venv --system-site-packages /opt/shardwell \
 && /opt/shardwell/bin/pip install --no-cache-dir --no-index --find-links /tmp/wheels shardwell \
 && rm -r /tmp/wheels

ENV PATH=/opt/shardwell/bin:$PATH SHARDWELL_DATA_DIR=/var/lib/shardwell
USER 10051
EXPOSE 50051 50060 9003
ENTRYPOINT ["shardwell"]
CMD ["--help"]
