# ROCm, torchft, Monarch and TorchTitan, on the base image's own torch. Never built or run on AMD hardware.
#   docker build --tag trainquake-rocm --file containers/rocm.Dockerfile containers
# Any base with ROCm 7 or later and Python 3.11 or later will do. The suites are tested with torch 2.13.
ARG BASE=rocm/pytorch:rocm10.1.0_ubuntu24.04_py3.12_pytorch_release_2.13.0
FROM ${BASE}

RUN python3 -c "import sys, torch; sys.exit(int((torch.version.hip or '0').split('.')[0]) < 7 and 'the base needs ROCm 7 or later')"
# RCCL asks for this on MI300.
ENV HSA_NO_SCRATCH_RECLAIM=1
COPY install-stack /tmp/install-stack
RUN sh /tmp/install-stack && rm /tmp/install-stack
