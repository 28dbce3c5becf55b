# The same stack on CPU. It is the image that `--backend docker` and `--backend kubernetes` use by default.
#   docker build --tag trainquake-cpu --file containers/cpu.Dockerfile containers
FROM python:3.11-slim-bookworm

RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
COPY install-stack /tmp/install-stack
RUN sh /tmp/install-stack && rm /tmp/install-stack
